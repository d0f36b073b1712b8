// Finds Windows processes by their program's whole path: by name, node.exe would be anyone's.
import fs from 'node:fs';
import path from 'node:path';
import koffi from 'koffi';

const QUERY_LIMITED_INFORMATION = 0x1000;
const MOST_PROCESSES = 65_536;
const LONGEST_PATH = 32_768;

const kernel = koffi.load('kernel32.dll');
const enumerate = kernel.func('int K32EnumProcesses(void *ids, uint32_t bytes, void *usedBytes)');
const open = kernel.func('void *OpenProcess(uint32_t access, int inherit, uint32_t id)');
const close = kernel.func('int CloseHandle(void *handle)');
const imageName = kernel.func(
  'int QueryFullProcessImageNameW(void *process, uint32_t flags, void *name, void *length)',
);

function programOf(id: number): string | undefined {
  const handle: unknown = open(QUERY_LIMITED_INFORMATION, 0, id);
  if (!handle) return undefined;
  const name = Buffer.alloc(2 * LONGEST_PATH);
  const length = Uint32Array.of(LONGEST_PATH);
  const isKnown = imageName(handle, 0, name, length) !== 0;
  close(handle);
  return isKnown ? name.toString('utf16le', 0, 2 * (length[0] ?? 0)) : undefined;
}

/** One spelling for a path that may have short names, junctions or other capitals. */
function canonical(file: string): string {
  try {
    return fs.realpathSync.native(file).toLowerCase();
  } catch {
    return path.resolve(file).toLowerCase();
  }
}

/** The ids of the other processes that run one of these programs. */
export function processesOf(programs: readonly string[]): number[] {
  const ids = new Uint32Array(MOST_PROCESSES);
  const usedBytes = new Uint32Array(1);
  if (enumerate(ids, ids.byteLength, usedBytes) === 0) {
    throw new Error('Windows did not list its processes.');
  }
  const wanted = programs.map(canonical);
  return [...ids.subarray(0, (usedBytes[0] ?? 0) / ids.BYTES_PER_ELEMENT)].filter((id) => {
    const program = id === process.pid ? undefined : programOf(id);
    return program !== undefined && wanted.includes(canonical(program));
  });
}

export function endProcesses(programs: readonly string[]): void {
  for (const id of processesOf(programs)) {
    try {
      process.kill(id, 'SIGKILL');
    } catch {
      // It went with its parent; or it runs as an administrator, and the caller still finds it.
    }
  }
}
