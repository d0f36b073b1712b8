import { z } from 'zod';
import { dtypeSchema } from '../tensor.ts';
import { adaptedMatrixSchema } from './adapters.ts';
import { pictureLayoutSchema } from './pictures.ts';
import { pipelineSchema } from './pipeline.ts';
import {
  pagedCacheSchema,
  pagedStaticSchema,
  pooledTensorSchema,
  stateTensorSchema,
} from './state.ts';

/** An input that follows from a step's position and length, so each stage makes its own. */
export const feedSchema = z.object({
  name: z.string(),
  role: z.enum([
    'attention_mask',
    'position_ids',
    'rotary_rows',
    'cache_position',
    'logits_to_keep',
    'logits_from',
    'last_position',
    'end',
  ]),
  dtype: dtypeSchema,
  rank: z.int().min(0).max(2),
});
export type FeedInfo = z.infer<typeof feedSchema>;

/** An input of a graph with fixed shapes. `fixed-feeds.ts` says what each role holds. */
const fixedFeedSchema = z.object({
  name: z.string(),
  role: z.enum([
    'positions',
    'last_token',
    'bias',
    'kept',
    'placement',
    'order',
    'padded_mask',
    'length',
    'rows',
    'last_position',
    'end',
  ]),
  dtype: dtypeSchema,
  /** Of a bias: how many positions a token sees, itself included. */
  window: z.int().positive().optional(),
});
export type FixedFeed = z.infer<typeof fixedFeedSchema>;

/** The per-token tensors that a segment reads, and that it gives to later ones. */
const segmentPorts = { inputs: z.array(z.string()), outputs: z.array(z.string()) };

/** Some of a stage's blocks, which are compiled together. */
const segmentSchema = z.union([
  // It has no state, and one graph, which takes any number of tokens.
  z.object({ ...segmentPorts, on_cpu: z.literal(true), feeds: z.array(feedSchema) }),
  z.object({
    ...segmentPorts,
    on_cpu: z.literal(false),
    feeds: z.array(fixedFeedSchema),
    /** The `past` of each of its state tensors. */
    state: z.array(z.string()),
    /** The tokens that each graph takes, and the length of its cache. Without keys, that is the context. */
    graphs: z
      .array(
        z.object({
          tokens: z.int().positive(),
          length: z.int().positive(),
          /** Where graphs write the cache: this one's fused attention extends it in place. */
          in_place: z.boolean().optional(),
        }),
      )
      .min(1),
  }),
]);
export type Segment = z.infer<typeof segmentSchema>;

/** A stage whose graphs each take a fixed number of tokens, and a cache of a fixed length. */
const fixedLayoutSchema = z.object({
  /** In the order in which they run, and in which `load` brings their graphs. */
  segments: z.array(segmentSchema).min(1),
  /**
   * With `graph`, a run returns the whole cache. With `worker`, it returns its chunk, and the worker copies
   * that in. With `cpu`, fused attention extends it in place, and each graph takes a cache of any length.
   */
  cache_writer: z.enum(['graph', 'worker', 'cpu']),
  /** Whether the worker takes the weights out of the graphs, and gives them to each run as inputs. */
  binds_weights: z.boolean(),
});
export type FixedLayout = z.infer<typeof fixedLayoutSchema>;

/** How to drive one stage of a language model. */
export const decoderLayoutSchema = z.object({
  context: z.int().positive(),
  slots: z.int().positive(),
  /** Tensors that a step brings, and that its result carries on. */
  inputs: z.array(z.string()),
  outputs: z.array(z.string()),
  feeds: z.array(feedSchema),
  state: z.array(stateTensorSchema),
  /** Whether attention can extend its keys and values in the buffers that it reads them from. */
  in_place: z.boolean(),
  /** Whether several sequences' one-token steps can share a run. */
  batches: z.boolean(),
  logits: z.string().nullable(),
  /** With `in_place`: each slot's buffers lie in the provider's own memory. */
  cache_on_device: z.boolean().optional(),
  /** With that, on WebGPU: a slot's one-token steps replay recorded commands. */
  captures: z.boolean().optional(),
  /** With `cache_on_device` or `fixed`: the lengths through which a slot's buffers grow. The last is the context. */
  cache_lengths: z.array(z.int().positive()).min(1).optional(),
  /** With `in_place`: the positions that a slot keeps of windowed tensors. The graph takes `WINDOW_INPUTS`. */
  window_capacity: z.int().positive().optional(),
  /** With our own attention: its caches, which take the place of the keys and values in `state`. */
  paged: z.array(pagedCacheSchema).optional(),
  /** The same for the static tensors in `state`. */
  paged_static: pagedStaticSchema.optional(),
  /** With our own recurrent operators: their pools, which take the place of the recurrent tensors in `state`. */
  pooled: z.array(pooledTensorSchema).optional(),
  /** Whether steps of any lengths share a run, one after another. A graph with a head takes `LOGIT_ROWS`. */
  packs: z.boolean().optional(),
  /** The matrices to which the graph adds adapters' updates. */
  adapted: z.array(adaptedMatrixSchema).optional(),
  /** Without it, the stage takes no pictures. */
  pictures: pictureLayoutSchema.optional(),
  fixed: fixedLayoutSchema.optional(),
  pipeline: pipelineSchema.optional(),
});
export type DecoderLayout = z.infer<typeof decoderLayoutSchema>;

/** The shortest of a layout's `cache_lengths` that holds a text, or else the longest. */
export function cacheLengthFor(lengths: readonly number[], tokens: number): number {
  return lengths.find((length) => length >= tokens) ?? Math.max(...lengths);
}
