import type { Settings } from '../../shared/settings.ts';
import type { Model } from '../models/manifest.ts';

const DEFAULT_CONTEXT = 8192;
/** The longest prefix that a spot check computes again. It bounds a check's memory and time. */
export const CHECKED_TOKENS = 512;

/** The most tokens that a sequence of this model may have. */
export function contextOf({ manifest }: Model, settings: Settings): number {
  return manifest.kind === 'language'
    ? Math.min(settings.context ?? DEFAULT_CONTEXT, manifest.context_limit)
    : 0;
}

/** How many sequences a route holds: the first of these that fits. */
export function slotChoicesOf({ parallel }: Settings): number[] {
  return parallel === null ? [4, 3, 2, 1] : [parallel];
}
