// A checkpoint's tensor, as a source hands it over.
import { at } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { readRange } from '../blobs.ts';

/** A row is converted whole, so its size has a limit. */
export const MAX_ROW_WIDTH = 2 ** 20;
/** A piece this small is still in the processor's cache when it is converted and hashed. */
export const PIECE_ELEMENTS = 2 ** 19;

/**
 * A row consists of blocks of `weights` in `bytes`, laid out as in a GGUF file. `code` is the type's
 * `Format` in native/tiles.h.
 */
export const GGUF_TYPES = {
  F32: { code: 3, weights: 1, bytes: 4 },
  F16: { code: 4, weights: 1, bytes: 2 },
  BF16: { code: 5, weights: 1, bytes: 2 },
  Q4_0: { code: 6, weights: 32, bytes: 18 },
  Q4_1: { code: 7, weights: 32, bytes: 20 },
  Q5_0: { code: 8, weights: 32, bytes: 22 },
  Q5_1: { code: 9, weights: 32, bytes: 24 },
  Q8_0: { code: 10, weights: 32, bytes: 34 },
  Q2_K: { code: 11, weights: 256, bytes: 84 },
  Q3_K: { code: 12, weights: 256, bytes: 110 },
  Q4_K: { code: 13, weights: 256, bytes: 144 },
  Q5_K: { code: 14, weights: 256, bytes: 176 },
  Q6_K: { code: 15, weights: 256, bytes: 210 },
  IQ4_NL: { code: 16, weights: 32, bytes: 18 },
  IQ4_XS: { code: 17, weights: 256, bytes: 136 },
  MXFP4: { code: 18, weights: 32, bytes: 17 },
} as const;

/** Those, and the blocks that native/quantize.c makes for int4. */
export const SOURCE_TYPES = {
  ...GGUF_TYPES,
  INT4_128: { code: 19, weights: 128, bytes: 131 },
  INT4_64: { code: 20, weights: 64, bytes: 67 },
  INT6_64: { code: 21, weights: 64, bytes: 66 },
} as const;
export type SourceType = keyof typeof SOURCE_TYPES;

export function rowBytesOf(type: SourceType, width: number): number {
  const { weights, bytes } = SOURCE_TYPES[type];
  return (width / weights) * bytes;
}

/** Some neighbouring rows of a tensor, as its file has them. */
export interface Rows {
  readonly type: SourceType;
  readonly count: number;
  readonly width: number;
  readonly bytes: Uint8Array;
}

export interface SourceTensor {
  readonly name: string;
  readonly shape: readonly number[];
  /** All its rows, in order. The next piece may overwrite the one before it. */
  pieces(): AsyncGenerator<Rows>;
}

/** A vector counts as one column, and a stack of matrices as all their rows. */
export function rowWidthOf(shape: readonly number[]): number {
  return shape.length >= 2 ? Math.max(at(shape, shape.length - 1), 1) : 1;
}

/** The tensor whose values lie in a file, from the byte `start` on. */
export function tensorInFile(
  { name, shape }: Pick<SourceTensor, 'name' | 'shape'>,
  file: string,
  type: SourceType = 'F32',
  start = 0,
): SourceTensor {
  // A vector's block can't be divided among rows.
  const width = Math.max(rowWidthOf(shape), SOURCE_TYPES[type].weights);
  const rowBytes = rowBytesOf(type, width);
  const length = rowBytesOf(type, elementCount(shape));
  const pieceBytes = Math.ceil(PIECE_ELEMENTS / width) * rowBytes;
  return {
    name,
    shape,
    async *pieces(): AsyncGenerator<Rows> {
      for await (const bytes of readRange(file, start, length, pieceBytes))
        yield { type, count: bytes.length / rowBytes, width, bytes };
    },
  };
}
