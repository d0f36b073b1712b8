// Plans a decoder. Its embedding and its head stay on this host, and its layers go wherever the
// least time is expected.
import { StagecoachError } from '../../../shared/errors.ts';
import { at, sum } from '../../../shared/lists.ts';
import { formatExactSize } from '../../../shared/sizes.ts';
import { CPU_WORKER, estimateBytes } from '../../machine/estimate.ts';
import type { Manifest, Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import { CHECKED_TOKENS, type Demand, type Sizing } from '../demand.ts';
import {
  checkMemory,
  covers,
  largest,
  type Capacity,
  type Placement,
  type Range,
} from './capacity.ts';
import { Costs, WORKER_START_S } from './costs.ts';
import { cover, type Cover } from './cover.ts';
import { headOf, NewStagesOffer, offersOf, onlyOffer, type Offer } from './offers.ts';

/** One more slot is worth a route that is slower by this share. */
const SLOT_WORTH = 0.03;
/** Makes this host take the first layers rather than the last, where nothing speaks for either. */
const LAST_PLACE_S = 1e-3;

interface Plan {
  readonly placements: Placement[];
  readonly seconds: number;
}

/** A decoder that could not be cut into layers runs here, with as many slots as fit. */
export function planUncutDecoder(model: Model, demand: Demand, here: Capacity): Placement[] {
  const parts = demand.slots.map((slots) => ({ start: 0, end: 1, context: demand.context, slots }));
  const part = parts.find((one) => !here.shortfall([one])) ?? at(parts, parts.length - 1);
  checkMemory(here, describe(model, demand), [part]);
  return [{ part, peer: null }];
}

export function planLayers(
  model: Model,
  demand: Demand,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const { manifest } = model;
  const sizings = demand.slots.map((slots) => ({ context: demand.context, slots }));
  const leanest = at(sizings, sizings.length - 1);
  const firstThatFits = (choices: readonly Sizing[], lenders: readonly Capacity[]): Plan[] => {
    for (const sizing of choices) {
      const plan = fastestPlan(manifest, demand, here, lenders, sizing);
      const factor = 1 + SLOT_WORTH * (at(sizings, 0).slots - sizing.slots);
      if (plan) return [{ ...plan, seconds: plan.seconds * factor }];
    }
    return [];
  };
  // Three plans compete: this host alone, and with peers both the most slots that fit and the fewest.
  const alone = firstThatFits(sizings, []);
  const lean = peers.length > 0 ? firstThatFits([leanest], peers) : [];
  const ample = lean.length > 0 ? firstThatFits(sizings.slice(0, -1), peers) : [];
  const [best] = [...alone, ...ample, ...lean].sort((a, b) => a.seconds - b.seconds);
  if (best) return best.placements;
  if (demand.checksPeers) return planLayers(model, { ...demand, checksPeers: false }, here, peers);

  // Nothing fits. The error blames this host's memory if not even its least share fits.
  const total = headOf(manifest) - 1;
  const share = peers.length > 0 ? 0 : Math.max(Math.min(total, here.maxLayers), 0);
  const layers = share > 0 ? [{ start: 1, end: share + 1, ...leanest }] : [];
  const what = `${share < total ? "This host's share of " : ''}${describe(model, demand)}`;
  checkMemory(here, what, ownParts(manifest, layers, demand.stages, leanest));
  const own = ownOffer(manifest, demand, here, leanest);
  throw noRoute(model, endsOf(manifest), [own, ...offersOf(manifest, peers, leanest)], leanest);
}

/** Places the layers that are not `held` in stages of their own, with fewer slots if need be. */
export function planGaps(
  model: Model,
  held: readonly Range[],
  hosts: readonly Capacity[],
  { context, slots: mostSlots }: Sizing,
): Placement[] {
  const { manifest } = model;
  const placed = [...endsOf(manifest), ...held];
  for (let slots = mostSlots; ; slots = Math.floor(slots / 2)) {
    const offers = offersOf(manifest, hosts, { context, slots });
    const found = cover(manifest.blocks.length, placed, offers);
    if (found) return placementsOf(found);
    if (slots <= 1) throw noRoute(model, placed, offers, { context, slots });
  }
}

/** The fastest route with a given number of slots, if there is one. */
export function fastestPlan(
  manifest: Manifest,
  demand: Demand,
  here: Capacity,
  peers: readonly Capacity[],
  sizing: Sizing,
): Plan | undefined {
  const offers = offersOf(manifest, peers, sizing);
  const own = ownOffer(manifest, demand, here, sizing);
  for (const ownOffers of ownChoices(own, offers, headOf(manifest))) {
    const found = cover(manifest.blocks.length, endsOf(manifest), offers, ownOffers);
    if (!found) continue;
    const all = placementsOf(found);
    const layers = all.filter(({ peer }) => peer === null).map(({ part }) => part);
    const parts = ownParts(manifest, layers, demand.stages, sizing);
    if (here.shortfall(parts)) continue;
    const placements = [
      ...parts.map((part) => ({ part, peer: null })),
      ...all.filter(({ peer }) => peer !== null),
    ].sort((a, b) => a.part.start - b.part.start);
    return { placements, seconds: found.seconds };
  }
  return undefined;
}

/** This host takes the first layers or the last, so that they share a worker with the embedding or the head. */
export function ownOffer(
  manifest: Manifest,
  { stages, checksPeers }: Demand,
  here: Capacity,
  sizing: Sizing,
): Offer {
  const head = headOf(manifest);
  const forChecks = checksPeers ? [largestCheckOf(manifest, sizing.context)] : [];
  const shortfall: Capacity['shortfall'] = (layers) => {
    const isAll = sum(layers.map(({ start, end }) => end - start)) === head - 1;
    const parts = ownParts(manifest, layers, stages, sizing);
    return here.shortfall(isAll ? parts : [...parts, ...forChecks]);
  };
  const offer = new NewStagesOffer(manifest, { ...here, shortfall }, sizing);
  const savedSeconds = WORKER_START_S + Costs.of(manifest).travelSeconds(here, 0, 0);
  let lastLayers: number | undefined;
  return {
    capacity: here,
    parts: (start, end) => offer.parts(start, end),
    pricesFrom(start) {
      if (start === 1) return offer.pricesFrom(start).map((seconds) => seconds - savedSeconds);
      lastLayers ??= mostAtEnd(offer, head);
      const prices = head - start > lastLayers ? [] : offer.pricesFrom(start);
      return prices.map((seconds, index) =>
        start + index + 1 === head ? seconds - savedSeconds + LAST_PLACE_S : Infinity,
      );
    },
  };
}

/** How many of the last layers an offer holds, short of all of them. */
function mostAtEnd(offer: Offer, head: number): number {
  return largest(head - 2, (count) => offer.pricesFrom(head - count).length === count);
}

/** The ways for this host to take layers. Each is tried only if those before it give no route. */
function* ownChoices(own: Offer, offers: readonly Offer[], head: number): Generator<Offer[]> {
  yield [own];
  const prices = own.pricesFrom(1);
  const firstLayers = (count: number): Offer =>
    onlyOffer(own.capacity, own.parts(1, count + 1), [1, count + 1], at(prices, count - 1));
  // The longest first share is known to fit. A shorter one may not, if it needs other workers.
  if (prices.length > 0) yield [firstLayers(prices.length)];
  // It takes layers at both ends, around stages that peers have loaded for others.
  for (const count of new Set(offers.flatMap(({ only }) => (only ? only[0] - 1 : [])))) {
    const left = prices.length - count;
    if (count === 0 || left <= 0) continue;
    const pricesFrom = (start: number): readonly number[] =>
      start === 1 || head - start > left ? [] : own.pricesFrom(start);
    yield [firstLayers(count), { ...own, pricesFrom }];
  }
}

/** This host's layers over `stages` workers, with the embedding and the head joined to their neighbours. */
function ownParts(
  manifest: Manifest,
  layers: readonly Part[],
  stages: number,
  sizing: Sizing,
): Part[] {
  const head = headOf(manifest);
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

/** A spot check needs memory for at least one layer, and that may be any of them. */
function largestCheckOf(manifest: Manifest, routeContext: number): Part {
  const needOf = Costs.of(manifest).needsOn(CPU_WORKER);
  const context = Math.min(routeContext, CHECKED_TOKENS);
  return manifest.blocks
    .slice(1, -1)
    .map((_, layer) => ({ start: layer + 1, end: layer + 2, context, slots: 1 }))
    .reduce((most, part) => (needOf(part).ramBytes > needOf(most).ramBytes ? part : most));
}

/** The embedding and the head, which need no offer. */
function endsOf(manifest: Manifest): Range[] {
  return [0, headOf(manifest)].map((block) => [block, block + 1]);
}

function placementsOf({ shares }: Cover): Placement[] {
  return shares.flatMap(({ offer, start, end }) =>
    offer.parts(start, end).map((part) => ({ part, peer: offer.capacity.peer })),
  );
}

function describe({ name }: Model, { context }: Demand): string {
  return `"${name}" with a context of ${context} tokens`;
}

/** Lets each host in turn take all the layers that it can, and says what the rest would need. */
function noRoute(
  { name, manifest }: Model,
  held: readonly Range[],
  offers: readonly Offer[],
  sizing: Sizing,
): StagecoachError {
  const head = headOf(manifest);
  const placed = [...held, ...offers.flatMap(({ only }) => (only ? [only] : []))];
  const open = [...manifest.blocks.keys()].filter((block) => !covers(placed, block));
  const taken = { own: 0, lent: 0 };
  for (const offer of offers.filter(({ only }) => !only)) {
    const side = offer.capacity.peer === null ? 'own' : 'lent';
    const atStart = offer.pricesFrom(open[0] ?? 1).length;
    const atEnd = side === 'own' ? mostAtEnd(offer, head) : 0;
    open.splice(atEnd > atStart ? -atEnd : 0, Math.max(atStart, atEnd));
    taken[side] += Math.max(atStart, atEnd);
  }
  const [start = 1, missing] = [open[0], Math.max(open.length, 1)];
  const hasKernels = offers.every(({ capacity }) => capacity.hasKernels);
  const bytes = estimateBytes(manifest, { start, end: start + missing, ...sizing }, hasKernels);
  const lenders = new Set(offers.flatMap(({ capacity }) => capacity.peer ?? [])).size;
  return new StagecoachError(
    'no_route',
    `${missing} of the ${head - 1} layers of "${name}" have no place: ${formatExactSize(bytes)} of memory is missing. ` +
      `This host has room for ${taken.own} more, and the peers that lend (${lenders}) for ${taken.lent}.`,
    'Raise --memory or --max-layers, lower --context, or have another PC lend.' +
      (offers.some(({ capacity }) => capacity.isShortOfDisk)
        ? ' A peer has less disk than memory to lend: its owner can raise "lend_disk".'
        : ''),
  );
}
