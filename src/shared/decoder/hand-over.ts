// A sequence's state on its way from one worker to another. It has one form on the wire, whatever form
// the two workers keep it in: each tensor has the name and the order that the manifest declares.
import { z } from 'zod';
import { describeTensor, findTensor, type Tensor } from '../tensor.ts';
import { PREFILL_CHUNK_TOKENS, type KvTensor, type RecurrentTensor } from './state.ts';
import { invalidStep, snapshotSchema } from './step.ts';

/** The keys and values of some tokens of a sequence. */
export const stateRangeSchema = z.object({
  sequence: z.string().max(200),
  position: z.int().nonnegative(),
  length: z.int().positive().max(PREFILL_CHUNK_TOKENS),
  /** Whether the recurrent state from after the last of those tokens goes with them. */
  recurrent: z.boolean().optional(),
  /** For a write, as in a step. */
  snapshot: snapshotSchema.optional(),
});
export type StateRange = z.infer<typeof stateRangeSchema>;

export type Handed =
  Pick<KvTensor, 'past' | 'heads' | 'size'> | Pick<RecurrentTensor, 'past' | 'shape'>;

/** The manifest's name for a tensor. A graph that computes in float16 has added to it. */
export function handedName({ past }: Pick<KvTensor, 'past'>): string {
  return past.replace(/\/half$/, '');
}

export function handedShape(tensor: Handed, length: number): number[] {
  return 'heads' in tensor ? [1, tensor.heads, length, tensor.size] : [1, ...tensor.shape];
}

/** A state's tensor among those that were handed over. Throws unless it has the right shape, in floats. */
export function findHanded(tensors: readonly Tensor[], tensor: Handed, length: number): Tensor {
  const found = findTensor(tensors, handedName(tensor));
  const isFloat = found.dtype === 'float16' || found.dtype === 'float32';
  if (isFloat && found.shape.join() === handedShape(tensor, length).join()) return found;
  throw invalidStep(`The state "${found.name}" of ${length} tokens is ${describeTensor(found)}.`);
}
