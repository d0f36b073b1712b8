import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { layerCount, type LanguageManifest, type Model } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';
import { planPlainGraph, planStageGraph } from './plan-graph.ts';
import { checkMemory, fits, largest, type Placement, type Room } from './room.ts';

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
  switch (manifest.kind) {
    case 'language':
      return planLayers({ ...model, manifest }, wishes, here, peers);
    case 'stage_graph':
      return planStageGraph(model, here, peers);
    case 'graph':
      return planPlainGraph(model, wishes.stages, here, peers);
  }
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

  const share = Math.min(here.maxLayers ?? layers, layers);
  const what = share < layers ? `This host's share of "${model.name}"` : `"${model.name}"`;
  checkMemory(
    here,
    `${what} with a context of ${context} tokens`,
    ownParts(model.manifest, share, stages, at(sizings, sizings.length - 1)),
  );
  throw new StagecoachError(
    'no_route',
    `${shared.at(-1)?.missingLayers ?? layers} of the ${layers} layers of "${model.name}" have no place: this host ` +
      `takes at most ${share}, and the peers that lend (${peers.length}) can't take the rest.`,
    'Raise --max-layers, or have a peer with free memory lend it (--contribute always).',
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
