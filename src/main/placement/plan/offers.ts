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
  /**
   * The seconds that it costs to take one layer from `start` on, two layers, and so on as far as
   * its memory goes. Infinity stands for a number of layers that it doesn't take.
   */
  pricesFrom(start: number): readonly number[];
  /** The stages that it would run a range in. */
  parts(start: number, end: number): Part[];
}

/** Layers that follow each other, filled into some of a host's devices in turn. */
interface Spread {
  /** One for each part. */
  readonly devices: readonly RatedDevice[];
  readonly parts: readonly Part[];
}

const NO_SPREAD: Spread = { devices: [], parts: [] };

export function headOf({ blocks }: Manifest): number {
  return blocks.length - 1;
}

/** All that hosts offer: new stages, and the stages that they have loaded. */
export function offersOf(manifest: Manifest, hosts: readonly Capacity[], sizing: Sizing): Offer[] {
  return hosts.flatMap((capacity) => [
    new NewStagesOffer(manifest, capacity, sizing),
    ...loadedOffers(manifest, capacity, sizing),
  ]);
}

/** Layers differ, so each start has its own prices. They are worked out only when asked for. */
export class NewStagesOffer implements Offer {
  private readonly costs: Costs;
  private readonly byPace: RatedDevice[];
  /** By start: for each number of layers, the least price and the spread that has it. */
  private readonly known = new Map<number, { prices: number[]; spreads: Spread[] }>();
  /** For each way to fill a device, how many layers it took from the start that was last asked for. */
  private readonly lastCounts: number[] = [];

  constructor(
    private readonly manifest: Manifest,
    readonly capacity: Capacity,
    private readonly sizing: Sizing,
  ) {
    this.costs = Costs.of(manifest);
    this.byPace = capacity.devices.toSorted(
      (a, b) => secondsPerReadByte(a) - secondsPerReadByte(b),
    );
  }

  pricesFrom(start: number): readonly number[] {
    return this.from(start).prices;
  }

  parts(start: number, end: number): Part[] {
    const { parts: full } = at(this.from(start).spreads, end - start - 1);
    const parts = full.filter((part) => part.start < end);
    // A single stage names no device: it goes wherever the host's own gate finds it fastest.
    if (parts.length === 1) return [{ start, end, ...this.sizing }];
    return parts.map((part) => ({ ...part, end: Math.min(part.end, end) }));
  }

  private from(start: number): { prices: number[]; spreads: Spread[] } {
    let known = this.known.get(start);
    if (known) return known;
    this.known.set(start, (known = { prices: [], spreads: [] }));
    const { costs, capacity } = this;
    const { prices, spreads } = known;
    for (const spread of this.spreadsFrom(start)) {
      let earlierSeconds = 0;
      spread.parts.forEach((part, index) => {
        const device = at(spread.devices, index);
        let seconds = 0;
        for (let end = part.start + 1; end <= part.end; end++) {
          seconds = earlierSeconds + costs.newStageSeconds(capacity, device, part.start, end);
          if (seconds >= (prices[end - start - 1] ?? Infinity)) continue;
          prices[end - start - 1] = seconds;
          spreads[end - start - 1] = spread;
        }
        earlierSeconds = seconds;
      });
    }
    return known;
  }

  /** The ways to hold layers: on each device alone, and on all of them, the fastest first. */
  private spreadsFrom(start: number): Spread[] {
    const { byPace } = this;
    const alone = byPace.map((device, way) => this.extend(NO_SPREAD, start, device, way));
    if (alone.length < 2) return alone;
    let all = at(alone, 0);
    for (let next = 1; next < byPace.length; next++)
      all = this.extend(all, start, at(byPace, next), byPace.length + next);
    return [...alone, all];
  }

  /** Adds as many layers on one more device as fit. */
  private extend(spread: Spread, first: number, device: RatedDevice, way: number): Spread {
    const { capacity, lastCounts } = this;
    const { context, slots } = this.sizing;
    const start = spread.parts.at(-1)?.end ?? first;
    const part = { start, end: start, context, slots, device: device.id };
    const parts = [...spread.parts, part];
    const count = largest(
      Math.min(headOf(this.manifest), first + capacity.maxLayers) - start,
      (some) => {
        part.end = start + some;
        return !capacity.shortfall(parts);
      },
      // What fits on this host depends on which ends of the model it joins, so no count is likely.
      capacity.peer === null ? undefined : lastCounts[way],
    );
    lastCounts[way] = count;
    part.end = start + count;
    return count === 0 ? spread : { devices: [...spread.devices, device], parts };
  }
}

/** An offer of one range and nothing else. */
export function onlyOffer(capacity: Capacity, parts: Part[], only: Range, seconds: number): Offer {
  const prices = new Array<number>(only[1] - only[0]).fill(Infinity).with(-1, seconds);
  return {
    capacity,
    only,
    pricesFrom: (start) => (start === only[0] ? prices : []),
    parts: () => parts,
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
    const factor = freeSlots > 0 ? 1 : FULL_STAGE_FACTOR;
    return onlyOffer(capacity, [part], [part.start, part.end], seconds * factor);
  });
}
