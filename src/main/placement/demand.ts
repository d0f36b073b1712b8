import type { Settings } from '../../shared/settings.ts';
import { isDecoder, pipelineOf, type Model } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';

export const DEFAULT_CONTEXT = 8192;
/** The longest prefix that a spot check computes again. It bounds a check's memory and time. */
export const CHECKED_TOKENS = 512;

/** How long a stage's sequences may be, and how many it holds. */
export type Sizing = Pick<Part, 'context' | 'slots'>;

/** What the owner's settings ask of a route. */
export interface Demand {
  readonly context: number;
  /** The numbers of slots that will do, the best first. */
  readonly slots: readonly number[];
  /** Over how many workers to cut this host's share. */
  readonly stages: number;
  /** Whether this host should keep memory free, if it can, for spot checks of peers' results. */
  readonly checksPeers?: boolean;
}

export function demandOf(model: Model, settings: Settings): Demand {
  return {
    context: contextOf(model, settings),
    // Such a provider holds one text. Two that took turns would be computed again for each token.
    slots: pipelineOf(model.manifest)?.cache === 'provider' ? [1] : slotChoicesOf(settings),
    stages: settings.worker === null ? settings.stages : 1,
    checksPeers: settings.spot_check > 0 && !model.isBorrowed,
  };
}

/** The most tokens that a sequence of this model may have. */
export function contextOf({ manifest }: Pick<Model, 'manifest'>, settings: Settings): number {
  if (!isDecoder(manifest)) return 0;
  return Math.min(settings.context ?? DEFAULT_CONTEXT, manifest.context_limit);
}

/** How many sequences a route holds: the first of these numbers that fits. */
export function slotChoicesOf({ parallel }: Settings): number[] {
  return parallel === null ? [4, 3, 2, 1] : [parallel];
}
