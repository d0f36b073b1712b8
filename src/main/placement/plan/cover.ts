// Covers a row of layers with hosts, each used once, at the least cost. Trying every order of hosts
// is out of reach, so they are dealt into a few queues. The search takes from the queues in any
// order, and may pass over any host: with few hosts each has its own queue, and the result is exact.
import { at, sum } from '../../../shared/lists.ts';
import { covers, type Range } from './capacity.ts';

/** How many combinations of places in the queues are searched at each boundary. */
const MAX_STATES = { small: 1024, large: 64 };
/** Up to so many bids, making them has taken so little time that the search can have more. */
const SMALL_NETWORK = 20;
/** Of a large network, only the cheapest hosts are searched: this many, and room to spare. */
const SHORTLIST = 12;
const SPARE_ROOM = 1.5;
/** So that of equal plans, that with its longer stages first is taken every time. */
const TIE_S = 1e-7;

/** A host's room for new stages, or one stage that is loaded. */
export interface Bid {
  /** The most layers that it takes. */
  readonly most: number;
  /** The only layers that it takes. */
  readonly only?: Range;
  /** Whether it fits only in certain places, and so must not wait behind others. */
  readonly isChoosy?: boolean;
  /** Infinity where it can't. */
  readonly seconds: (start: number, end: number) => number;
}

export interface Cover<Kind extends Bid> {
  readonly shares: readonly { bid: Kind; start: number; end: number }[];
  readonly seconds: number;
}

/** Taking a bid, or passing it over, leads from each of `states` to the one `stride` further. */
interface Move<Kind extends Bid> {
  readonly bid: Kind;
  readonly states: Int32Array;
  readonly stride: number;
}

/** Covers layers 0 up to `length`, but for those that are `held`. Undefined if the bids can't. */
export function cover<Kind extends Bid>(
  length: number,
  held: readonly Range[],
  bids: readonly Kind[],
): Cover<Kind> | undefined {
  // For each layer: where the open layers from it on end.
  const gapEnds = Array.from({ length }, (_, layer) => layer);
  for (let layer = length - 1; layer >= 0; layer--)
    if (!covers(held, layer)) gapEnds[layer] = gapEnds[layer + 1] ?? length;
  const hosts = shortlistOf(
    bids.filter(({ only, most, isChoosy }) => !only && !isChoosy && most > 0),
    gapEnds,
  );
  const others = bids.filter(({ only, isChoosy }) => only ?? isChoosy);
  const byPlace = hosts.toSorted((a, b) => a.middle - b.middle).map(({ bid }) => bid);
  const maxStates = MAX_STATES[bids.length > SMALL_NETWORK ? 'large' : 'small'];
  const first = coverInOrder(gapEnds, byPlace, others, maxStates);
  if (!first || 2 ** (hosts.length + 1) <= maxStates) return first;
  // With only the best of those that lost, the winners get more queues, and so more orders.
  const winners = first.shares.map(({ bid }) => bid).filter((bid) => byPlace.includes(bid));
  const losers = hosts.map(({ bid }) => bid).filter((bid) => !winners.includes(bid));
  return coverInOrder(gapEnds, [...winners, ...losers.slice(0, 1)], others, maxStates);
}

function coverInOrder<Kind extends Bid>(
  gapEnds: readonly number[],
  hosts: readonly Kind[],
  others: readonly Kind[],
  maxStates: number,
): Cover<Kind> | undefined {
  const queues = others.filter(({ only }) => !only).map((bid) => [bid]);
  queues.push(...dealt(hosts, maxStates / 2 ** queues.length));
  const count = queues.reduce((product, queue) => product * (queue.length + 1), 1);
  const states = Int32Array.from({ length: count }, (_, state) => state);
  const moves: Move<Kind>[] = [];
  let stride = 1;
  for (const queue of queues) {
    const placeOf = (state: number): number => Math.floor(state / stride) % (queue.length + 1);
    moves.push(
      ...queue.map((bid, place) => ({
        bid,
        stride,
        states: states.filter((state) => placeOf(state) === place),
      })),
    );
    stride *= queue.length + 1;
  }
  // A loaded stage can't come twice anyway.
  for (const bid of others) if (bid.only) moves.push({ bid, states, stride: 0 });
  return search(gapEnds, count, moves);
}

