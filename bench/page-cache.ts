// Some virtual machines drop files' pages that look idle, however much memory is free. A trial would then
// time the disk for an engine that maps its weights, and not for one that has copied them.
import fs from 'node:fs';
import koffi from 'koffi';

const PROT_READ = 1;
const MAP_SHARED = 1;

/** Holds files in the page cache until it is closed. That takes root, or a high `ulimit -l`. */
export function holdInPageCache(files: readonly string[]): { close(): Promise<void> } {
  const libc = koffi.load('libc.so.6');
  const mmap = libc.func('intptr_t mmap(intptr_t, size_t, int, int, int, int64_t)');
  const mlock = libc.func('int mlock(intptr_t, size_t)');
  const munmap = libc.func('int munmap(intptr_t, size_t)');
  const mappings = files.map((file) => {
    const descriptor = fs.openSync(file, 'r');
    const bytes = fs.fstatSync(descriptor).size;
    const address: unknown = mmap(0, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    fs.closeSync(descriptor);
    return { address, bytes, isHeld: bytes === 0 || mlock(address, bytes) === 0 };
  });
  if (!mappings.every(({ isHeld }) => isHeld))
    console.error('The weights could not be locked in memory, so the system may drop them.');
  return {
    close() {
      for (const { address, bytes } of mappings) munmap(address, bytes);
      return Promise.resolve();
    },
  };
}
