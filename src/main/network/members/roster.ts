import { createHash } from 'node:crypto';
import { z } from 'zod';
import { JSON_LIMITS } from '../../../shared/json-limits.ts';
import { uniqueBy } from '../../../shared/lists.ts';
import { unpack } from '../../../shared/packing.ts';
import { keySchema } from './invite.ts';
import type { Signed } from './signing.ts';

export const MAX_MEMBERS = 1024;
/** The most earlier rosters that one names. The largest roster then still fits in a hello. */
const MAX_EARLIER = 1024;

export const markSchema = z.string().length(16);

/** The founder's signed list of who stays after a removal. Only they get it: it has the new secret. */
const rosterSchema = z.object({
  tag: keySchema,
  epoch: z.int().positive(),
  secret: keySchema,
  members: z.array(keySchema).max(MAX_MEMBERS + 1),
  /** The epochs and marks of the rosters whose removals this one keeps. */
  earlier: z
    .array(z.tuple([z.int(), markSchema]))
    .max(MAX_EARLIER)
    .default([]),
});
export type Roster = z.infer<typeof rosterSchema>;

export function readRoster({ body }: Signed): Roster {
  return rosterSchema.parse(unpack(body, JSON_LIMITS.message.values));
}

/** Tells two rosters of one epoch apart, without giving their secrets away. */
export function markOf({ secret }: { secret: string }): string {
  return createHash('sha256').update(`stagecoach/mark/${secret}`).digest('hex').slice(0, 16);
}

/** The `earlier` field for a new roster that replaces all of these. */
export function historyOf(rosters: readonly Roster[]): Roster['earlier'] {
  const all = rosters.flatMap((roster): Roster['earlier'] => [
    ...roster.earlier,
    [roster.epoch, markOf(roster)],
  ]);
  return uniqueBy(all, ([, mark]) => mark)
    .sort(([a], [b]) => a - b)
    .slice(-MAX_EARLIER);
}

/**
 * Whether the founder signed one of the two without knowing of the other, as it does when its home
 * is put back from a backup. Each may then list a member that the other has removed.
 */
export function areRivals(one: Roster, other: Roster): boolean {
  const [older, newer] = one.epoch <= other.epoch ? [one, other] : [other, one];
  const known = historyOf([newer]).filter(([epoch]) => epoch === older.epoch);
  return known.length > 0 && !known.some(([, mark]) => mark === markOf(older));
}
