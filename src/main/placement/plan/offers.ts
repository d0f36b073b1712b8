// Turns a host's capacity into offers: which of a decoder's layers it could take, and at what cost.
// The layers are the blocks between the first, which is the embedding, and the last, the head.
import type { Manifest } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import type { Sizing } from '../demand.ts';
import { largest, type Capacity, type Range, type RatedDevice } from './capacity.ts';
import { Costs, secondsPerByte, WORKER_START_S } from './costs.ts';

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

/** Devices to fill with layers in turn. Each remembers how many it took from the last start. */
type Order = readonly { readonly device: RatedDevice; lastCount?: number }[];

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
  private readonly orders: Order[];
  private readonly known = new Map<number, number[]>();

  constructor(
    private readonly manifest: Manifest,
    readonly capacity: Capacity,
    private readonly sizing: Sizing,
  ) {
    this.costs = Costs.of(manifest);
    const byPace = capacity.devices.toSorted((a, b) => secondsPerByte(a) - secondsPerByte(b));
    // A host uses all its devices, the fastest first, or else one of the slower ones alone.
    const orders = [byPace, ...byPace.slice(1).map((device) => [device])];
    this.orders = orders.map((order) => order.map((device) => ({ device })));
  }

  pricesFrom(start: number): readonly number[] {
    let prices = this.known.get(start);
    if (prices) return prices;
    this.known.set(start, (prices = []));
    for (const order of this.orders) this.fill(order, start, prices);
    return prices;
  }

  parts(start: number, end: number): Part[] {
    let cheapest = { parts: [] as Part[], seconds: Infinity };
    for (const order of this.orders) {
      const prices: number[] = [];
      const parts = this.fill(order, start, prices).filter((part) => part.start < end);
      const seconds = prices[end - start - 1] ?? Infinity;
      if (seconds < cheapest.seconds) cheapest = { parts, seconds };
    }
    // A single stage names no device: it goes wherever the host's own gate finds it fastest.
    if (cheapest.parts.length === 1) return [{ start, end, ...this.sizing }];
    return cheapest.parts.map((part) => ({ ...part, end: Math.min(part.end, end) }));
  }

  /** Gives each device as many layers as fit, and lowers `prices` wherever that is cheaper. */
  private fill(order: Order, first: number, prices: number[]): Part[] {
    const { capacity, costs } = this;
    const { context, slots } = this.sizing;
    const limit = Math.min(headOf(this.manifest), first + capacity.maxLayers);
    const parts: Part[] = [];
    let seconds = 0;
    for (const turn of order) {
      const start = parts.at(-1)?.end ?? first;
      const part = { start, end: start, context, slots, device: turn.device.id };
      parts.push(part);
      const count = largest(
        limit - start,
        (some) => {
          part.end = start + some;
          return !capacity.shortfall(parts);
        },
        turn.lastCount,
      );
      // What fits on this host depends on which ends of the model it joins, so it is no guide.
      if (capacity.peer !== null) turn.lastCount = count;
      part.end = start + count;
      if (count === 0) parts.pop();
      const earlierSeconds = seconds;
      for (let end = start + 1; end <= part.end; end++) {
        seconds = earlierSeconds + costs.newStageSeconds(capacity, turn.device, start, end);
        const index = end - first - 1;
        if (index === prices.length || seconds < (prices[index] ?? 0)) prices[index] = seconds;
      }
    }
    return parts;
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
