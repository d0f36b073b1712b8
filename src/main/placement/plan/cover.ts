// Covers a row of blocks with offers, each used once, at the least cost. Trying every order of hosts
// is out of reach, so they are dealt into a few queues. The search takes from the queues in any
// order, and may skip any host. With few hosts each has a queue of its own, and the result is exact.
import { at } from '../../../shared/lists.ts';
import { covers, type Range } from './capacity.ts';
import type { Offer } from './offers.ts';

/** Up to this many offers, making them has taken so little time that the search can have more. */
const SMALL_NETWORK = 20;
/** A state is one place in each queue. This many states are searched at each cut. */
const MAX_STATES = { small: 1024, large: 64 };
/** Only the cheapest hosts are searched: at least this many. */
const SHORTLIST = { small: 12, large: 8 };
/** The shortlist grows until its hosts hold this many times the blocks that need a place. */
const SURPLUS = 1.5;
/** Breaks ties, so that of equal plans the one with its longer stages first is taken every time. */
const TIE_S = 1e-7;

export interface Cover {
  readonly shares: { offer: Offer; start: number; end: number }[];
  readonly seconds: number;
}

/** Taking an offer, or skipping it, leads from each of `states` to the state `stride` further. */
interface Move {
  readonly offer: Offer;
  readonly states: readonly number[];
  readonly stride: number;
}

/** A host's offer, judged by the range that suits it best. */
interface Rating {
  readonly offer: Offer;
  readonly secondsPerBlock: number;
  readonly middle: number;
  /** How many blocks it could take there. */
  readonly most: number;
}

/**
 * Covers the blocks up to `length` that are not `held`. Undefined if the offers can't. An offer that
 * is `choosy` fits only in certain places, so it must not wait in a queue behind others.
 */
export function cover(
  length: number,
  held: readonly Range[],
  offers: readonly Offer[],
  choosy: readonly Offer[] = [],
): Cover | undefined {
  // For each block, where the gap that it lies in ends. A block that is held has its own index.
  const gapEnds = Array.from({ length }, (_, block) => block);
  for (let block = length - 1; block >= 0; block--)
    if (!covers(held, block)) gapEnds[block] = gapEnds[block + 1] ?? length;
  const others = [...choosy, ...offers.filter(({ only }) => only)];
  const size = offers.length + choosy.length > SMALL_NETWORK ? 'large' : 'small';
  const coverWith = (hosts: readonly Offer[]): Cover | undefined =>
    search(gapEnds, movesOf(hosts, others, MAX_STATES[size]));
  const byPlace = (ratings: readonly Rating[]): Offer[] =>
    ratings.toSorted((a, b) => a.middle - b.middle).map(({ offer }) => offer);

  const open = [...gapEnds.keys()].filter((block) => !covers(held, block));
  const rated = ratingsOf(offers, open, gapEnds);
  let wantedBlocks = SURPLUS * open.length;
  const shortlist = rated.filter(({ most }, index) => {
    const isWanted = index < SHORTLIST[size] || wantedBlocks > 0;
    wantedBlocks -= most;
    return isWanted;
  });
  const first = coverWith(byPlace(shortlist));
  // Some layer may be too large for every host of the shortlist.
  if (!first) return shortlist.length < rated.length ? coverWith(byPlace(rated)) : undefined;
  if (2 ** (shortlist.length + 1) <= MAX_STATES[size]) return first;
  // With only the best of the hosts that lost, the winners get more queues, and so more orders.
  const hosts = shortlist.map(({ offer }) => offer);
  const winners = first.shares.map(({ offer }) => offer).filter((offer) => hosts.includes(offer));
  return coverWith([...winners, ...hosts.filter((offer) => !winners.includes(offer)).slice(0, 1)]);
}

/** Rates each offer of new stages that can take any block. The cheapest come first. */
function ratingsOf(
  offers: readonly Offer[],
  open: readonly number[],
  gapEnds: readonly number[],
): Rating[] {
  const gapStarts = open.filter((block) => gapEnds[block - 1] !== gapEnds[block]);
  return offers
    .filter(({ only }) => !only)
    .flatMap((offer) => {
      // Ranges cost much the same anywhere, except where the host has the files already.
      const starts = [...gapStarts, ...offer.capacity.stored.map(([start]) => start)];
      // A host that is too small for the layers there may still hold lighter ones.
      return bestRating(offer, starts, gapEnds) ?? bestRating(offer, open, gapEnds) ?? [];
    })
    .sort((a, b) => a.secondsPerBlock - b.secondsPerBlock);
}

