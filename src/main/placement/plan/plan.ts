import { StagecoachError } from '../../../shared/errors.ts';
import type { Model } from '../../models/manifest.ts';
import { covers, type Capacity, type Placement, type Range } from './capacity.ts';
import { planPlainGraph, planStageGraph } from './graphs.ts';
import { planLayers, type Demand } from './layers.ts';

/** Places a model's parts, in the order in which they run. Throws if there is no room. */
export function planRoute(
  model: Model,
  wishes: Demand,
  here: Capacity,
  peers: readonly Capacity[],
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

/** Throws unless each block is stored somewhere. */
export function checkStored({ name, manifest: { blocks } }: Model, stored: readonly Range[]): void {
  const missing = blocks.filter((_, index) => !covers(stored, index)).length;
  if (missing === 0) return;
  throw new StagecoachError(
    'no_route',
    `${missing} of the ${blocks.length} blocks of "${name}" are on no PC that is online.`,
    'Start Stagecoach on a PC where the model was added.',
  );
}
