// Turns a room into what the search needs. Layer n of a language model is its block n + 1.
import { at, sum } from '../../../shared/lists.ts';
import type { LanguageManifest } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import {
  computeSeconds,
  hopSeconds,
  largest,
  newStageSeconds,
  setupSeconds,
  type Capacity,
  type RoomDevice,
} from './capacity.ts';
import type { Bid } from './cover.ts';
import { Sizes } from './sizes.ts';

export type Sizing = Pick<Part, 'context' | 'slots'>;

export interface RoomBid extends Bid {
  readonly room: Capacity;
  /** The stages for those layers. */
  readonly parts: (start: number, end: number) => Part[];
}

/** So many layers on each of some devices, to be filled in turn. */
type Spread = readonly { device: RoomDevice; layers: number }[];

/** Of how much more time a stage is taken to cost when others have all its slots. */
const FULL_STAGE_FACTOR = 2;

export function layerTotal({ blocks }: LanguageManifest): number {
  return blocks.length - 2;
}

function partsOf(spread: Spread, start: number, end: number, sizing: Sizing): Part[] {
  const parts: Part[] = [];
  for (const { device, layers } of spread) {
    const first = parts.at(-1)?.end ?? start + 1;
    const last = Math.min(first + layers, end + 1);
    if (last > first)
      parts.push({
        start: first,
        end: last,
        context: sizing.context,
        slots: sizing.slots,
        device: device.id,
      });
  }
  return parts;
}

/** Each device alone; and all of them, the fastest first. */
function spreadsOf(
  room: Capacity,
  most: number,
  sizing: Sizing,
  fits: (parts: Part[]) => boolean,
): Spread[] {
  const fill = (first: Spread, devices: readonly RoomDevice[]): Spread =>
    devices.reduce((spread: Spread, device) => {
      const held = sum(spread.map(({ layers }) => layers));
      const layers = largest(most - held, (count) =>
        fits(partsOf([...spread, { device, layers: count }], 0, held + count, sizing)),
      );
      return layers > 0 ? [...spread, { device, layers }] : spread;
    }, first);
  const byPace = room.devices.toSorted((a, b) => computeSeconds(1, a) - computeSeconds(1, b));
  const alone = byPace.map((device) => fill([], [device]));
  return byPace.length > 1 ? [...alone, fill(at(alone, 0), byPace.slice(1))] : alone;
}

const setups = new WeakMap<Capacity, Float64Array>();

/** For each layer, and for the end: the seconds to set up all before it. Every draft asks again. */
function setupsOf(room: Capacity, sizes: Sizes, total: number): Float64Array {
  let before = setups.get(room);
  if (before) return before;
  setups.set(room, (before = new Float64Array(total + 1)));
  for (let layer = 0; layer < total; layer++)
    before[layer + 1] = (before[layer] ?? 0) + setupSeconds(room, sizes, layer + 1);
  return before;
}

/** For new stages. `savedSeconds` is what the first of them costs less, by joining another. */
export function bidOf(
  manifest: LanguageManifest,
  room: Capacity,
  sizing: Sizing,
  fits = (parts: Part[]): boolean => !room.shortfall(parts),
  savedSeconds = 0,
): RoomBid {
  const [sizes, total] = [Sizes.of(manifest), layerTotal(manifest)];
  const layerBytes = sizes.bytes(1, total + 1) / total;
  const stageSeconds = newStageSeconds(room, 4 * manifest.hidden_size);
  // For each count of layers, the fastest spread that holds it.
  const spreads: Spread[] = [];
  const least: number[] = [];
  for (const spread of spreadsOf(room, Math.min(total, room.maxLayers), sizing, fits)) {
    let [count, seconds] = [0, -savedSeconds];
    for (const { device, layers } of spread) {
      const layerSeconds = computeSeconds(layerBytes, device);
      seconds += stageSeconds;
      for (let layer = 0; layer < layers; layer++, count++) {
        seconds += layerSeconds;
        if (count < least.length && seconds >= (least[count] ?? 0)) continue;
        least[count] = seconds;
        spreads[count] = spread;
      }
    }
  }
  const setupBefore = setupsOf(room, sizes, total);
  return {
    room,
    most: least.length,
    seconds: (start, end) =>
      (least[end - start - 1] ?? Infinity) +
      (setupBefore[end] ?? Infinity) -
      (setupBefore[start] ?? 0),
    parts(start, end) {
      const parts = partsOf(at(spreads, end - start - 1), start, end, sizing);
      // One stage goes wherever the host's own gate finds it fastest.
      return parts.length > 1 ? parts : [{ start: start + 1, end: end + 1, ...sizing }];
    },
  };
}

/** For the stages that a peer runs already. They cost it no memory, and no time to set up. */
export function loadedBids(
  manifest: LanguageManifest,
  room: Capacity,
  { context }: Sizing,
): RoomBid[] {
  const sizes = Sizes.of(manifest);
  const usable = room.loaded.filter(
    ({ part }) =>
      part.context >= context &&
      part.slots > 0 &&
      part.start > 0 &&
      part.end < manifest.blocks.length,
  );
  return usable.map(({ part, device, isReady, freeSlots }) => {
    const only = [part.start - 1, part.end - 1] as const;
    const reach = isReady ? hopSeconds : newStageSeconds;
    const seconds =
      (computeSeconds(sizes.bytes(part.start, part.end), device) +
        reach(room, 4 * manifest.hidden_size)) *
      (freeSlots > 0 ? 1 : FULL_STAGE_FACTOR);
    return {
      room,
      only,
      most: part.end - part.start,
      seconds: (start, end) => (start === only[0] && end === only[1] ? seconds : Infinity),
      parts: () => [part],
    };
  });
}
