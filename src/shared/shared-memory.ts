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

const INHERITED_DESCRIPTOR = 3;
const MFD_CLOEXEC = 1;
const MAP_SHARED = 1;
const PROT_READ_WRITE = 3;
const INVALID_HANDLE = -1;
const THIS_PROCESS = -1;
const PAGE_READWRITE = 4;
const FILE_MAP_READ_WRITE = 6;
const PROCESS_DUP_HANDLE = 0x40;
const MAP_VIEW = 'MapViewOfFile(intptr_t, uint32_t access, uint32_t, uint32_t, size_t bytes)';

/** Undefined on macOS, and where Linux refuses it. */
export function createSharedMemory(bytes: number): SharedMemory | undefined {
  if (process.platform === 'win32') return section(bytes);
  return process.platform === 'linux' ? memoryFile(bytes) : undefined;
}

/** The worker's side, for as long as it lives. */
export function mapSharedMemory(handle: number, bytes: number): Uint8Array {
  if (process.platform === 'win32') {
    const map = windowsFunction(`void *${MAP_VIEW}`);
    return new Uint8Array(koffi.view(map(handle, FILE_MAP_READ_WRITE, 0, 0, bytes), bytes));
  }
  const map = koffi.load('libc.so.6').func('void *mmap(void *, size_t, int, int, int, long)');
  const pointer: unknown = map(null, bytes, PROT_READ_WRITE, MAP_SHARED, handle, 0);
  if (BigInt.asIntN(64, koffi.address(pointer)) === -1n)
    throw new Error(`mmap failed with error ${koffi.errno()}`);
  return new Uint8Array(koffi.view(pointer, bytes));
}

/** The host doesn't map it: a worker could cut it short, and a mapping's reader would then be killed. */
function memoryFile(bytes: number): SharedMemory | undefined {
  const create = koffi.load('libc.so.6').func('int memfd_create(const char *, unsigned int)');
  const descriptor = create('stagecoach', MFD_CLOEXEC) as number;
  if (descriptor < 0) return undefined;
  try {
    fs.ftruncateSync(descriptor, bytes);
  } catch {
    // `ulimit -f` holds for it too.
    fs.closeSync(descriptor);
    return undefined;
  }
  const expectAll = (copied: number, { length }: Uint8Array): void => {
    if (copied < length) throw new Error(`Shared memory passed ${copied} of ${length} bytes`);
  };
  return {
    descriptor,
    shareWith: () => INHERITED_DESCRIPTOR,
    read: (start, data) => expectAll(fs.readSync(descriptor, data, 0, data.length, start), data),
    write: (start, data) => expectAll(fs.writeSync(descriptor, data, 0, data.length, start), data),
    close: () => fs.closeSync(descriptor),
  };
}

/** The function throws where Windows returns 0. */
function windowsFunction(prototype: string): (...parameters: unknown[]) => unknown {
  const kernel = koffi.load('kernel32.dll');
  const [native, lastError] = [kernel.func(prototype), kernel.func('uint32_t GetLastError()')];
  return (...parameters) => {
    const result: unknown = native(...parameters);
    if (result) return result;
    throw new Error(`${native.info.name} failed with error ${String(lastError())}`);
  };
}

/** Windows commits all of a section at once, so it is made only when it is first needed. */
function section(bytes: number): SharedMemory {
  const copy = koffi.load('ucrtbase.dll');
  const copyOut = copy.func('void *memcpy(void *target, uintptr_t source, size_t bytes)');
  const copyIn = copy.func('void *memcpy(uintptr_t target, void *source, size_t bytes)');
  let view: { address: number; handle: number } | undefined;

  const open = (pid: number): NonNullable<typeof view> => {
    const create = windowsFunction(
      'intptr_t CreateFileMappingW(intptr_t file, void *, uint32_t, uint32_t, uint32_t bytes, void *)',
    );
    const openProcess = windowsFunction('intptr_t OpenProcess(uint32_t, int, uint32_t id)');
    const duplicate = windowsFunction(
      'int DuplicateHandle(intptr_t, intptr_t, intptr_t to, void *out, uint32_t access, int, uint32_t)',
    );
    const handles: unknown[] = [];
    try {
      handles.push(create(INVALID_HANDLE, null, PAGE_READWRITE, 0, bytes, null));
      handles.push(openProcess(PROCESS_DUP_HANDLE, 0, pid));
      const [own, worker] = handles;
      const theirs = Buffer.alloc(8);
      duplicate(THIS_PROCESS, own, worker, theirs, FILE_MAP_READ_WRITE, 0, 0);
      const map = windowsFunction(`uintptr_t ${MAP_VIEW}`);
      const address = Number(map(own, FILE_MAP_READ_WRITE, 0, 0, bytes));
      return { address, handle: theirs.readUInt32LE() };
    } finally {
      // The view keeps the section.
      for (const handle of handles) windowsFunction('int CloseHandle(intptr_t)')(handle);
    }
  };
  const addressOf = (start: number, { length }: Uint8Array): number => {
    if (view && start >= 0 && start + length <= bytes) return view.address + start;
    throw new RangeError(`Shared memory has no ${length} bytes at ${start}`);
  };
  return {
    shareWith: (pid) => (view ??= open(pid)).handle,
    read: (start, data) => void copyOut(data, addressOf(start, data), data.length),
    write: (start, data) => void copyIn(addressOf(start, data), data, data.length),
    close() {
      if (view) windowsFunction('int UnmapViewOfFile(uintptr_t)')(view.address);
    },
  };
}
