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
type Spread = readonly { readonly part: Part; readonly device: RatedDevice }[];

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
  private readonly known = new Map<number, number[]>();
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
    let prices = this.known.get(start);
    if (!prices) this.known.set(start, (prices = this.leastPrices(start, this.spreadsFrom(start))));
    return prices;
  }

  parts(start: number, end: number): Part[] {
    const priceOf = (spread: Spread): number =>
      this.leastPrices(start, [spread])[end - start - 1] ?? Number.MAX_VALUE;
    const cheapest = at(
      this.spreadsFrom(start).sort((a, b) => priceOf(a) - priceOf(b)),
      0,
    );
    const parts = cheapest.flatMap(({ part }) => (part.start < end ? part : []));
    // A single stage names no device: it goes wherever the host's own gate finds it fastest.
    if (parts.length === 1) return [{ start, end, ...this.sizing }];
    return parts.map((part) => ({ ...part, end: Math.min(part.end, end) }));
  }

  private leastPrices(start: number, spreads: readonly Spread[]): number[] {
    const prices: number[] = [];
    for (const spread of spreads) {
      let seconds = 0;
      for (const { part, device } of spread) {
        const earlierSeconds = seconds;
        for (let end = part.start + 1; end <= part.end; end++) {
          seconds =
            earlierSeconds + this.costs.newStageSeconds(this.capacity, device, part.start, end);
          const index = end - start - 1;
          if (index === prices.length || seconds < (prices[index] ?? 0)) prices[index] = seconds;
        }
      }
    }
    return prices;
  }

  /** The ways to hold layers: on all devices, the fastest first, and on each of the slower ones alone. */
  private spreadsFrom(start: number): Spread[] {
    const { byPace } = this;
    const all = byPace.reduce(
      (spread: Spread, device, way) => this.extend(spread, start, device, way),
      [],
    );
    const alone = byPace
      .slice(1)
      .map((device, way) => this.extend([], start, device, byPace.length + way));
    return [all, ...alone];
  }

  /** Adds as many layers on one more device as fit. */
  private extend(spread: Spread, first: number, device: RatedDevice, way: number): Spread {
    const { capacity, lastCounts } = this;
    const { context, slots } = this.sizing;
    const start = spread.at(-1)?.part.end ?? first;
    const part = { start, end: start, context, slots, device: device.id };
    const parts = [...spread.map((stage) => stage.part), part];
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
    return count === 0 ? spread : [...spread, { part, device }];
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
