import { once } from 'node:events';
import { pathToFileURL } from 'node:url';
import { Worker } from 'node:worker_threads';
import { packagePath } from '../src/main/programs/installation.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import type { InstructionSet } from '../src/shared/kernels.ts';
import { sum } from '../src/shared/lists.ts';
import { untilChildrenRest } from './process-tree.ts';

const TRIES = 5;

/** What the machine can do with all threads at once. */
export interface Limits {
  readonly set: InstructionSet;
  readonly bytesPerS: number;
  /** Of 4-bit weights with 8-bit activations. */
  readonly multiplyAddsPerS: number;
}

/** The best of a few tries. */
async function measureLimits(threads: number): Promise<Limits> {
  const set = instructionSet();
  if (!set) throw new Error('Our kernels do not run on this processor');
  const libraryUrl = pathToFileURL(packagePath('dist/shared/kernel-library.js')).href;
  const script = new URL('limits-thread.js', import.meta.url);
  const workers = Array.from(
    { length: threads },
    () => new Worker(script, { workerData: { set, libraryUrl }, execArgv: [] }),
  );
  const allReplies = (): Promise<unknown[][]> =>
    Promise.all(workers.map((worker) => once(worker, 'message')));
  const bestRateOf = async (work: 'read' | 'multiply'): Promise<number> => {
    let best = 0;
    for (let attempt = 0; attempt < TRIES; attempt++) {
      const startMs = performance.now();
      for (const worker of workers) worker.postMessage(work);
      const done = sum((await allReplies()).flat().map(Number));
      best = Math.max(best, (1000 * done) / (performance.now() - startMs));
    }
    return best;
  };
  try {
    await allReplies();
    await untilChildrenRest();
    return {
      set,
      bytesPerS: await bestRateOf('read'),
      multiplyAddsPerS: await bestRateOf('multiply'),
    };
  } finally {
    await Promise.all(workers.map((worker) => worker.terminate()));
  }
}

/** The better of the limits before and after `work`, since the machine's speed drifts. */
export async function limitsAround(threads: number, work: () => Promise<void>): Promise<Limits> {
  const before = await measureLimits(threads);
  await work();
  const after = await measureLimits(threads);
  return {
    set: after.set,
    bytesPerS: Math.max(before.bytesPerS, after.bytesPerS),
    multiplyAddsPerS: Math.max(before.multiplyAddsPerS, after.multiplyAddsPerS),
  };
}
