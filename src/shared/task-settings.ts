// What an owner says of a graph whose own files don't tell its task.
import { z } from 'zod';

export const MAX_LABELS = 100_000;
export const labelsSchema = z.array(z.string().max(1000)).min(1).max(MAX_LABELS);

/** In the order of Pillow's numbers for them. */
export const filterSchema = z.enum(['nearest', 'lanczos', 'bilinear', 'bicubic', 'box', 'hamming']);

const forEachColour = (value: z.ZodNumber): z.ZodType<number | number[]> =>
  z.union([value, z.array(value).length(3)], 'expected one number, or three');

/** How a picture is prepared. Each goes before what a preprocessor_config.json says. */
const pictureSettings = {
  pixels: z
    .enum(['imagenet', '0..1', '-1..1', '0..255'])
    .optional()
    .describe("the values that it was trained on; imagenet is 0..1 with ImageNet's mean and std"),
  mean: forEachColour(z.number()).optional().describe('subtracted from each colour'),
  std: forEachColour(z.number().positive()).optional().describe('divides each colour after that'),
  size: z
    .union(
      [z.int().min(1).max(4096), z.string().regex(/^[1-9]\d{0,3}(x[1-9]\d{0,3})?$/)],
      'expected a size such as 224 or "640x480"',
    )
    .optional()
    .describe("of its pictures, as 224 or 640x480; by default the graph's own"),
  crop_pct: z
    .number()
    .min(0.1)
    .max(1)
    .optional()
    .describe('keep proportions, and cut out this share of the middle; by default it stretches'),
  resample: filterSchema.optional().describe('the filter that resizes; by default bilinear'),
  channels: z.enum(['rgb', 'bgr']).optional().describe('the order of the colours'),
};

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
  /** A list, or the name of a file among the model's that has one. */
  labels: z
    .union([labelsSchema, z.string().min(1)])
    .optional()
    .describe("the names of its classes, in the graph's order"),
  output: z.string().optional().describe('the output to read, where the graph has several'),
  activation: z
    .enum(['softmax', 'sigmoid', 'none'])
    .optional()
    .describe('what turns that output into scores'),
  max_tokens: z.int().positive().optional().describe('the most tokens of a text that it reads'),
  pooling: z
    .enum(['mean', 'first', 'last', 'max'])
    .optional()
    .describe("how its tokens' states become one embedding"),
  ...pictureSettings,
});
export type TaskSettings = z.infer<typeof taskSettingsSchema>;
