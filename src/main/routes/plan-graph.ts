import { at, sum } from '../../shared/lists.ts';
import { totalBytes, type Block, type Model } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';
import { checkMemory, fits, largest, type Placement, type Room } from './room.ts';

/** How far from even, as a share of one stage, a cut may move to reach a narrower place. */
const SLACK = 0.25;

const partOf = (start: number, end: number): Part => ({ start, end, context: 0, slots: 0 });

/** Each stage goes to this host if it fits, and else to the nearest peer where it does. */
export function planStageGraph(model: Model, here: Room, peers: readonly Room[]): Placement[] {
  const parts = model.manifest.blocks.map((_, start) => partOf(start, start + 1));
  const rooms = [here, ...peers.toSorted((a, b) => a.rttMs - b.rttMs)].map((room) => ({
    room,
    held: [] as Part[],
  }));
  return parts.map((part) => {
    const found = rooms.find(({ room, held }) => fits(room, model, [...held, part]));
    if (!found) checkMemory(here, `"${model.name}"`, parts);
    found?.held.push(part);
    return { part, peer: found?.room.peer ?? null };
  });
}

/** Here over `stages` workers; or else whole on a peer; or else cut over several hosts. */
export function planPlainGraph(
  model: Model,
  stages: number,
  here: Room,
  peers: readonly Room[],
): Placement[] {
  const { blocks } = model.manifest;
  const own = divide(blocks, stages);
  if (fits(here, model, own)) return own.map((part) => ({ part, peer: null }));
  const whole = partOf(0, blocks.length);
  const nearest = peers
    .toSorted((a, b) => a.rttMs - b.rttMs)
    .find((room) => fits(room, model, [whole]));
  if (nearest) return [{ part: whole, peer: nearest.peer }];
  const rooms = [here, ...peers.toSorted((a, b) => b.freeBytes - a.freeBytes)];
  const spread = fillInTurn(model, rooms, SLACK) ?? fillInTurn(model, rooms, 0);
  if (!spread) checkMemory(here, `"${model.name}"`, own);
  return spread ?? own.map((part) => ({ part, peer: null }));
}

/** For each block, and for the end, how much of the model lies before it. */
function costsBefore(blocks: readonly Block[]): number[] {
  const costs = blocks.map(({ graph, weights }) => totalBytes([graph, ...weights]));
  return [...costs.keys(), costs.length].map((index) => sum(costs.slice(0, index)));
}

/** Of the cuts from `first` to `last`, the narrowest within `reach` of `target`, or else the nearest. */
function bestCut(
  blocks: readonly Block[],
  first: number,
  last: number,
  target: number,
  reach: number,
): number {
  const before = costsBefore(blocks);
  const cuts = Array.from({ length: last - first + 1 }, (_, offset) => {
    const index = first + offset;
    const distance = Math.abs(at(before, index) - target);
    return {
      index,
      distance,
      width: distance <= reach ? (at(blocks, index).width ?? 0) : Number.MAX_VALUE,
    };
  });
  return at(
    cuts.sort((a, b) => a.width - b.width || a.distance - b.distance),
    0,
  ).index;
}

function divide(blocks: readonly Block[], wanted: number): Part[] {
  const before = costsBefore(blocks);
  const parts: Part[] = [];
  let start = 0;
  for (let left = Math.min(wanted, blocks.length); left > 1; left--) {
    const share = (at(before, blocks.length) - at(before, start)) / left;
    const end = bestCut(
      blocks,
      start + 1,
      blocks.length - left + 1,
      at(before, start) + share,
      share * SLACK,
    );
    parts.push(partOf(start, end));
    start = end;
  }
  return [...parts, partOf(start, blocks.length)];
}

/** Gives each room as much as it holds, less up to `slack` of that for a narrower cut. */
function fillInTurn(model: Model, rooms: readonly Room[], slack: number): Placement[] | undefined {
  const { blocks } = model.manifest;
  const before = costsBefore(blocks);
  const placements: Placement[] = [];
  let start = 0;
  for (const room of rooms) {
    const most =
      start +
      largest(blocks.length - start, (count) => fits(room, model, [partOf(start, start + count)]));
    if (most <= start) continue;
    const held = at(before, most) - at(before, start);
    const end =
      most === blocks.length
        ? most
        : bestCut(blocks, start + 1, most, at(before, most), held * slack);
    placements.push({ part: partOf(start, end), peer: room.peer });
    if (end === blocks.length) return placements;
    start = end;
  }
  return undefined;
}
