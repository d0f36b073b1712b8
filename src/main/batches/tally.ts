import type { BatchShare } from '../../shared/batches.ts';
import { at, sum } from '../../shared/lists.ts';
import type { Route } from '../placement/route.ts';

/** A rate looks this far back, or further if too few items have ended in that time. */
const RECENT = { ms: 20_000, marks: 8 };
const MARK_MS = 500;
const MOST_NOTES = 5;

/** Counts items, and gives their recent rate. */
class Rate {
  count = 0;
  private readonly marks: { atMs: number; count: number }[];

  constructor(startMs: number) {
    this.marks = [{ atMs: startMs, count: 0 }];
  }

  get perS(): number {
    const first = at(this.marks, 0);
    return (1000 * (this.count - first.count)) / Math.max(performance.now() - first.atMs, 1);
  }

  add(count: number): void {
    const { marks } = this;
    const atMs = performance.now();
    this.count += count;
    if (atMs - at(marks, marks.length - 1).atMs > MARK_MS) marks.push({ atMs, count: this.count });
    while (marks.length > RECENT.marks && atMs - at(marks, 1).atMs > RECENT.ms) marks.shift();
  }
}

/** One job's beginning on a route. */
export interface Visit {
  readonly route: Route;
  readonly atMs: number;
}

/** How far a running batch has come, how fast it goes, and who does how much. */
export class Tally {
  total: number | null = null;
  done = 0;
  failed = 0;
  readonly notes: string[] = [];
  private all: Rate | undefined;
  private readonly rates = new Map<string, Omit<BatchShare, 'done' | 'per_s'> & { rate: Rate }>();

  get msLeft(): number {
    const perS = this.all?.perS ?? 0;
    return this.total === null || perS === 0 ? Infinity : (1000 * (this.total - this.done)) / perS;
  }

  /** Items that took several jobs count for each job's route in equal parts. */
  add(count: number, visits: readonly Visit[]): void {
    this.done += count;
    for (const { route, atMs } of visits) {
      const stage = route.stages.find(({ peer }) => peer) ?? at(route.stages, 0);
      const { device = 'cpu', device_name: name } = stage.isLoaded ? stage.figures() : {};
      const key = `${stage.peer?.id ?? ''}/${device}/${stage.peer ? '' : (name ?? '')}`;
      const share = this.rates.get(key) ?? {
        peer: stage.peer?.name ?? null,
        device,
        rate: new Rate(atMs),
      };
      this.rates.set(key, share);
      share.rate.add(count / visits.length);
      // The time of the first load says nothing of the rest.
      this.all ??= new Rate(atMs);
    }
    this.all?.add(count);
  }

  note(text: string): void {
    if (this.notes.length < MOST_NOTES) this.notes.push(text);
    else this.notes[MOST_NOTES] = 'There were more such notes.';
  }

  /** The shares are rounded so that they add up. */
  shares(): BatchShare[] {
    const rates = [...this.rates.values()];
    const upTo = (index: number): number =>
      Math.round(sum(rates.slice(0, index).map(({ rate }) => rate.count)));
    return rates.map(({ rate, ...where }, index) => ({
      ...where,
      done: upTo(index + 1) - upTo(index),
      per_s: Number(rate.perS.toPrecision(3)),
    }));
  }
}
