import { createHash } from 'node:crypto';
import { z } from 'zod';
import { halfFromFloat, valuesOf } from '../../../shared/tensor-values.ts';
import { byteCount, bytesOf, dtypeSchema, MAX_RANK, type Tensor } from '../../../shared/tensor.ts';
import { bytesSchema } from '../members/signing.ts';

const LARGEST_HALF = 65504;

/** The activations of one run, as they cross a link. */
export interface WireActivations {
  readonly tensors: readonly Tensor[];
  /** Whether they are float16 in place of float32. */
  readonly narrowed?: boolean;
}

export const wireActivationsSchema = z.object({
  tensors: z
    .array(
      z
        .object({
          name: z.string().max(1000),
          dtype: dtypeSchema,
          shape: z.array(z.int().nonnegative()).max(MAX_RANK).readonly(),
          data: bytesSchema,
        })
        .refine(({ dtype, shape, data }) => byteCount(dtype, shape) === data.length),
    )
    .max(256)
    .readonly(),
  narrowed: z.boolean().optional(),
});

/** What a `run` between hosts adds to its body. */
export const runOptionsSchema = z.compile(
  z.object({
    narrowed: z.boolean().optional(),
    /** Asks for narrowed results. */
    narrow: z.boolean().optional(),
    /** In a chain: its inputs come in the `forward` with this number. */
    awaits: z.int().positive().optional(),
    /** In a chain: its results also go to the next lender, in a `forward` with this number. */
    forwards: z.int().positive().optional(),
  }),
);
export type RunOptions = z.infer<typeof runOptionsSchema>;

/** Converts to float16, unless a value is too large for that, as those of a text's first token can be. */
export function narrow(tensors: readonly Tensor[]): WireActivations {
  const halved: Tensor[] = [];
  for (const tensor of tensors) {
    const values = valuesOf(tensor);
    if (tensor.dtype !== 'float32' || !(values instanceof Float32Array)) return { tensors };
    const halves = new Uint16Array(values.length);
    for (let index = 0; index < values.length; index++) {
      const value = values[index] ?? 0;
      if (!(Math.abs(value) <= LARGEST_HALF)) return { tensors };
      halves[index] = halfFromFloat(value);
    }
    halved.push({ ...tensor, dtype: 'float16', data: bytesOf(halves) });
  }
  return { tensors: halved, narrowed: true };
}

export function widen({ tensors, narrowed }: WireActivations): readonly Tensor[] {
  return tensors.map((tensor) =>
    narrowed && tensor.dtype === 'float16'
      ? { ...tensor, dtype: 'float32', data: bytesOf(valuesOf(tensor)) }
      : tensor,
  );
}

/** By this hash, the requester sees whether a lender was forwarded the same that the requester was sent. */
export function digestOf({ tensors, narrowed = false }: WireActivations): string {
  const described = tensors.map(({ name, dtype, shape }) => [name, dtype, shape]);
  const hash = createHash('sha256').update(JSON.stringify([narrowed, described]));
  for (const { data } of tensors) hash.update(data);
  return hash.digest('base64');
}
