// Memory that a host and one of its workers both reach. It has no name and no file, so no other process can
// open it, and it goes when both have. The host gives the worker a handle, so the worker opens nothing.
import fs from 'node:fs';
import koffi from 'koffi';

/** The host's side. It copies, because Electron allows no view of foreign memory. Only what is written takes RAM. */
export interface SharedMemory {
  /** On Linux, the descriptor that the worker must inherit as `INHERITED_DESCRIPTOR`. */
  readonly descriptor?: number;
  /** Must come before a read or a write. Returns what the process with this id calls the memory. */
  shareWith(pid: number): number;
  read(start: number, target: Uint8Array): void;
  write(start: number, source: Uint8Array): void;
  /** Nothing may be called after this. */
  close(): void;
}

interface Mapped {
  readonly pointer: unknown;
  readonly theirHandle: number;
}

const INHERITED_DESCRIPTOR = 3;
const MFD_CLOEXEC_SEALABLE = 3;
const F_ADD_SEALS = 1033;
const F_SEAL_SHRINK = 2;
const MAP_SHARED = 1;
const PROT_READ_WRITE = 3;
const INVALID_HANDLE = -1;
const THIS_PROCESS = -1;
const PAGE_READWRITE = 4;
const FILE_MAP_READ_WRITE = 6;
const PROCESS_DUP_HANDLE = 0x40;

const isWindows = process.platform === 'win32';
const cLibrary = (): ReturnType<typeof koffi.load> =>
  koffi.load(isWindows ? 'ucrtbase.dll' : 'libc.so.6');

/** Undefined on macOS, and where Linux refuses it. */
export function createSharedMemory(bytes: number): SharedMemory | undefined {
  const descriptor = process.platform === 'linux' ? memoryFile(bytes) : undefined;
  if (descriptor === undefined && !isWindows) return undefined;
  const copyOut = cLibrary().func('uintptr_t memcpy(void *to, uintptr_t from, size_t bytes)');
  const copyIn = cLibrary().func('uintptr_t memcpy(uintptr_t to, void *from, size_t bytes)');
  // Windows commits all of a section at once, and most workers never need theirs.
  let mapped: Mapped | undefined;
  const open = (pid: number): Mapped =>
    descriptor === undefined
      ? sectionFor(pid, bytes)
      : { pointer: map(descriptor, bytes), theirHandle: INHERITED_DESCRIPTOR };
  const addressOf = (start: number, { length }: Uint8Array): bigint => {
    if (mapped && start >= 0 && start + length <= bytes)
      return koffi.address(mapped.pointer) + BigInt(start);
    throw new RangeError(`Shared memory has no ${length} bytes at ${start}`);
  };
  return {
    descriptor,
    shareWith: (pid) => (mapped ??= open(pid)).theirHandle,
    read: (start, data) => void copyOut(data, addressOf(start, data), data.length),
    write: (start, data) => void copyIn(addressOf(start, data), data, data.length),
    close() {
      if (mapped) unmap(mapped.pointer, bytes);
      if (descriptor !== undefined) fs.closeSync(descriptor);
      mapped = undefined;
    },
  };
}

/** The worker's side, for as long as it lives. */
export function mapSharedMemory(handle: number, bytes: number): Uint8Array {
  return new Uint8Array(koffi.view(map(handle, bytes), bytes));
}

function map(handle: number, bytes: number): unknown {
  if (isWindows) {
    const view = 'void *MapViewOfFile(intptr_t, uint32_t access, uint32_t, uint32_t, size_t)';
    return callWindows(view, handle, FILE_MAP_READ_WRITE, 0, 0, bytes);
  }
  const mmap = cLibrary().func('void *mmap(void *, size_t, int, int, int, long)');
  const pointer: unknown = mmap(null, bytes, PROT_READ_WRITE, MAP_SHARED, handle, 0);
  if (BigInt.asIntN(64, koffi.address(pointer)) !== -1n) return pointer;
  throw new Error(`mmap failed with error ${koffi.errno()}`);
}

function unmap(pointer: unknown, bytes: number): void {
  if (isWindows) callWindows('int UnmapViewOfFile(void *)', pointer);
  else cLibrary().func('int munmap(void *, size_t)')(pointer, bytes);
}

function memoryFile(bytes: number): number | undefined {
  const create = cLibrary().func('int memfd_create(const char *, unsigned int)');
  const resize = cLibrary().func('int ftruncate(int, long)');
  const control = cLibrary().func('int fcntl(int, int, ...)');
  const descriptor = create('stagecoach', MFD_CLOEXEC_SEALABLE) as number;
  if (descriptor < 0) return undefined;
  // `ulimit -f` may refuse the size. Without the seal, a worker could cut it short, and so end the host.
  const isReady =
    resize(descriptor, bytes) === 0 && control(descriptor, F_ADD_SEALS, 'int', F_SEAL_SHRINK) === 0;
  if (isReady) return descriptor;
  fs.closeSync(descriptor);
  return undefined;
}

function sectionFor(pid: number, bytes: number): Mapped {
  const create =
    'intptr_t CreateFileMappingW(intptr_t, void *, uint32_t, uint32_t, uint32_t, void *)';
  const duplicate =
    'int DuplicateHandle(intptr_t, intptr_t, intptr_t to, void *out, uint32_t access, int, uint32_t)';
  const handles: unknown[] = [];
  try {
    handles.push(callWindows(create, INVALID_HANDLE, null, PAGE_READWRITE, 0, bytes, null));
    handles.push(
      callWindows('intptr_t OpenProcess(uint32_t, int, uint32_t)', PROCESS_DUP_HANDLE, 0, pid),
    );
    const [[section, worker], theirs] = [handles, Buffer.alloc(8)];
    callWindows(duplicate, THIS_PROCESS, section, worker, theirs, FILE_MAP_READ_WRITE, 0, 0);
    return { pointer: map(Number(section), bytes), theirHandle: theirs.readUInt32LE() };
  } finally {
    // The view keeps the section.
    for (const handle of handles) callWindows('int CloseHandle(intptr_t)', handle);
  }
}

/** Throws where Windows returns 0. */
function callWindows(prototype: string, ...parameters: unknown[]): unknown {
  const kernel = koffi.load('kernel32.dll');
  const [native, lastError] = [kernel.func(prototype), kernel.func('uint32_t GetLastError()')];
  const result: unknown = native(...parameters);
  if (result) return result;
  throw new Error(`${native.info.name} failed with error ${String(lastError())}`);
}
