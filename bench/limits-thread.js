// Reads memory or multiplies with the kernels' library, and answers with how much it did.
import { parentPort, workerData } from 'node:worker_threads';

/** Far more than any processor's cache. */
const BUFFER_BYTES = 512 * 2 ** 20;
const PASSES = 2;
/** Enough for some tens of milliseconds. */
const LEAST_MULTIPLY_ADDS = 1e10;

const { set, libraryUrl } = workerData;
const library = (await import(libraryUrl)).kernelLibrary();
const read = library.func('uint64_t stagecoach_read(const char *, const void *, size_t)');
const peak = library.func('double stagecoach_peak(const char *, int64_t)');
const bytes = Buffer.alloc(BUFFER_BYTES, 1);
const rounds = Math.ceil(LEAST_MULTIPLY_ADDS / peak(set, 1));

function readAll() {
  for (let pass = 0; pass < PASSES; pass++) read(set, bytes, bytes.length);
  return PASSES * bytes.length;
}

parentPort?.on('message', (work) =>
  parentPort?.postMessage(work === 'read' ? readAll() : peak(set, rounds)),
);
parentPort?.postMessage('ready');
