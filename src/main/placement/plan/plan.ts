// The planner decides which host runs which blocks of a model. It only computes: it is given a
// demand and each host's capacity, and returns placements or throws.
import { StagecoachError } from '../../../shared/errors.ts';
import { isDecoderModel, type Model } from '../../models/manifest.ts';
import type { Demand } from '../demand.ts';
import { covers, type Capacity, type Placement, type Range } from './capacity.ts';
import { planCutGraph, planStageGraph } from './graphs.ts';
import { planLayers, planUncutDecoder } from './layers.ts';

/** Places a model's parts, in the order in which they run. Throws if they don't fit. */
export function planRoute(
  model: Model,
  demand: Demand,
  here: Capacity,
  peers: readonly Capacity[],
): Placement[] {
  const { manifest } = model;
  if ('stages' in manifest) return planStageGraph(model, here, peers);
  if (!isDecoderModel(model)) return planCutGraph(model, demand.stages, here, peers);
  if (manifest.blocks.length === 1) return planUncutDecoder(model, demand, here);
  return planLayers(model, demand, here, peers);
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
