// Tensors that lie in the memory that a host shares with its worker, so that a frame only lists them.
import { z } from 'zod';
import { parseOrThrow } from '../errors.ts';
import { MIB } from '../sizes.ts';
import { byteCount, dtypeSchema, MAX_RANK, type Tensor } from '../tensor.ts';

/** One is filled while the other is emptied. Each holds a piece of keys and values, and a large model's recurrent state. */
export const BUFFERS = 2;
export const BUFFER_BYTES = 64 * MIB;
const ALIGNMENT = 64;
const KNOWN_LISTS = 4;

type Listed = Omit<Tensor, 'data'> & { readonly start: number };

const listSchema = z.array(
  z
    .object({
      name: z.string(),
      dtype: dtypeSchema,
      shape: z.array(z.int().nonnegative()).max(MAX_RANK),
      /** Within its buffer. */
      start: z.int().nonnegative(),
    })
    .transform((one) => ({ ...one, end: one.start + byteCount(one.dtype, one.shape) }))
    .refine(({ end }) => end <= BUFFER_BYTES, 'it ends after its buffer'),
);
export type List = Readonly<z.infer<typeof listSchema>>;

export const sharedReplySchema = z.object({ shared_tensors: z.string().default('[]') });
export const sharedRequestSchema = sharedReplySchema.extend({
  shared: z.object({ handle: z.int(), buffer: z.int().nonnegative().lt(BUFFERS) }).optional(),
});

/**
 * A list travels as JSON text, so that one that comes again is checked only once. A prompt's pieces
 * nearly all have the same list, and checking it takes about as long as copying a small model's tensors.
 */
export class ListReader {
  private readonly known = new Map<string, List>();

  read(text: string): List {
    const list =
      this.known.get(text) ??
      parseOrThrow(listSchema, JSON.parse(text), {
        code: 'bad_frame',
        subject: 'A list of shared tensors',
        remedy: 'See docs/protocol.md.',
      });
    if (this.known.size > KNOWN_LISTS) this.known.clear();
    this.known.set(text, list);
    return list;
  }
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
): { listed: string; rest: Tensor[] } {
  const [listed, rest]: [Listed[], Tensor[]] = [[], []];
  for (const tensor of tensors) {
    const { name, dtype, shape, data } = tensor;
    const start = place(data);
    if (start === undefined) rest.push(tensor);
    else listed.push({ name, dtype, shape, start });
  }
  return { listed: JSON.stringify(listed), rest };
}

export function listedTensors(list: List, buffer: Uint8Array): Tensor[] {
  return list.map(({ name, dtype, shape, start, end }) => ({
    name,
    dtype,
    shape,
    data: buffer.subarray(start, end),
  }));
}
