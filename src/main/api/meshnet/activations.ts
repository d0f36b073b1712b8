// Hidden states in the three number formats that Meshnet's routes take and give.
import { z } from 'zod';
import { tensorOf, valuesOf } from '../../../shared/tensor-values.ts';
import { bytesOf, elementCount } from '../../../shared/tensor.ts';
import type { Hidden, Shard } from '../../host/shard/shard.ts';
import { invalid } from '../bodies.ts';

export const REMEDY = 'See docs/shards.md.';

export const wireDtypeSchema = z.enum(['float16', 'bfloat16', 'float32']);
export type WireDtype = z.infer<typeof wireDtypeSchema>;

export function wireBytes(dtype: WireDtype, shape: readonly number[]): number {
  return elementCount(shape) * (dtype === 'float32' ? 4 : 2);
}

/** Throws unless the shard can take this shape, which also limits how much a body may unpack to. */
export function checkShape(shard: Shard, shape: readonly number[], param: string): void {
  const [batch, tokens = 0, width] = shape;
  const wanted = shard.model.manifest.hidden_size;
  if (shape.length !== 3 || batch !== 1 || width !== wanted)
    throw invalid(
      `The shape is [${shape.join(', ')}], and not [1, tokens, ${wanted}].`,
      REMEDY,
      param,
    );
  shard.checkLength(tokens);
}

export function decodeHidden(dtype: WireDtype, shape: readonly number[], data: Uint8Array): Hidden {
  const needed = wireBytes(dtype, shape);
  if (data.length !== needed)
    throw invalid(
      `The tensor has ${data.length} bytes; its shape needs ${needed} in ${dtype}.`,
      REMEDY,
    );
  const hidden = dtype === 'bfloat16' ? widen(data) : (valuesOf({ dtype, data }) as Hidden);
  // A single such value would spoil the KV cache, and so every later token of the sequence.
  if (!hidden.every(Number.isFinite))
    throw invalid('The tensor holds a NaN or an infinity.', REMEDY);
  return hidden;
}

export function encodeHidden(dtype: WireDtype, hidden: Hidden): Uint8Array {
  if (dtype === 'float32') return bytesOf(hidden);
  if (dtype === 'bfloat16') return narrow(hidden);
  const tooLarge = hidden.find((value) => Math.abs(value) >= FLOAT16_OVERFLOW);
  if (tooLarge === undefined) return tensorOf('', dtype, [hidden.length], hidden).data;
  const message = `The layers' result holds ${tooLarge}, which is beyond float16.`;
  throw invalid(message, 'Send it again in bfloat16 or float32.');
}

/** From here on, a value rounds to infinity. */
const FLOAT16_OVERFLOW = 65520;

/** A bfloat16 is the upper half of a float32. */
function widen(data: Uint8Array): Hidden {
  const halves = valuesOf({ dtype: 'uint16', data }) as Uint16Array;
  return new Float32Array(new Uint32Array(halves).map((half) => half << 16).buffer);
}

/** Rounds to the nearest bfloat16, with ties to even, as PyTorch does. */
function narrow(hidden: Hidden): Uint8Array {
  const words = new Uint32Array(hidden.buffer, hidden.byteOffset, hidden.length);
  return bytesOf(
    new Uint16Array(words.map((word) => (word + 0x7fff + ((word >>> 16) & 1)) >>> 16)),
  );
}
