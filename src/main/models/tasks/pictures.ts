// What a manifest says of the tasks that classify a picture, or find things in it.
import { z } from 'zod';
import { filterSchema, labelsSchema } from '../../../shared/task-settings.ts';
import { scoringSchema } from './text.ts';

const MAX_SIDE = 4096;

const side = z.int().min(1).max(MAX_SIDE);
const sizeSchema = z.object({ width: side, height: side });

/** All but `exact` keep the picture's proportions. */
const resizeSchema = z.discriminatedUnion('to', [
  sizeSchema.extend({ to: z.literal('exact') }),
  /** The largest size that fits into this one; the smallest that covers it. */
  sizeSchema.extend({ to: z.enum(['fit', 'cover']) }),
  z.object({
    to: z.literal('edges'),
    shortest: side,
    longest: side,
    /** Both sides are then rounded down to a multiple of this. */
    multiple: z.int().min(1).max(64),
  }),
]);
export type Resize = z.infer<typeof resizeSchema>;

/** How a picture becomes a graph's input, in the order of the steps. */
export const preparationSchema = z.object({
  resize: resizeSchema.optional(),
  filter: filterSchema,
  /** Cut from the middle. A smaller picture gets a black border. */
  crop: sizeSchema.optional(),
  /** Whether an odd margin is halved to the even number, as torchvision does, and not downwards. */
  rounds_crop: z.boolean().optional(),
  channels: z.enum(['rgb', 'bgr', 'grey']),
  /** A byte of a channel becomes (byte × scale − mean) / std. */
  scale: z.number(),
  mean: z.array(z.number()).length(3),
  std: z.array(z.number().positive()).length(3),
  /** Filled up with zeros on the right and below. */
  pad: sizeSchema.optional(),
  /** The graph's input, which is `[1, channels, height, width]` unless the channels come last. */
  input: z.string(),
  dtype: z.enum(['float32', 'float16', 'uint8']),
  channels_last: z.boolean(),
  /** The input that tells the picture from its padding, with its size if the graph fixes one. */
  mask: z.object({ input: z.string(), size: sizeSchema.optional() }).optional(),
});
export type Preparation = z.infer<typeof preparationSchema>;

const common = {
  picture: preparationSchema,
  /** The output that has the logits. */
  output: z.string(),
  labels: labelsSchema,
};

export const imageClassification = z.object({
  name: z.literal('image-classification'),
  ...common,
  activation: scoringSchema,
});

export const objectDetection = z.object({
  name: z.literal('object-detection'),
  ...common,
  /** With softmax, a query finds one thing, and a last class stands for none. With sigmoid, it may find several. */
  activation: z.enum(['softmax', 'sigmoid']),
  /** The output that has each query's centre, width and height, as shares of the picture's. */
  boxes: z.string(),
});
