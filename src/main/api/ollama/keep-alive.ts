// Ollama's `keep_alive`: how long a model stays loaded after a request.
import { z } from 'zod';
import { sum } from '../../../shared/lists.ts';
import type { Host } from '../../host.ts';
import { baseIdOf } from '../../models/adapter.ts';

const UNITS_MS: Readonly<Record<string, number>> = {
  ...{ ns: 1e-6, us: 1e-3, µs: 1e-3, ms: 1 },
  ...{ s: 1000, m: 60_000, h: 3_600_000 },
};
const TERM = /(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h)/g;
const EXPECTED = 'expected seconds, or a duration such as "5m" or "1h30m"';

/** Go's way to write a duration, or seconds. NaN if it is neither. */
function millisecondsOf(given: number | string): number {
  if (typeof given === 'number' || /^-?\d+$/.test(given)) return 1000 * Number(given);
  if (!/^[+-]?$/.test(given.replace(TERM, '')) || !/\d/.test(given)) return NaN;
  const terms = Array.from(
    given.matchAll(TERM),
    ([, amount, unit = '']) => Number(amount) * (UNITS_MS[unit] ?? NaN),
  );
  return sum(terms) * (given.startsWith('-') ? -1 : 1);
}

/** Gives milliseconds. A negative duration has no end. */
export const keepAliveSchema = z
  .union([z.number(), z.string().max(100)], EXPECTED)
  .transform(millisecondsOf)
  .refine((ms) => !Number.isNaN(ms), EXPECTED)
  .transform((ms) => (ms < 0 ? Infinity : ms))
  .nullish();

/** Has a model's route go when it has been unused for so long. Without a time, the owner's setting holds again. */
export async function keepAlive(
  { store, routes }: Host,
  name: string,
  forMs: number | null | undefined,
): Promise<void> {
  if (!store.has(name)) return;
  const entry = store.entry(name);
  const baseId = baseIdOf(await store.manifest(entry.id));
  const loaded = baseId !== undefined && store.has(baseId) ? store.entry(baseId) : entry;
  await routes.keepFor(loaded.name, forMs ?? undefined);
}
