import fs from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';

/** On Windows, a virus scanner or an indexer holds a new file for a moment, and it can't be renamed. */
const HELD = ['EPERM', 'EACCES', 'EBUSY'];
const PAUSES_MS = [10, 20, 50, 100, 200, 400, 800];

/** How long to wait before the next try. Throws the error if there is to be no other try. */
function pauseAfter(error: unknown, failures: number): number {
  const isHeld =
    process.platform === 'win32' && HELD.includes((error as NodeJS.ErrnoException).code ?? '');
  const pauseMs = PAUSES_MS[failures];
  if (!isHeld || pauseMs === undefined) throw error;
  return pauseMs;
}

export async function rename(from: string, to: string, isHopeless?: () => boolean): Promise<void> {
  for (let failures = 0; ; failures++) {
    try {
      await fs.promises.rename(from, to);
      return;
    } catch (error) {
      if (isHopeless?.()) throw error;
      await sleep(pauseAfter(error, failures));
    }
  }
}

export function renameSync(from: string, to: string): void {
  for (let failures = 0; ; failures++) {
    try {
      fs.renameSync(from, to);
      return;
    } catch (error) {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, pauseAfter(error, failures));
    }
  }
}
