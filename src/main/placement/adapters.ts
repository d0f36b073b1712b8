// How a route comes to serve an adapter. Usually each stage simply loads its share. If one can't, the
// base is planned again with what the adapter needs: the CPU, some memory, other peers or none.
import { isDeepStrictEqual } from 'node:util';
import { asStagecoachError, StagecoachError, type ErrorCode } from '../../shared/errors.ts';
import { touches, type Adapter, type AdapterWatch } from '../models/adapter.ts';
import { blobsOfBlocks, totalBytes, type AdapterNeeds } from '../models/manifest.ts';
import type { Stage } from '../stages/stage.ts';
import type { Lender } from './plan/peer-capacity.ts';

/** The refusals that the same host may not give if the plan allows for the adapter. */
const CURABLE: readonly ErrorCode[] = ['no_runnable_device', 'budget_exceeds_device'];

/** The needs of a route that must be on CPUs, with no adapter to make room for. */
export const ONLY_CPU: AdapterNeeds = { ids: [], bytes: 0, refusedBy: [] };

/** A stage can't serve an adapter. It goes on serving all else. */
export class AdapterRefused extends StagecoachError {
  constructor(
    { code, message, remedy }: StagecoachError,
    readonly peerId?: string,
  ) {
    super(code, message, remedy);
  }
}

export function privacyRemedy(name: string): string {
  return `The adapter "${name}" is private, so no other PC may run a part of its base for it: "stagecoach share ${name}", or Shared on its page, allows that.`;
}

/** Resolves once all the stages have the adapter. They keep it until the result is called. */
export async function holdAdapter(
  stages: readonly Stage[],
  adapter: Adapter | undefined,
  watch: AdapterWatch,
): Promise<() => void> {
  if (!adapter) return () => undefined;
  // Even a peer whose layers it leaves alone would see what it has computed.
  const wouldLeave = (): boolean => adapter.staysHere() && stages.some(({ peer }) => peer);
  if (wouldLeave()) throw mustStay(adapter);
  const changed = stages.filter(({ part }) => touches(adapter.manifest, part));
  const results = await Promise.allSettled(
    changed.map((stage) =>
      stage.adapters.hold(adapter, watch).catch((error: unknown) => {
        throw new AdapterRefused(asStagecoachError(error), stage.peer?.id);
      }),
    ),
  );
  const release = (): void => {
    for (const result of results) if (result.status === 'fulfilled') result.value();
  };
  const failure = results.find((result) => result.status === 'rejected');
  // The owner may have made it private meanwhile.
  if (!failure && !wouldLeave()) return release;
  release();
  watch.signal.throwIfAborted();
  throw failure && !wouldLeave() ? failure.reason : mustStay(adapter);
}

function mustStay({ name }: Adapter): AdapterRefused {
  const message = `The base of "${name}" runs on other PCs too.`;
  return new AdapterRefused(new StagecoachError('no_route', message, privacyRemedy(name)));
}

/** What a plan must allow for, so that its route serves this adapter beside the earlier ones. */
export function needsWith(adapter: Adapter, earlier?: AdapterNeeds): AdapterNeeds {
  return {
    ids: [...new Set([...(earlier?.ids ?? []), adapter.id])],
    bytes: Math.max(earlier?.bytes ?? 0, totalBytes(blobsOfBlocks(adapter.manifest.blocks))),
    privateName: adapter.staysHere() ? adapter.name : earlier?.privateName,
    refusedBy: earlier?.refusedBy ?? [],
  };
}

/** The needs with which to plan again after a refusal. Undefined if no other plan can help. */
export function needsAfter(
  { code, peerId }: AdapterRefused,
  adapter: Adapter,
  earlier: AdapterNeeds | undefined,
): AdapterNeeds | undefined {
  const needs = needsWith(adapter, earlier);
  const isNew = !isDeepStrictEqual(needs, earlier);
  if (isNew && (CURABLE.includes(code) || (code === 'no_route' && peerId === undefined)))
    return needs;
  if (peerId === undefined || needs.refusedBy.includes(peerId)) return undefined;
  return { ...needs, refusedBy: [...needs.refusedBy, peerId] };
}

/** The lenders as a plan for adapters sees them: their CPUs alone, less the adapters' memory. */
export function lendersFor(needs: AdapterNeeds | undefined, lenders: readonly Lender[]): Lender[] {
  if (!needs) return [...lenders];
  const less = (bytes: number): number => Math.max(bytes - needs.bytes, 0);
  return lenders.flatMap(({ id, advert, rttMs, isRelayed }) => {
    const isApproved = needs.ids.every((adapter) => advert.approved?.includes(adapter) ?? true);
    if (needs.privateName !== undefined || needs.refusedBy.includes(id) || !isApproved) return [];
    const devices = advert.devices
      .filter((offer) => offer.ep === 'cpu' && !offer.is_outside)
      .map((offer) => ({ ...offer, free_bytes: less(offer.free_bytes) }));
    const loaded = advert.loaded.filter(
      ({ device }) => device === '' || devices.some((offer) => offer.id === device),
    );
    const seen = { ...advert, devices, loaded, free_bytes: less(advert.free_bytes) };
    return { id, advert: seen, rttMs, isRelayed };
  });
}
