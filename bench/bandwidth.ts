import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { MIB } from '../src/shared/sizes.ts';

/** For each thread: far more than any processor's cache. */
const BUFFER_BYTES = 512 * MIB;
const PASSES = 2;
const TRIES = 20;

/** The bytes that `threads` threads read from memory in a second, at the best of a few tries. */
export async function measureBandwidth(threads: number): Promise<number> {
  const workers = Array.from(
    { length: threads },
    () =>
      new Worker(new URL('bandwidth-thread.js', import.meta.url), {
        workerData: BUFFER_BYTES,
        execArgv: [],
      }),
  );
  const allReplies = (): Promise<unknown> =>
    Promise.all(workers.map((worker) => once(worker, 'message')));
  try {
    await allReplies();
    let shortestMs = Infinity;
    for (let attempt = 0; attempt < TRIES; attempt++) {
      const startMs = performance.now();
      for (const worker of workers) worker.postMessage(PASSES);
      await allReplies();
      shortestMs = Math.min(shortestMs, performance.now() - startMs);
    }
    return (1000 * threads * PASSES * BUFFER_BYTES) / shortestMs;
  } finally {
    await Promise.all(workers.map((worker) => worker.terminate()));
  }
}
