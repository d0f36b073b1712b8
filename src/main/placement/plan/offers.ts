// Turns a host's capacity into offers: which of a decoder's layers it could take, and at what cost.
// The layers are the blocks between the first, which is the embedding, and the last, the head.
import { at } from '../../../shared/lists.ts';
import type { Manifest } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import type { Sizing } from '../demand.ts';
import { largest, type Capacity, type Range, type RatedDevice } from './capacity.ts';
import { Costs, secondsPerReadByte, WORKER_START_S } from './costs.ts';

/** A loaded stage is taken to cost this many times as much when others have all its slots. */
const FULL_STAGE_FACTOR = 2;

/** A host's offer to take one range of layers, in new stages or in a stage that it has loaded. */
export interface Offer {
  readonly capacity: Capacity;
  /** The only range that it takes, if there is only one. */
  readonly only?: Range;
  /** The end of the longest range that it takes from `start` on. Layers differ, so the lengths do. */
  readonly reach: (start: number) => number;
  /** What a range within its reach costs. Infinity if it doesn't take that range after all. */
  readonly seconds: (start: number, end: number) => number;
  /** The stages that it would run a range in. */
  readonly parts: (start: number, end: number) => Part[];
}

/** Layers that follow each other, filled into some of a host's devices in turn. */
interface Spread {
  readonly devices: readonly RatedDevice[];
  /** One for each device. */
  readonly parts: readonly Part[];
  readonly end: number;
}

export function headOf({ blocks }: Manifest): number {
  return blocks.length - 1;
}

/** All that hosts offer: new stages, and the stages that they have loaded. */
export function offersOf(manifest: Manifest, hosts: readonly Capacity[], sizing: Sizing): Offer[] {
  return hosts.flatMap((capacity) => [
    newStagesOffer(manifest, capacity, sizing),
    ...loadedOffers(manifest, capacity, sizing),
  ]);
}

export function newStagesOffer(
  manifest: Manifest,
  capacity: Capacity,
  sizing: Sizing,
  fits = (parts: readonly Part[]): boolean => !capacity.shortfall(parts),
): Offer {
  const costs = Costs.of(manifest);
  const spreadsFrom = spreader(headOf(manifest), capacity, sizing, fits);
  const secondsOf = (spread: Spread, end: number): number => {
    let seconds = spread.end < end ? Infinity : 0;
    for (let index = 0; index < spread.parts.length && seconds < Infinity; index++) {
      const { start, end: fullEnd } = at(spread.parts, index);
      if (start >= end) break;
      seconds +=
        WORKER_START_S +
        costs.travelSeconds(capacity, start, Math.min(fullEnd, end)) +
        costs.computeSeconds(at(spread.devices, index), start, Math.min(fullEnd, end));
    }
    return seconds;
  };
  const leastSeconds = (start: number, end: number): number =>
    spreadsFrom(start).reduce((least, spread) => Math.min(least, secondsOf(spread, end)), Infinity);
  return {
    capacity,
    reach: (start) => spreadsFrom(start).reduce((most, { end }) => Math.max(most, end), start),
    seconds: (start, end) => leastSeconds(start, end) + costs.setupSeconds(capacity, start, end),
    parts(start, end) {
      const [fastest] = spreadsFrom(start)
        .filter((spread) => spread.end >= end)
        .sort((a, b) => secondsOf(a, end) - secondsOf(b, end));
      const parts = (fastest?.parts ?? [])
        .filter((part) => part.start < end)
        .map((part) => ({ ...part, end: Math.min(part.end, end) }));
      // A single stage names no device: it goes wherever the host's own gate finds it fastest.
      return parts.length > 1 ? parts : [{ start, end, ...sizing }];
    },
  };
}

/**
 * Gives the ways in which a host can hold layers from a given one on: on each device alone, and on
 * all of them, the fastest first. Most hosts are asked about few layers, so it works on demand.
 */
function spreader(
  head: number,
  { devices, maxLayers }: Capacity,
  { context, slots }: Sizing,
  fits: (parts: readonly Part[]) => boolean,
): (start: number) => readonly Spread[] {
  const byPace = devices.toSorted((a, b) => secondsPerReadByte(a) - secondsPerReadByte(b));
  const known = new Map<number, Spread[]>();
  /** For each call of `extend` below, in order: how many layers it added the last time. */
  const lastCounts: number[] = [];
  const spreadsFrom = (first: number): Spread[] => {
    const limit = Math.min(head, first + maxLayers);
    let call = 0;
    const extend = (spread: Spread, device: RatedDevice): Spread => {
      const start = spread.end;
      const partsWith = (count: number): Part[] => [
        ...spread.parts,
        { start, end: start + count, context, slots, device: device.id },
      ];
      const count = largest(limit - start, (some) => fits(partsWith(some)), lastCounts[call]);
      lastCounts[call++] = count;
      if (count === 0) return spread;
      return { devices: [...spread.devices, device], parts: partsWith(count), end: start + count };
    };
    const alone = byPace.map((device) => extend({ devices: [], parts: [], end: first }, device));
    return alone.length > 1 ? [...alone, byPace.slice(1).reduce(extend, at(alone, 0))] : alone;
  };
  return (start) => {
    let spreads = known.get(start);
    if (!spreads) known.set(start, (spreads = spreadsFrom(start)));
    return spreads;
  };
}

/** A stage that a peer runs already costs it no memory, and no time to set up. */
function loadedOffers(manifest: Manifest, capacity: Capacity, { context }: Sizing): Offer[] {
  const costs = Costs.of(manifest);
  const usable = capacity.loaded.filter(
    ({ part }) =>
      part.context >= context && part.slots > 0 && part.start > 0 && part.end <= headOf(manifest),
  );
  return usable.map(({ part, device, isReady, freeSlots }) => {
    const seconds =
      (isReady ? 0 : WORKER_START_S) +
      costs.travelSeconds(capacity, part.start, part.end) +
      costs.computeSeconds(device, part.start, part.end);
    return {
      capacity,
      only: [part.start, part.end],
      reach: (start) => (start === part.start ? part.end : start),
      seconds: (_, end) =>
        end === part.end ? seconds * (freeSlots > 0 ? 1 : FULL_STAGE_FACTOR) : Infinity,
      parts: () => [part],
    };
  });
}
