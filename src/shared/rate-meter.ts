import { sum } from './lists.ts';

const WINDOW_MS = 3_000;

/** How many of something there were in each of the last seconds. */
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
