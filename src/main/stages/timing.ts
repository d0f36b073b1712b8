// How a loaded stage is timed, for `auto` and for `doctor`.
const TIMED_RUNS = 5;
const TIMING_MS = 1_000;

export async function quickestMs(run: () => Promise<unknown>): Promise<number> {
  const endMs = performance.now() + TIMING_MS;
  const times: number[] = [];
  while (times.length < TIMED_RUNS && performance.now() < endMs) {
    const startMs = performance.now();
    await run();
    times.push(performance.now() - startMs);
  }
  return Math.min(...times);
}
