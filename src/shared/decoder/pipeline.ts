// A language model that was published as a chain of graphs for one kind of device. It runs as it is.
import { z } from 'zod';
import { dtypeSchema, MAX_RANK } from '../tensor.ts';

export const pipelinePartSchema = z.object({
  /**
   * Whether it runs on a chunk of a prompt, on a single token, or on both. A `head` runs on a step's last
   * token alone.
   */
  runs: z.enum(['prompt', 'token', 'both', 'head']),
  on_cpu: z.boolean(),
  /** Each output that later parts read under another name, and that name. */
  renames: z.array(z.tuple([z.string(), z.string()])),
});
export type PipelinePart = z.infer<typeof pipelinePartSchema>;

/** An input that follows from a chunk's place in its text. `worker/pipeline.ts` says what each role holds. */
const pipelineFeedSchema = z.object({
  name: z.string(),
  role: z.enum(['mask', 'positions', 'last_position', 'end', 'total', 'beam']),
  dtype: dtypeSchema,
  rank: z.int().min(0).max(MAX_RANK),
});
export type PipelineFeed = z.infer<typeof pipelineFeedSchema>;

export const pipelineSchema = z.object({
  /** In the order in which they run, and in which `load` brings their graphs. */
  parts: z.array(pipelinePartSchema).min(1),
  feeds: z.array(pipelineFeedSchema),
  /** The tokens that a prompt's graphs take, if they don't take any number. */
  chunk_tokens: z.int().positive().optional(),
  /** Whether a shorter chunk is padded before its tokens, rather than after them. */
  pads_front: z.boolean(),
  /**
   * `in_place`: attention extends the buffers that it reads. `copied`: each run returns longer ones.
   * `sliding`: the past lies at the end of buffers of bytes, and a run returns only its own keys and values.
   * `provider`: they never leave the provider, which holds one text.
   */
  cache: z.enum(['in_place', 'copied', 'sliding', 'provider']),
  /** The positions that the graphs were made for, if they take no other number. */
  length: z.int().positive().optional(),
  /** What a sliding cache holds where there is no token. */
  pad_value: z.int().min(0).max(255),
});
export type Pipeline = z.infer<typeof pipelineSchema>;

export function runsOn({ runs }: Pick<PipelinePart, 'runs'>, phase: 'prompt' | 'token'): boolean {
  return runs === phase || runs === 'both' || runs === 'head';
}
