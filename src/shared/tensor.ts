import { z } from 'zod';
import { StagecoachError } from './errors.ts';
import { at } from './lists.ts';

/** Every element type that crosses the stage protocol, with its names in NumPy and in ONNX. */
export const DTYPES = {
  bool: { bytes: 1, numpy: '|b1', onnx: 9, onnxName: 'bool', array: Uint8Array },
  int8: { bytes: 1, numpy: '|i1', onnx: 3, onnxName: 'int8', array: Int8Array },
  uint8: { bytes: 1, numpy: '|u1', onnx: 2, onnxName: 'uint8', array: Uint8Array },
  int16: { bytes: 2, numpy: '<i2', onnx: 5, onnxName: 'int16', array: Int16Array },
  uint16: { bytes: 2, numpy: '<u2', onnx: 4, onnxName: 'uint16', array: Uint16Array },
  int32: { bytes: 4, numpy: '<i4', onnx: 6, onnxName: 'int32', array: Int32Array },
  uint32: { bytes: 4, numpy: '<u4', onnx: 12, onnxName: 'uint32', array: Uint32Array },
  int64: { bytes: 8, numpy: '<i8', onnx: 7, onnxName: 'int64', array: BigInt64Array },
  uint64: { bytes: 8, numpy: '<u8', onnx: 13, onnxName: 'uint64', array: BigUint64Array },
  float16: { bytes: 2, numpy: '<f2', onnx: 10, onnxName: 'float16', array: Uint16Array },
  float32: { bytes: 4, numpy: '<f4', onnx: 1, onnxName: 'float', array: Float32Array },
  float64: { bytes: 8, numpy: '<f8', onnx: 11, onnxName: 'double', array: Float64Array },
} as const;

export type Dtype = keyof typeof DTYPES;
const DTYPE_NAMES = Object.keys(DTYPES) as Dtype[];
export const dtypeSchema = z.enum(DTYPE_NAMES);

export const MAX_RANK = 32;

/** A named array: row-major, little-endian. */
export interface Tensor {
  readonly name: string;
  readonly dtype: Dtype;
  readonly shape: readonly number[];
  readonly data: Uint8Array;
}

export const tensorSchema = z
  .object({
    name: z.string(),
    dtype: dtypeSchema,
    shape: z.array(z.int().nonnegative()).max(MAX_RANK).readonly(),
    data: z.custom<Uint8Array>((data) => data instanceof Uint8Array),
  })
  .refine(({ dtype, shape, data }) => data.length === byteCount(dtype, shape), {
    error: 'its bytes do not match its shape',
  });

/** What a graph declares of a tensor. Null is unknown; a string names a free dimension. */
export const tensorInfoSchema = z.object({
  name: z.string(),
  dtype: dtypeSchema.nullable(),
  shape: z.array(z.union([z.int(), z.string(), z.null()])).nullable(),
  /** An input that the graph has a default for. */
  optional: z.boolean().optional(),
});
export type TensorInfo = z.infer<typeof tensorInfoSchema>;

export function elementCount(shape: readonly number[]): number {
  return shape.includes(0) ? 0 : shape.reduce((count, size) => count * size, 1);
}

/** Whether sizes from a file can be a tensor's. */
export function isShape(sizes: readonly number[]): boolean {
  const isCount = (size: number): boolean => Number.isSafeInteger(size) && size >= 0;
  return sizes.length <= MAX_RANK && sizes.every(isCount) && isCount(elementCount(sizes));
}
export const NO_SHAPE = `no usable shape (up to ${MAX_RANK} sizes, none negative, and under 2^53 values)`;

export function byteCount(dtype: Dtype, shape: readonly number[]): number {
  return elementCount(shape) * DTYPES[dtype].bytes;
}

export function dtypeOfOnnx(elementType: number): Dtype | undefined {
  return DTYPE_NAMES.find((dtype) => DTYPES[dtype].onnx === elementType);
}

const BY_NUMPY = new Map(DTYPE_NAMES.map((name) => [DTYPES[name].numpy.slice(1), name]));

/** Reads a NumPy type string such as `<f4`; `>` marks big-endian bytes. */
export function dtypeOfNumpy(text: string): { dtype: Dtype; bigEndian: boolean } | undefined {
  const dtype = BY_NUMPY.get(text.slice(1));
  return dtype && /^[<>|=]/.test(text) ? { dtype, bigEndian: text.startsWith('>') } : undefined;
}

export function bytesOf(array: ArrayBufferView): Uint8Array {
  return new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
}

export function findTensor(tensors: readonly Tensor[], name: string): Tensor {
  const tensor = tensors.find((candidate) => candidate.name === name);
  if (tensor) return tensor;
  const given = tensors.map((candidate) => `"${candidate.name}"`).join(', ') || 'none';
  throw new StagecoachError(
    'invalid_request',
    `The tensor "${name}" is missing; there are: ${given}.`,
    'Supply it under that name.',
  );
}

export function describeTensor({ dtype, shape }: Tensor | TensorInfo): string {
  const sizes = shape?.map((size) => size ?? '?').join(', ') ?? '…';
  return `${dtype ?? 'unknown'}[${sizes}]`;
}

/** Up to `count` tokens of a `[1, tokens, …]` tensor. */
export function tokensOf(tensor: Tensor, start: number, count: number): Tensor {
  const held = at(tensor.shape, 1);
  const taken = Math.min(count, held - start);
  const tokenBytes = tensor.data.length / held;
  const data = tensor.data.subarray(start * tokenBytes, (start + taken) * tokenBytes);
  return { ...tensor, shape: tensor.shape.with(1, taken), data };
}