/** The hosts with the least seconds for each layer, the best first, and the place that suits each. */
function shortlistOf<Kind extends Bid>(
  hosts: readonly Kind[],
  gapEnds: readonly number[],
): { bid: Kind; middle: number }[] {
  const rated = hosts.map((bid) => {
    let rate = Infinity;
    let middle = 0;
    for (let start = 0; start < gapEnds.length; start++) {
      const end = Math.min(start + bid.most, gapEnds[start] ?? 0);
      const here = end > start ? bid.seconds(start, end) / (end - start) : Infinity;
      if (!(here < rate - TIE_S)) continue;
      rate = here;
      middle = (start + end) / 2;
    }
    return { bid, rate, middle };
  });
  const wantedRoom = SPARE_ROOM * sum(gapEnds.map((end, layer) => Number(end > layer)));
  let room = 0;
  return rated
    .sort((a, b) => a.rate - b.rate || 0)
    .filter(({ bid }, index) => (room += bid.most) - bid.most < wantedRoom || index < SHORTLIST);
}

/** Into as many queues as `maxStates` allows. */
function dealt<Item>(items: readonly Item[], maxStates: number): Item[][] {
  for (let count = items.length; ; count--) {
    const queues = Array.from({ length: count }, (_, queue) =>
      items.filter((_item, index) => index % count === queue),
    );
    if (
      count <= 1 ||
      queues.reduce((product, { length }) => product * (length + 1), 1) <= maxStates
    )
      return queues;
  }
}

function search<Kind extends Bid>(
  gapEnds: readonly number[],
  count: number,
  moves: readonly Move<Kind>[],
): Cover<Kind> | undefined {
  // A cell is a boundary and a state. It holds the least seconds to get there, and the way back.
  const least = new Float64Array((gapEnds.length + 1) * count).fill(Infinity);
  const cameFrom = new Int32Array(least.length);
  const cameBy = new Int32Array(least.length);
  const follow = (
    states: Int32Array,
    start: number,
    offset: number,
    seconds: number,
    move: number,
  ): void => {
    for (let index = 0; index < states.length; index++) {
      const cell = start * count + (states[index] ?? 0);
      const total = (least[cell] ?? Infinity) + seconds;
      if (total >= (least[cell + offset] ?? 0)) continue;
      least[cell + offset] = total;
      cameFrom[cell + offset] = cell;
      cameBy[cell + offset] = move;
    }
  };
  const all = Int32Array.from({ length: count }, (_, state) => state);
  least[0] = 0;
  gapEnds.forEach((gapEnd, start) => {
    if (gapEnd === start) follow(all, start, count, 0, -1);
    for (const { states, stride } of moves) if (stride > 0) follow(states, start, stride, 0, -1);
    moves.forEach(({ bid, states, stride }, move) => {
      if ((bid.only?.[0] ?? start) !== start) return;
      for (let end = bid.only?.[1] ?? start + 1; end <= Math.min(start + bid.most, gapEnd); end++) {
        const seconds = bid.seconds(start, end) - TIE_S * end;
        if (seconds < Infinity)
          follow(states, start, (end - start) * count + stride, seconds, move);
      }
    });
  });
  const finals = least.subarray(-count);
  const best = Math.min(...finals);
  if (best === Infinity) return undefined;
  const shares: Cover<Kind>['shares'][number][] = [];
  for (
    let cell = least.length - count + finals.indexOf(best);
    cell >= count;
    cell = at(cameFrom, cell)
  ) {
    const bid = moves[at(cameBy, cell)]?.bid;
    if (bid)
      shares.unshift({
        bid,
        start: Math.floor(at(cameFrom, cell) / count),
        end: Math.floor(cell / count),
      });
  }
  return { shares, seconds: sum(shares.map(({ bid, start, end }) => bid.seconds(start, end))) };
}
