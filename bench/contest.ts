import { at } from '../src/shared/lists.ts';
import type { Engine, Timing, Trial } from './engine.ts';
import { spreadOf } from './figures.ts';

/** Settings that fall below this share of their engine's best, in both rates, run no further round. */
const KEPT_SHARE = 0.8;

/** An engine's results, one for each round that it ran. */
export interface Entry {
  readonly engine: Engine;
  readonly timings: Timing[];
  readonly decode: number[];
  readonly prefill: number[];
}

export type Rate = 'decode' | 'prefill';

/** Of an engine's settings, the one with the best median. */
export function bestOf(entries: readonly Entry[], name: string, rate: Rate): Entry {
  const median = (entry: Entry): number => spreadOf(entry[rate]).median;
  const own = entries.filter(({ engine }) => engine.name === name);
  return at(
    own.sort((a, b) => median(b) - median(a)),
    0,
  );
}

function mayStillWin(entry: Entry, entries: readonly Entry[]): boolean {
  return (['decode', 'prefill'] as const).some((rate) => {
    const leader = bestOf(entries, entry.engine.name, rate);
    return Math.max(...entry[rate]) >= KEPT_SHARE * spreadOf(leader[rate]).median;
  });
}

/** Gives each trial to the engines in turn, so that whatever else slows the machine slows all. */
export async function runContest(
  engines: readonly Engine[],
  trials: readonly Trial[],
): Promise<Entry[]> {
  let entries = engines.map((engine): Entry => ({ engine, timings: [], decode: [], prefill: [] }));
  for (const trial of trials) {
    for (const { engine, timings, decode, prefill } of entries) {
      const timing = await engine.generate(trial);
      if (timing.tokens.length !== trial.newTokens)
        throw new Error(`${engine.name} made ${timing.tokens.length} of ${trial.newTokens} tokens`);
      timings.push(timing);
      decode.push((1000 * (trial.newTokens - 1)) / timing.decodeMs);
      prefill.push((1000 * trial.prompt.length) / timing.firstTokenMs);
    }
    // One round alone may be noise.
    if (trial !== trials[0]) entries = entries.filter((entry, _, all) => mayStillWin(entry, all));
  }
  return entries;
}
