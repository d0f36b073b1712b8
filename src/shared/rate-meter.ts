import { sum } from './lists.ts';

const WINDOW_MS = 3_000;

/** Counts events, such as tokens, and gives their rate over the last few seconds. */
export class RateMeter {
  private events: { atMs: number; count: number }[] = [];

  add(count: number): void {
    this.events = [...this.recent(), { atMs: performance.now(), count }];
  }

  get perSecond(): number {
    return Math.round((10_000 * sum(this.recent().map(({ count }) => count))) / WINDOW_MS) / 10;
  }

  private recent(): RateMeter['events'] {
    const sinceMs = performance.now() - WINDOW_MS;
    return this.events.filter(({ atMs }) => atMs > sinceMs);
  }
}
