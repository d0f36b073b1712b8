// The system's own limit on a process: an allocation beyond it fails, however sudden it is.
import fs from 'node:fs';
import koffi from 'koffi';
import { KIB, MIB } from '../../shared/sizes.ts';

/** Both systems limit committed memory: what a process may write to, whether it has done so or not. */
export interface MemoryCap {
  /** What each new thread commits for its stack. */
  readonly stackBytes: number;
  /** Windows commits system memory for all that a process holds on a graphics card. */
  readonly countsCardMemory: boolean;
  /** 0 once the process is gone. */
  committedBytes(): number;
  /** Throws if the system refuses. */
  set(bytes: number): void;
  close(): void;
}

/** Undefined on macOS, which has no such limit. */
export function memoryCapOf(pid: number): MemoryCap | undefined {
  if (process.platform === 'win32') return jobObject(pid);
  return process.platform === 'linux' ? resourceLimit(pid) : undefined;
}

const RLIMIT = { data: 2, stack: 3, core: 4 };
const UNLIMITED = 2n ** 64n - 1n;

function resourceLimit(pid: number): MemoryCap {
  const prlimit = koffi
    .load('libc.so.6')
    .func('int prlimit(int pid, int resource, void *limits, void *oldLimits)');
  const call = (resource: number, limits: BigUint64Array | null): BigUint64Array => {
    const old = new BigUint64Array(2);
    if (prlimit(pid, resource, limits, old) === 0) return old;
    throw new Error(`prlimit failed with error ${koffi.errno()}`);
  };
  const [stack = UNLIMITED] = call(RLIMIT.stack, null);
  const [, hard = UNLIMITED] = call(RLIMIT.data, null);
  // A worker that aborts at its limit would otherwise write all its memory to the disk.
  call(RLIMIT.core, BigUint64Array.of(0n, 0n));
  return {
    stackBytes: stack === UNLIMITED ? 2 * MIB : Number(stack),
    countsCardMemory: false,
    committedBytes() {
      try {
        const status = fs.readFileSync(`/proc/${pid}/status`, 'utf8');
        return KIB * Number(/^VmData:\s*(\d+)/m.exec(status)?.[1] ?? 0);
      } catch {
        return 0;
      }
    },
    set(bytes) {
      // Only the soft limit, because a hard one can't be raised again.
      const soft = BigInt(Math.ceil(bytes));
      call(RLIMIT.data, BigUint64Array.of(soft < hard ? soft : hard, hard));
    },
    close: () => undefined,
  };
}

/** PROCESS_TERMINATE and PROCESS_SET_QUOTA, which a job object needs, and PROCESS_QUERY_LIMITED_INFORMATION. */
const PROCESS_ACCESS = 0x0001 | 0x0100 | 0x1000;
const JOB_OBJECT_LIMIT_JOB_MEMORY = 0x200;
/** JOBOBJECT_EXTENDED_LIMIT_INFORMATION: its class, its size and its fields' offsets, on x64 and arm64. */
const LIMITS = { class: 9, bytes: 144, flags: 16, jobMemory: 120 };
/** PROCESS_MEMORY_COUNTERS_EX: its size, and the offset of the field that we read. */
const COUNTERS = { bytes: 80, pagefileUsage: 56 };

function jobObject(pid: number): MemoryCap {
  const kernel = koffi.load('kernel32.dll');
  const lastError = kernel.func('uint32_t GetLastError()');
  const closeHandle = kernel.func('int CloseHandle(void *handle)');
  const checked = (prototype: string): ((...parameters: unknown[]) => unknown) => {
    const native = kernel.func(prototype);
    return (...parameters: unknown[]): unknown => {
      const result: unknown = native(...parameters);
      if (result) return result;
      throw new Error(`${native.info.name} failed with error ${String(lastError())}`);
    };
  };
  const open = checked('void *OpenProcess(uint32_t access, int inherit, uint32_t id)');
  const create = checked('void *CreateJobObjectW(void *security, void *name)');
  const assign = checked('int AssignProcessToJobObject(void *job, void *process)');
  const limit = checked('int SetInformationJobObject(void *job, int kind, void *data, uint32_t n)');
  const measure = kernel.func('int K32GetProcessMemoryInfo(void *process, void *out, uint32_t n)');

  const handles: unknown[] = [];
  const close = (): void => handles.splice(0).forEach((handle) => void closeHandle(handle));
  try {
    handles.push(open(PROCESS_ACCESS, 0, pid));
    handles.push(create(null, null));
    assign(handles[1], handles[0]);
  } catch (error) {
    close();
    throw error;
  }
  return {
    // A stack is committed only as it is used.
    stackBytes: 0,
    countsCardMemory: true,
    committedBytes() {
      const counters = Buffer.alloc(COUNTERS.bytes);
      measure(handles[0] ?? null, counters, counters.length);
      return Number(counters.readBigUInt64LE(COUNTERS.pagefileUsage));
    },
    set(bytes) {
      const limits = Buffer.alloc(LIMITS.bytes);
      limits.writeUInt32LE(JOB_OBJECT_LIMIT_JOB_MEMORY, LIMITS.flags);
      limits.writeBigUInt64LE(BigInt(Math.ceil(bytes)), LIMITS.jobMemory);
      limit(handles[1] ?? null, LIMITS.class, limits, limits.length);
    },
    close,
  };
}
