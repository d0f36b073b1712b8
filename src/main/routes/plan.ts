import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { overBudget } from '../machine/ledger.ts';
import { layerCount, type LanguageManifest, type Model } from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';

/** What one host can hold of the model. */
export interface Room {
  /** Null for this host. */
  readonly peer: string | null;
  readonly freeBytes: number;
  readonly maxLayers: number | null;
  readonly rttMs: number;
  /** Parts that it has loaded already, which cost it nothing more. */
  readonly loaded: readonly Part[];
}

export interface Placement {
  readonly part: Part;
  readonly peer: string | null;
}

export interface Wishes {
  readonly context: number;
  /** The numbers of slots that will do, best first. */
  readonly slots: readonly number[];
  /** Over how many workers to cut this host's share. */
  readonly stages: number;
}

type Sizing = Pick<Part, 'context' | 'slots'>;

/** Places a model's parts, in the order in which they run. Throws if there is no room. */
export function planRoute(
  model: Model,
  wishes: Wishes,
  here: Room,
  peers: readonly Room[],
): Placement[] {
  const { manifest } = model;
  return manifest.kind === 'language'
    ? planLayers({ ...model, manifest }, wishes, here, peers)
    : planGraph(model, here, peers);
}

function bytesIn(room: Room, { manifest }: Model, parts: readonly Part[]): number {
  const fresh = parts.filter(
    (part) => !room.loaded.some((loaded) => isDeepStrictEqual(loaded, part)),
  );
  return sum(fresh.map((part) => estimateBytes(manifest, part)));
}

function fits(room: Room, model: Model, parts: readonly Part[]): boolean {
  const layers = layerCount(parts.flatMap((part) => blocksOf(model.manifest, part)));
  return layers <= (room.maxLayers ?? Infinity) && bytesIn(room, model, parts) <= room.freeBytes;
}

/** Each stage of a graph goes to this host if it fits, and else to the nearest peer where it does. */
function planGraph(model: Model, here: Room, peers: readonly Room[]): Placement[] {
  const parts = model.manifest.blocks.map((_, start) => ({
    start,
    end: start + 1,
    context: 0,
    slots: 0,
  }));
  const rooms = [here, ...peers.toSorted((a, b) => a.rttMs - b.rttMs)].map((room) => ({
    room,
    held: [] as Part[],
  }));
  return parts.map((part) => {
    const found = rooms.find(({ room, held }) => fits(room, model, [...held, part]));
    if (!found) throw overBudget(`"${model.name}"`, bytesIn(here, model, parts), here.freeBytes);
    found.held.push(part);
    return { part, peer: found.room.peer };
  });
}

/** A split buys capacity, not speed: this host holds all that it can, and the fewest peers the rest. */
function planLayers(
  model: Model<LanguageManifest>,
  wishes: Wishes,
  here: Room,
  peers: readonly Room[],
): Placement[] {
  const { context, stages } = wishes;
  const layers = layerCount(model.manifest.blocks);
  const sizings = wishes.slots.map((slots) => ({ context, slots }));
  const alone = sizings.map((sizing) => ownParts(model.manifest, layers, stages, sizing));
  const own = alone.find((parts) => fits(here, model, parts));
  if (own) return own.map((part) => ({ part, peer: null }));

  const isCut = model.manifest.blocks.length > 1;
  const shared = isCut
    ? sizings.map((sizing) => shareLayers(model, stages, sizing, here, peers))
    : [];
  const placed = shared.find(({ missingLayers }) => missingLayers === 0);
  if (placed) return placed.placements;

  const neededBytes = bytesIn(here, model, alone.at(-1) ?? []);
  if (neededBytes > here.freeBytes && (here.maxLayers ?? layers) >= layers) {
    throw overBudget(
      `"${model.name}" with a context of ${context} tokens`,
      neededBytes,
      here.freeBytes,
    );
  }
  throw new StagecoachError(
    'no_route',
    `${shared.at(-1)?.missingLayers ?? layers} of the ${layers} layers of "${model.name}" have no place: this host ` +
      `takes at most ${here.maxLayers ?? layers} and has ${here.freeBytes} bytes free, and ${peers.length} peers lend.`,
    'Raise --max-layers or --memory, or have a peer join with --contribute always.',
  );
}

/** The embedding, the first `held` layers over `stages` workers, and the head. */
function ownParts(
  manifest: LanguageManifest,
  held: number,
  stages: number,
  sizing: Sizing,
): Part[] {
  const blocks = manifest.blocks.length;
  if (blocks === 1) return [{ start: 0, end: 1, ...sizing }];
  const holdsAll = held === blocks - 2;
  const workers = Math.max(Math.min(stages, held), 1);
  // Layer n is block n + 1.
  const edge = (worker: number): number => 1 + Math.round((held * worker) / workers);
  const parts = Array.from({ length: workers }, (_, worker) => ({
    start: worker === 0 ? 0 : edge(worker),
    end: worker === workers - 1 && holdsAll ? blocks : edge(worker + 1),
    ...sizing,
  }));
  return holdsAll ? parts : [...parts, { start: blocks - 1, end: blocks, ...sizing }];
}

/** The largest count up to `most` that `isPossible`, or -1. */
function largest(most: number, isPossible: (count: number) => boolean): number {
  let count = most;
  while (count >= 0 && !isPossible(count)) count--;
  return count;
}

function shareLayers(
  model: Model<LanguageManifest>,
  stages: number,
  sizing: Sizing,
  here: Room,
  peers: readonly Room[],
): { placements: Placement[]; missingLayers: number } {
  const { manifest } = model;
  const head = manifest.blocks.length - 1;
  const held = largest(head - 2, (count) =>
    fits(here, model, ownParts(manifest, count, stages, sizing)),
  );
  if (held < 0) return { placements: [], missingLayers: head - 1 };
  const placements: Placement[] = ownParts(manifest, held, stages, sizing).map((part) => ({
    part,
    peer: null,
  }));
  let start = 1 + held;
  let unused = peers;
  while (start < head) {
    const partOf = (count: number): Part => ({ start, end: start + count, ...sizing });
    const [best] = unused
      .map((room) => ({
        room,
        count: largest(head - start, (count) => fits(room, model, [partOf(count)])),
      }))
      .sort((a, b) => b.count - a.count || a.room.rttMs - b.room.rttMs);
    if (!best || best.count <= 0) break;
    placements.splice(-1, 0, { part: partOf(best.count), peer: best.room.peer });
    unused = unused.filter((room) => room !== best.room);
    start += best.count;
  }
  return { placements, missingLayers: head - start };
}
