// Reads a buffer as often as it is told. One load brings in a whole cache line, so JavaScript comes
// close to vector code. It reads at four places at once, which is faster than a single stream.
import { parentPort, workerData } from 'node:worker_threads';

const WORDS_PER_LINE = 16;
const words = new Int32Array(workerData / Int32Array.BYTES_PER_ELEMENT).fill(1);

/** @param {Int32Array} all */
function read(all) {
  const quarter = all.length >> 2;
  let total = 0;
  for (let index = 0; index < quarter; index += WORDS_PER_LINE) {
    total += (all[index] ?? 0) + (all[index + quarter] ?? 0);
    total += (all[index + 2 * quarter] ?? 0) + (all[index + 3 * quarter] ?? 0);
  }
  return total;
}

parentPort?.on('message', (passes) =>
  parentPort?.postMessage(Array.from({ length: passes }, () => read(words))),
);
parentPort?.postMessage('filled');
