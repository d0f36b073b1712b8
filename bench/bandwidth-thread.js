// Reads a buffer as often as it is told. A search for a byte that isn't there runs the C library's
// memchr, whose vector loads outpace memory; a loop in JavaScript would measure the core instead.
import { parentPort, workerData } from 'node:worker_threads';

const buffer = Buffer.alloc(workerData, 1);

parentPort?.on('message', (passes) => {
  for (let pass = 0; pass < passes; pass++) {
    if (buffer.includes(0)) throw new Error('The search ended early');
  }
  parentPort?.postMessage('read');
});
parentPort?.postMessage('filled');
