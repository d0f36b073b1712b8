import { StagecoachError } from '../../../shared/errors.ts';
import { at, sum } from '../../../shared/lists.ts';
import { totalOf } from '../../../shared/memory.ts';
import { formatExactSize } from '../../../shared/sizes.ts';
import type { LanguageManifest, Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import {
  checkMemory,
  covers,
  newStageSeconds,
  type Capacity,
  type Placement,
  type Range,
} from './capacity.ts';
import { cover, type Cover } from './cover.ts';
import { bidOf, layerTotal, loadedBids, type RoomBid, type Sizing } from './offers.ts';
import { Sizes } from './sizes.ts';

/** One more slot is worth a route that is slower by this much. */
const SLOT_WORTH = 0.03;

export interface Demand {
  readonly context: number;
  /** The numbers of slots that will do, best first. */
  readonly slots: readonly number[];
  /** Over how many workers to cut this host's share. */
  readonly stages: number;
  /** Room to leave on this host if that can be done, for checking peers' results. */
  readonly aside?: Part;
}

type LanguageModel = Model<LanguageManifest>;

export interface Draft {
  readonly placements: Placement[];
  readonly seconds: number;
}

function placementsOf({ shares }: Cover<RoomBid>): Placement[] {
  return shares.flatMap(({ bid, start, end }) =>
    bid.parts(start, end).map((part) => ({ part, peer: bid.room.peer })),
  );
}

export function peerBids(
  manifest: LanguageManifest,
  peers: readonly Capacity[],
  sizing: Sizing,
): RoomBid[] {
  return peers.flatMap((room) => [
    bidOf(manifest, room, sizing),
    ...loadedBids(manifest, room, sizing),
  ]);
}

/** This host's layers over `stages` workers, with the embedding and the head joined to their neighbours. */
function ownParts(
  manifest: LanguageManifest,
  layers: readonly Part[],
  stages: number,
  sizing: Sizing,
): Part[] {
  const head = manifest.blocks.length - 1;
  const parts = layers.flatMap((part) => {
    const workers = layers.length === 1 ? Math.min(stages, part.end - part.start) : 1;
    const edge = (worker: number): number =>
      part.start + Math.round(((part.end - part.start) * worker) / workers);
    return Array.from({ length: workers }, (_, worker) => ({
      ...part,
      start: edge(worker),
      end: edge(worker + 1),
    }));
  });
  const [first, last] = [parts[0], parts.at(-1)];
  if (first?.start === 1) first.start = 0;
  else parts.unshift({ start: 0, end: 1, ...sizing });
  if (last?.end === head) last.end = head + 1;
  else parts.push({ start: head, end: head + 1, ...sizing });
  return parts;
}

/** This host's layers come first or last, so that they need no worker of their own. */
export function ownBid(
  manifest: LanguageManifest,
  { stages, aside }: Demand,
  here: Capacity,
  sizing: Sizing,
): RoomBid {
  const total = layerTotal(manifest);
  const fits = (layers: Part[]): boolean => {
    const isAll = sum(layers.map(({ start, end }) => end - start)) === total;
    return !here.shortfall([
      ...ownParts(manifest, layers, stages, sizing),
      ...(aside && !isAll ? [aside] : []),
    ]);
  };
  const bid = bidOf(manifest, here, sizing, fits, newStageSeconds(here, 0));
  // The last place is a little dearer, so that the first is taken where nothing speaks for either.
  const surcharge = (start: number, end: number): number =>
    start === 0 ? 0 : end === total ? 1e-3 : Infinity;
  return {
    ...bid,
    isChoosy: true,
    seconds: (start, end) => bid.seconds(start, end) + surcharge(start, end),
  };
}

/** The ways for this host to take layers. Each is tried only if those before it give no route. */
function* ownChoices(
  own: RoomBid,
  others: readonly RoomBid[],
  total: number,
): Generator<RoomBid[]> {
  const where = (isAllowed: (start: number, end: number) => boolean): RoomBid => ({
    ...own,
    seconds: (start, end) => (isAllowed(start, end) ? own.seconds(start, end) : Infinity),
  });
  yield [own];
  // Its room was found for its most layers, in the first place. Other shares seldom need more.
  yield [where((start, end) => start === 0 && end === own.most)];
  if (own.most + sum(others.map(({ most }) => most)) < total) return;
  // At both ends, around stages that peers have loaded for others.
  for (const front of new Set(others.flatMap(({ only }) => only?.[0] ?? []))) {
    if (front === 0 || front >= own.most) continue;
    yield [
      { ...own, only: [0, front], most: front },
      { ...where((_, end) => end === total), most: own.most - front },
    ];
  }
}

/** The fastest route with so many slots, if there is one. */
export function draft(
  manifest: LanguageManifest,
  wishes: Demand,
  here: Capacity,
  peers: readonly Capacity[],
  sizing: Sizing,
): Draft | undefined {
  const total = layerTotal(manifest);
  const others = peerBids(manifest, peers, sizing);
  const own = ownBid(manifest, wishes, here, sizing);
  const tryWith = (bids: readonly RoomBid[]): Draft | undefined => {
    const found = cover(total, [], [...bids, ...others]);
    if (!found) return undefined;
    const all = placementsOf(found);
    const layers = all.filter(({ peer }) => peer === null).map(({ part }) => part);
    const parts = ownParts(manifest, layers, wishes.stages, sizing);
    if (here.shortfall(parts)) return undefined;
    const placements = [
      ...parts.map((part) => ({ part, peer: null })),
      ...all.filter(({ peer }) => peer !== null),
    ];
    return {
      placements: placements.sort((a, b) => a.part.start - b.part.start),
      seconds: found.seconds,
    };
  };
  for (const bids of ownChoices(own, others, total)) {
    const found = tryWith(bids);
    if (found) return found;
  }
  return undefined;
}

/** The embedding and the head stay here. The layers go wherever the least time is expected. */
export function planLayers(
  model: LanguageModel,
  wishes: Demand,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const { manifest } = model;
  const sizings = wishes.slots.map((slots) => ({ context: wishes.context, slots }));
  const least = at(sizings, sizings.length - 1);
  const what = `"${model.name}" with a context of ${wishes.context} tokens`;
  if (manifest.blocks.length === 1) {
    const part = {
      start: 0,
      end: 1,
      ...(sizings.find((one) => !here.shortfall([{ start: 0, end: 1, ...one }])) ?? least),
    };
    checkMemory(here, what, [part]);
    return [{ part, peer: null }];
  }
  const drafts = (some: readonly Sizing[], rooms: readonly Capacity[]): Draft[] => {
    for (const sizing of some) {
      const found = draft(manifest, wishes, here, rooms, sizing);
      const factor = 1 + SLOT_WORTH * (at(sizings, 0).slots - sizing.slots);
      if (found) return [{ ...found, seconds: found.seconds * factor }];
    }
    return [];
  };
  // Alone or with peers, and as many slots as there is room for; or with peers, and as few as will do.
  const lean = drafts([least], peers);
  const roomy = lean.length > 0 ? drafts(sizings.slice(0, -1), peers) : [];
  const [best] = [...drafts(sizings, []), ...roomy, ...lean].sort((a, b) => a.seconds - b.seconds);
  if (best) return best.placements;
  if (wishes.aside) return planLayers(model, { ...wishes, aside: undefined }, here, peers);

  const total = layerTotal(manifest);
  const share = Math.max(Math.min(peers.length > 0 ? 0 : total, here.maxLayers), 0);
  const layers = share > 0 ? [{ start: 1, end: share + 1, ...least }] : [];
  checkMemory(
    here,
    share < total ? `This host's share of ${what}` : what,
    ownParts(manifest, layers, wishes.stages, least),
  );
  throw noRoom(
    model,
    [],
    [ownBid(manifest, wishes, here, least), ...peerBids(manifest, peers, least)],
    least,
  );
}

/** Places the layers that are not `held`, given as ranges of blocks, in stages of their own. */
export function planGaps(
  model: LanguageModel,
  held: readonly Range[],
  rooms: readonly Capacity[],
  sizing: Sizing,
): Placement[] {
  const { manifest } = model;
  const heldLayers = held.map(([start, end]): Range => [start - 1, end - 1]);
  for (let { slots } = sizing; ; slots = Math.floor(slots / 2)) {
    const bids = peerBids(manifest, rooms, { ...sizing, slots });
    const found = cover(layerTotal(manifest), heldLayers, bids);
    if (found) return placementsOf(found);
    if (slots <= 1) throw noRoom(model, heldLayers, bids, { ...sizing, slots });
  }
}

function noRoom(
  { name, manifest }: LanguageModel,
  held: readonly Range[],
  bids: readonly RoomBid[],
  sizing: Sizing,
): StagecoachError {
  const total = layerTotal(manifest);
  const placed = [...held, ...bids.flatMap(({ only }) => (only ? [only] : []))];
  const open = Array.from({ length: total }, (_, layer) => layer).filter(
    (layer) => !covers(placed, layer),
  );
  const roomOf = (isOwn: boolean): number =>
    sum(
      bids
        .filter(({ only, room }) => !only && (room.peer === null) === isOwn)
        .map(({ most }) => most),
    );
  const missing = Math.max(open.length - roomOf(true) - roomOf(false), 1);
  const bytes = totalOf(Sizes.of(manifest).memory({ start: 1, end: 1 + missing, ...sizing }));
  const lenders = new Set(bids.flatMap(({ room }) => room.peer ?? [])).size;
  return new StagecoachError(
    'no_route',
    `${missing} of the ${total} layers of "${name}" have no place: ${formatExactSize(bytes)} of memory is missing. ` +
      `This host has room for ${roomOf(true)} more, and the peers that lend (${lenders}) for ${roomOf(false)}.`,
    'Raise --memory or --max-layers, lower --context, or have another PC lend.',
  );
}
