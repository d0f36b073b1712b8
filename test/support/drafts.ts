import { vi } from 'vitest';
import { Drafter } from '../../src/main/engine/drafter.ts';

/** Has every choice draft up to five tokens of a known answer, with every seventh token wrong. */
export function draftFrom(answer: readonly number[]) {
  const lengths = new Map<unknown, number>();
  vi.spyOn(Drafter.prototype, 'add').mockImplementation(function (this: unknown) {
    lengths.set(this, (lengths.get(this) ?? 0) + 1);
  });
  const flawed = answer.map((token, index) => (index % 7 === 6 ? token ^ 1 : token));
  vi.spyOn(Drafter.prototype, 'propose').mockImplementation(function (this: unknown, most) {
    return flawed.slice(lengths.get(this)).slice(0, Math.min(most, 5));
  });
}
