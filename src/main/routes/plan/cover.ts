// Covers a row of layers with hosts, each used once, at the least cost. That is a knapsack with
// positions, so the search keeps only the few best ways to each boundary.
import { at, sum } from '../../../shared/lists.ts';
import { covers, type Range } from './room.ts';

const BEAM = 6;
/** Of a large network, only the cheapest hosts are searched: this many, and twice the room needed. */
const SHORTLIST = 12;
/** So that of equal plans, that with its longer stages first is taken every time. */
const TIE_S = 1e-9;

/** A host's room for new stages, or one stage that is loaded. */
export interface Bid {
  /** The most layers that it takes. */
  readonly most: number;
  /** The only layers that it takes. */
  readonly only?: Range;
  /** Infinity where it can't. */
  readonly seconds: (start: number, end: number) => number;
}

export interface Pick<Kind extends Bid> {
  readonly bid: Kind;
  readonly start: number;
  readonly end: number;
}

export interface Cover<Kind extends Bid> {
  readonly picks: readonly Pick<Kind>[];
  readonly seconds: number;
}

interface Way<Kind extends Bid> extends Cover<Kind> {
  /** The seconds, and what the room of the hosts that it has used up would have saved. */
  readonly rank: number;
  readonly unusedRoom: number;
}

/** Covers layers 0 up to `length`, but for those that are `held`. Undefined if the bids can't. */
export function cover<Kind extends Bid>(
  length: number,
  held: readonly Range[],
  bids: readonly Kind[],
): Cover<Kind> | undefined {
  const open = Array.from({ length }, (_, layer) => layer).filter((layer) => !covers(held, layer));
  const rates = new Map(bids.map((bid) => [bid, rateOf(bid, open)]));
  const rate = (bid: Kind): number => rates.get(bid) ?? Infinity;
  const sorted = bids.filter(({ most }) => most > 0).sort((a, b) => rate(a) - rate(b) || 0);
  const fresh = sorted.filter(({ only }) => !only);
  let [room, marginalRate] = [0, 0];
  const listed = fresh.filter((bid, index) => {
    if (room < open.length && rate(bid) < Infinity) marginalRate = rate(bid);
    const isListed = index < SHORTLIST || room < 2 * open.length;
    room += bid.most;
    return isListed;
  });
  // For the last few layers, a host that is near beats one that is fast.
  const [first = 0] = open;
  const nearest = fresh.toSorted(
    (a, b) => a.seconds(first, first + 1) - b.seconds(first, first + 1) || 0,
  );
  const shortlist = [...new Set([...listed, ...nearest.slice(0, SHORTLIST / 4)])];
  const worth = (bid: Kind): number =>
    bid.only ? 0 : bid.most * Math.max(marginalRate - rate(bid), 0);
  const loaded = sorted.filter(({ only }) => only);
  // Loaded stages that overlap can lead every way into a dead end.
  return (
    search(length, open, [...shortlist, ...loaded], worth) ??
    (loaded.length > 0 ? search(length, open, shortlist, worth) : undefined)
  );
}

/** Its seconds for each layer, where it is cheapest and as full as it can be. */
function rateOf({ most, only, seconds }: Bid, open: readonly number[]): number {
  if (only) return seconds(...only) / most;
  const count = Math.min(most, open.length);
  const starts = count > 0 ? open.slice(0, open.length - count + 1) : [];
  return Math.min(...starts.map((start) => seconds(start, start + count) / count));
}

function search<Kind extends Bid>(
  length: number,
  open: readonly number[],
  bids: readonly Kind[],
  worth: (bid: Kind) => number,
): Cover<Kind> | undefined {
  const roomOf = ({ most, only }: Kind): number => (only ? 0 : most);
  const isOpen = Array.from({ length }, (_, layer) => open.includes(layer));
  // For each boundary: how many layers after it need new room, at the least.
  const needs = Array.from({ length: length + 1 }, (_, boundary) => {
    const later = bids.flatMap(({ only }) => (only && only[0] >= boundary ? [only] : []));
    return open.filter((layer) => layer >= boundary && !covers(later, layer)).length;
  });
  const ways = needs.map((): Way<Kind>[] => []);
  at(ways, 0).push({ picks: [], seconds: 0, rank: 0, unusedRoom: sum(bids.map(roomOf)) });
  for (let start = 0; start < length; start++) {
    const here = at(ways, start);
    if (!isOpen[start]) for (const way of here) keep(at(ways, start + 1), way);
    for (const bid of here.length > 0 ? bids : []) {
      if ((bid.only?.[0] ?? start) !== start) continue;
      const free = here.filter(({ picks }) => picks.every((pick) => pick.bid !== bid));
      for (let end = start + 1; end <= start + bid.most && isOpen[end - 1]; end++) {
        const seconds = bid.seconds(start, end);
        const there = at(ways, end);
        for (const way of seconds < Infinity ? free : []) {
          const unusedRoom = way.unusedRoom - roomOf(bid);
          const rank = way.rank + seconds + (end < length ? worth(bid) - TIE_S * end : 0);
          if (unusedRoom < at(needs, end)) continue;
          const total = way.seconds + seconds;
          const order = end < length ? rank : total - TIE_S * start;
          if (order >= (there[BEAM - 1]?.rank ?? Infinity)) continue;
          keep(there, {
            picks: [...way.picks, { bid, start, end }],
            seconds: total,
            rank: order,
            unusedRoom,
          });
        }
      }
    }
  }
  return at(ways, length).toSorted((a, b) =>
    Math.abs(a.seconds - b.seconds) < TIE_S ? 0 : a.seconds - b.seconds,
  )[0];
}

/** Keeps the best ways, and of those with the same hosts only one. */
function keep<Kind extends Bid>(ways: Way<Kind>[], way: Way<Kind>): void {
  const twin = ways.findIndex(
    ({ picks }) =>
      picks.length === way.picks.length &&
      picks.every(({ bid }) => way.picks.some((pick) => pick.bid === bid)),
  );
  if (twin >= 0 && at(ways, twin).rank <= way.rank + TIE_S / 2) return;
  if (twin >= 0) ways.splice(twin, 1);
  ways.push(way);
  ways.sort((a, b) => a.rank - b.rank).splice(BEAM);
}
