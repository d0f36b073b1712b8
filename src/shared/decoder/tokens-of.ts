import { at } from '../lists.ts';
import type { Tensor } from '../tensor.ts';

/** Up to `count` tokens of a `[1, tokens, …]` tensor. */
export function tokensOf(tensor: Tensor, start: number, count: number): Tensor {
  const held = at(tensor.shape, 1);
  const taken = Math.min(count, held - start);
  const tokenBytes = tensor.data.length / held;
  const data = tensor.data.subarray(start * tokenBytes, (start + taken) * tokenBytes);
  return { ...tensor, shape: tensor.shape.with(1, taken), data };
}
