// Tensors that lie in the memory that a host shares with its worker, so that a frame only lists them.
import { z } from 'zod';
import { MIB } from '../sizes.ts';
import { byteCount, dtypeSchema, MAX_RANK, type Tensor } from '../tensor.ts';

/** One is filled while the other is emptied. Each holds a piece of keys and values, and a large model's recurrent state. */
export const BUFFERS = 2;
export const BUFFER_BYTES = 64 * MIB;
const ALIGNMENT = 64;

const listedSchema = z
  .object({
    name: z.string(),
    dtype: dtypeSchema,
    shape: z.array(z.int().nonnegative()).max(MAX_RANK),
    /** Within its buffer. */
    start: z.int().nonnegative(),
  })
  .refine((listed) => endOf(listed) <= BUFFER_BYTES, 'it ends after its buffer');
export type Listed = z.infer<typeof listedSchema>;

export const sharedReplySchema = z.object({ shared_tensors: z.array(listedSchema).default([]) });
export const sharedRequestSchema = sharedReplySchema.extend({
  shared: z.object({ handle: z.int(), buffer: z.int().nonnegative().lt(BUFFERS) }).optional(),
});

export function endOf(listed: Omit<Tensor, 'data'> & { start: number }): number {
  return listed.start + byteCount(listed.dtype, listed.shape);
}

/** Gives out one buffer's bytes from the front. */
export class BufferSpace {
  private used = 0;

  /** Where those bytes start. Undefined if they don't fit. */
  take(bytes: number): number | undefined {
    const start = this.used;
    if (start + bytes > BUFFER_BYTES) return undefined;
    this.used += ALIGNMENT * Math.ceil(bytes / ALIGNMENT);
    return start;
  }
}

/** `place` puts a tensor's bytes into the buffer, and says where. Those for which it has no room stay in the frame. */
export function listTensors(
  tensors: readonly Tensor[],
  place: (data: Uint8Array) => number | undefined,
): { listed: Listed[]; rest: Tensor[] } {
  const [listed, rest]: [Listed[], Tensor[]] = [[], []];
  for (const tensor of tensors) {
    const { name, dtype, shape, data } = tensor;
    const start = place(data);
    if (start === undefined) rest.push(tensor);
    else listed.push({ name, dtype, shape: [...shape], start });
  }
  return { listed, rest };
}

export function listedTensors(listed: readonly Listed[], buffer: Uint8Array): Tensor[] {
  return listed.map(({ start, ...tensor }) => ({
    ...tensor,
    data: buffer.subarray(start, endOf({ ...tensor, start })),
  }));
}
