// A checkpoint's tensor, as a source hands it over.
import { at } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { readRange } from '../blobs.ts';

/** A row is converted whole, so its size has a limit. */
export const MAX_ROW_WIDTH = 2 ** 20;
/** A piece this small is still in the processor's cache when it is converted and hashed. */
const PIECE_ELEMENTS = 2 ** 19;

/** `code` is the type's `SourceType` in native/quantize.c. */
export const SOURCE_TYPES = {
  F32: { code: 0, bytes: 4 },
  F16: { code: 1, bytes: 2 },
  BF16: { code: 2, bytes: 2 },
} as const;
export type SourceType = keyof typeof SOURCE_TYPES;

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
  const width = rowWidthOf(shape);
  const rowBytes = width * SOURCE_TYPES[type].bytes;
  const length = elementCount(shape) * SOURCE_TYPES[type].bytes;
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
