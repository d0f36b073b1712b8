import { PREFILL_CHUNK_TOKENS } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import type { Manifest } from '../models/manifest.ts';
import { RemoteStage } from '../network/loans/remote-stage.ts';
import { MAX_PARCEL_BYTES } from '../network/methods.ts';
import type { Leg } from '../placement/leg.ts';
import type { Hop } from '../placement/replay.ts';

/** A generation waits for this. Lenders that take longer to link are not chained on this route. */
const LINK_WAIT_MS = 1_000;
/** A link may well have been lost once, while nothing ran. */
const MOST_FAILURES = 2;

export type RouteHop = Hop & { readonly leg: Leg };

/** Groups a route's hops: within a chain, each lender hands its results straight to the next. */
export async function chainsOf(
  manifest: Manifest,
  hops: readonly RouteHop[],
): Promise<RouteHop[][]> {
  const chunkBytes =
    manifest.kind === 'language' ? 4 * PREFILL_CHUNK_TOKENS * manifest.hidden_size : Infinity;
  const joins = await Promise.all(
    hops.map(async ({ stage, layout, leg }, index) => {
      const before = hops[index - 1];
      if (!(before?.stage instanceof RemoteStage && stage instanceof RemoteStage)) return false;
      const { outputs } = before.layout;
      const isEnough = layout.inputs.every((name) => outputs.includes(name));
      const fits = outputs.length * chunkBytes <= MAX_PARCEL_BYTES;
      if (!isEnough || !fits || leg.forwardFailures >= MOST_FAILURES) return false;
      const chained = before.stage.chainTo(stage).catch(() => false);
      return (await settlesWithin(chained, LINK_WAIT_MS)) && chained;
    }),
  );
  const chains: RouteHop[][] = [];
  hops.forEach((hop, index) => (at(joins, index) ? chains.at(-1)?.push(hop) : chains.push([hop])));
  return chains;
}
