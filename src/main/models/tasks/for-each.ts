// What a manifest says of a stage that runs once for each item that another has found.
import { z } from 'zod';
import { labelsSchema } from '../../../shared/task-settings.ts';
import { manifestTaskSchema, type ManifestTask } from './task.ts';

/** For each task that finds items: the tasks that can take one. */
const TAKERS: Partial<Record<string, readonly string[]>> = {
  'object-detection': ['image-classification', 'object-detection'],
  'token-classification': ['text-classification'],
};
const ITEMS_OWN_FIELDS = /^(label|score|box|entity|entity_group|word|index|start|end)$/;

/** These have the same form in a stagecoach.json. */
export const itemRulesSchema = z.object({
  /** The labels of the items to run on. By default, all. */
  only: labelsSchema.optional(),
  /** The field of the item that gets the result. */
  as: z
    .string()
    .regex(/^[a-z]\w{0,63}$/i, 'it must be a word')
    .refine((field) => !ITEMS_OWN_FIELDS.test(field), 'an item has that field already')
    .optional(),
  top_k: z.int().positive().optional(),
  threshold: z.number().min(0).max(1).optional(),
});

export const forEachSchema = itemRulesSchema.extend({
  /** The stage that finds the items. It comes earlier. */
  of: z.string(),
  task: manifestTaskSchema,
});
export type ForEach = z.infer<typeof forEachSchema>;

export function canTake(finder: string, { task }: ForEach): boolean {
  return TAKERS[finder]?.includes(task.name) ?? false;
}

export function fieldOf({ as, task }: ForEach): string {
  return as ?? (task.name === 'object-detection' ? 'objects' : 'labels');
}

/** An entity's label, without the mark of its place in a name. */
export function withoutPlace(label: string): string {
  return label.replace(/^[BI]-/, '');
}

/** Why a stage can't run so, as the rest of a sentence. `finders` has the task of each stage that it may follow. */
export function faultOf(
  each: ForEach,
  finders: ReadonlyMap<string, ManifestTask | undefined>,
  earlier: readonly ForEach[],
): string | undefined {
  const { of, task, only } = each;
  if (!finders.has(of))
    return `runs for each item of "${of}", and can follow only ${[...finders.keys()].join(', ')}`;
  const finder = finders.get(of);
  if (!finder || !('labels' in finder) || !TAKERS[finder.name])
    return `runs for each item of "${of}", whose task is not ${Object.keys(TAKERS).join(' or ')}`;
  if (!canTake(finder.name, each))
    return `does ${task.name}, which can't take what ${finder.name} finds`;
  if (each.threshold !== undefined && task.name !== 'object-detection')
    return `has a "threshold", which ${task.name} does not take`;
  const known = new Set(finder.labels.map(withoutPlace));
  const unknown = only?.find((label) => !known.has(withoutPlace(label)));
  if (unknown !== undefined) return `runs only for "${unknown}", which is no label of "${of}"`;
  const overlaps = (other: ForEach): boolean =>
    finders.get(other.of) === finder &&
    fieldOf(other) === fieldOf(each) &&
    (!only || !other.only || only.some((label) => other.only?.includes(label)));
  if (earlier.some(overlaps))
    return `would overwrite the "${fieldOf(each)}" of another, so it needs an "as" of its own`;
  return undefined;
}
