import { z } from 'zod';
import type { Tensor } from '../tensor.ts';

const tokenId = z.int().nonnegative();

/** How to choose one token. It holds its own random number, so a repeated step repeats its token. */
export const samplingSchema = z.object({
  temperature: z.number().nonnegative(),
  /** 0 keeps every token. */
  top_k: z.int().nonnegative(),
  top_p: z.number().min(0).max(1),
  min_p: z.number().min(0).max(1),
  /** Applies to the tokens in `seen`. */
  repetition_penalty: z.number().positive(),
  seen: z.array(tokenId),
  /** Pairs of a token and what to add to its logit. */
  bias: z.array(z.tuple([tokenId, z.number()])),
  draw: z.number().min(0).lt(1),
});
export type Sampling = z.infer<typeof samplingSchema>;

export const stepSchema = z.object({
  sequence: z.string().max(200),
  /** Where the step's first token goes. Whatever the sequence held from there on is discarded. */
  position: z.int().nonnegative(),
  length: z.int().positive(),
  /** For the stage with the head: choose the token that follows. */
  sampling: samplingSchema.optional(),
  /** For the stage with the head: return the last token's logits too, in float32. */
  logits: z.boolean().optional(),
});
export type Step = z.infer<typeof stepSchema> & { readonly tensors: readonly Tensor[] };

export interface StepResult {
  readonly token: number | null;
  readonly tensors: readonly Tensor[];
}
