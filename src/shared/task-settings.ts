// What an owner says of a graph whose own files don't tell its task.
import { z } from 'zod';

export const MAX_LABELS = 100_000;
export const labelsSchema = z.array(z.string().max(1000)).min(1).max(MAX_LABELS);

/** The same fields serve the `task` of a stagecoach.json, the commands' flags and the window's form. */
export const taskSettingsSchema = z.strictObject({
  name: z.enum([
    'feature-extraction',
    'text-ranking',
    'text-classification',
    'token-classification',
    'image-classification',
    'object-detection',
  ]),
  /** In the order of the graph's classes; or the name of a file among the model's that lists them. */
  labels: z.union([labelsSchema, z.string().min(1)]).optional(),
  /** The output to read, where the graph has several. */
  output: z.string().optional(),
  /** What turns that output into scores. */
  activation: z.enum(['softmax', 'sigmoid', 'none']).optional(),
});
export type TaskSettings = z.infer<typeof taskSettingsSchema>;