function bestRating(
  offer: Offer,
  starts: readonly number[],
  gapEnds: readonly number[],
): Rating | undefined {
  let best: Rating | undefined;
  for (const start of starts) {
    const gapLength = (gapEnds[start] ?? start) - start;
    const prices = gapLength > 0 ? offer.pricesFrom(start) : [];
    const most = Math.min(prices.length, gapLength);
    for (let count = most; count > 0; count--) {
      const secondsPerBlock = (prices[count - 1] ?? Infinity) / count;
      if (secondsPerBlock < (best?.secondsPerBlock ?? Infinity) - TIE_S)
        best = { offer, secondsPerBlock, middle: start + count / 2, most };
    }
  }
  return best;
}

function stateCount(queues: readonly (readonly Offer[])[]): number {
  return queues.reduce((product, { length }) => product * (length + 1), 1);
}

/** Deals hosts into as many queues as `maxStates` allows. */
function dealt(hosts: readonly Offer[], maxStates: number): Offer[][] {
  for (let count = Math.min(hosts.length, Math.max(Math.log2(maxStates), 1)); ; count--) {
    const queues = Array.from({ length: count }, (_, queue) =>
      hosts.filter((_host, index) => index % count === queue),
    );
    if (count <= 1 || stateCount(queues) <= maxStates) return queues;
  }
}

/** A state is a number with one digit for each queue: how many of the queue's hosts are behind us. */
function movesOf(
  hosts: readonly Offer[],
  others: readonly Offer[],
  maxStates: number,
): { all: number[]; moves: Move[] } {
  const queues = others.filter(({ only }) => !only).map((offer) => [offer]);
  queues.push(...dealt(hosts, maxStates / stateCount(queues)));
  const all = Array.from({ length: stateCount(queues) }, (_, state) => state);
  const moves = queues.flatMap((queue, index) => {
    const stride = stateCount(queues.slice(0, index));
    return queue.map((offer, place) => {
      const states = all.filter(
        (state) => Math.floor(state / stride) % (queue.length + 1) === place,
      );
      return { offer, stride, states };
    });
  });
  // An offer of only one range can't be taken twice anyway, so it needs no queue.
  for (const offer of others) if (offer.only) moves.push({ offer, states: all, stride: 0 });
  return { all, moves };
}

/** Finds the cheapest way from the first cut to the last, by dynamic programming. */
function search(
  gapEnds: readonly number[],
  { all, moves }: { all: readonly number[]; moves: readonly Move[] },
): Cover | undefined {
  const count = all.length;
  // A cell is a cut and a state. It holds the least seconds to get there, and the way back.
  const least = new Float64Array((gapEnds.length + 1) * count).fill(Infinity);
  const cameFrom = new Int32Array(least.length);
  const cameBy = new Int32Array(least.length);
  const reached = (cut: number, states: readonly number[]): number[] => {
    const cells = [];
    for (const state of states)
      if (least[cut * count + state] !== Infinity) cells.push(cut * count + state);
    return cells;
  };
  const follow = (cells: readonly number[], offset: number, seconds = 0, move = -1): void => {
    for (const cell of cells) {
      const total = (least[cell] ?? Infinity) + seconds;
      if (total >= (least[cell + offset] ?? 0)) continue;
      least[cell + offset] = total;
      cameFrom[cell + offset] = cell;
      cameBy[cell + offset] = move;
    }
  };
  least[0] = 0;
  gapEnds.forEach((gapEnd, start) => {
    if (gapEnd === start) {
      follow(reached(start, all), count);
      return;
    }
    for (const { states, stride } of moves) if (stride > 0) follow(reached(start, states), stride);
    moves.forEach(({ offer, states, stride }, move) => {
      const cells = (offer.only?.[0] ?? start) === start ? reached(start, states) : [];
      const prices = cells.length > 0 ? offer.pricesFrom(start) : [];
      for (let length = 1; length <= Math.min(prices.length, gapEnd - start); length++) {
        const seconds = (prices[length - 1] ?? Infinity) - TIE_S * (start + length);
        if (seconds < Infinity) follow(cells, length * count + stride, seconds, move);
      }
    });
  });

  const finals = least.subarray(-count);
  const best = Math.min(...finals);
  if (best === Infinity) return undefined;
  const found = { shares: [] as Cover['shares'], seconds: 0 };
  let cell = least.length - count + finals.indexOf(best);
  for (; cell >= count; cell = at(cameFrom, cell)) {
    const offer = moves[at(cameBy, cell)]?.offer;
    if (!offer) continue;
    const [start, end] = [Math.floor(at(cameFrom, cell) / count), Math.floor(cell / count)];
    found.shares.unshift({ offer, start, end });
    found.seconds += at(offer.pricesFrom(start), end - start - 1);
  }
  return found;
}
