import { at, sum } from '../../../shared/lists.ts';
import { totalBytes, type Block, type Model } from '../../models/manifest.ts';
import { namedStageOf, type Part } from '../../models/part.ts';
import {
  checkMemory,
  computeSeconds,
  covers,
  hopSeconds,
  largest,
  newStageSeconds,
  setupSeconds,
  type Capacity,
  type Placement,
} from './capacity.ts';
import { Sizes } from './sizes.ts';

/** How far from even, as a share of one stage, a cut may move to reach a narrower place. */
const SLACK = 0.25;

const partOf = (start: number, end: number): Part => ({ start, end, context: 0, slots: 0 });

function fits(room: Capacity, parts: readonly Part[]): boolean {
  return !room.shortfall(parts);
}

function isLoaded({ loaded }: Capacity, { start, end }: Part): boolean {
  return loaded.some(({ part }) => part.start === start && part.end === end);
}

/** The rooms for a part, the best first. A graph's tensors can be of any size, so what is stored here runs here. */
function ranked({ manifest }: Model, part: Part, rooms: readonly Capacity[]): Capacity[] {
  const sizes = Sizes.of(manifest);
  const blocks = Array.from({ length: part.end - part.start }, (_, offset) => part.start + offset);
  const allowed = namedStageOf(manifest, part)?.devices;
  const secondsOn = (room: Capacity): number => {
    const devices = room.devices.filter(({ type }) => allowed?.includes(type) ?? true);
    if (isLoaded(room, part)) return hopSeconds(room, 0);
    if (devices.length === 0) return Infinity;
    if (room.peer === null && blocks.every((block) => covers(room.stored, block))) return 0;
    const bytes = sizes.bytes(part.start, part.end);
    return (
      Math.min(...devices.map((device) => computeSeconds(bytes, device))) +
      newStageSeconds(room, 0) +
      sum(blocks.map((block) => setupSeconds(room, sizes, block)))
    );
  };
  // This host stays in even without a device, as its gate then says which is missing.
  return rooms
    .map((room) => ({ room, seconds: secondsOn(room) }))
    .filter(({ room, seconds }) => seconds < Infinity || room.peer === null)
    .sort((a, b) => a.seconds - b.seconds)
    .map(({ room }) => room);
}

/** Each stage goes to the best host that has room for it. */
export function planStageGraph(
  model: Model,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const parts = model.manifest.blocks.map((_, start) => partOf(start, start + 1));
  const held = new Map<Capacity, Part[]>();
  return parts.map((part) => {
    const withPart = (room: Capacity): Part[] => [
      ...(held.get(room) ?? []),
      ...(isLoaded(room, part) ? [] : [part]),
    ];
    const found = ranked(model, part, [here, ...peers]).find((room) => fits(room, withPart(room)));
    if (found) held.set(found, withPart(found));
    else checkMemory(here, `"${model.name}"`, parts);
    return { part, peer: found?.peer ?? null };
  });
}

/** Whole on the best host, which here means over `stages` workers; or else cut over several hosts. */
export function planPlainGraph(
  model: Model,
  stages: number,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const { blocks } = model.manifest;
  const own = divide(blocks, stages);
  const whole = partOf(0, blocks.length);
  const best = ranked(model, whole, [here, ...peers]).find(
    (room) => isLoaded(room, whole) || fits(room, room === here ? own : [whole]),
  );
  if (best && best !== here) return [{ part: whole, peer: best.peer }];
  const rooms = [here, ...peers.toSorted((a, b) => b.freeBytes - a.freeBytes)];
  const spread = best
    ? undefined
    : (fillInTurn(model, rooms, SLACK) ?? fillInTurn(model, rooms, 0));
  if (!spread) checkMemory(here, `"${model.name}"`, own);
  return spread ?? own.map((part) => ({ part, peer: null }));
}

/** For each block, and for the end, how much of the model lies before it. */
function costsBefore(blocks: readonly Block[]): number[] {
  let total = 0;
  return [0, ...blocks.map(({ graph, weights }) => (total += totalBytes([graph, ...weights])))];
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
function fillInTurn(
  model: Model,
  rooms: readonly Capacity[],
  slack: number,
): Placement[] | undefined {
  const { blocks } = model.manifest;
  const before = costsBefore(blocks);
  const placements: Placement[] = [];
  let start = 0;
  for (const room of rooms) {
    const most =
      start + largest(blocks.length - start, (count) => fits(room, [partOf(start, start + count)]));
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
