// Reads the rows of a safetensors tensor: plain floats, FP8 with its scales, or MXFP4.
import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { bytesOf, elementCount } from '../../../shared/tensor.ts';
import { readRange } from '../blobs.ts';
import type { PublishedFormat } from '../families/quantization-config.ts';
import { convertRows } from '../weights/native.ts';
import {
  MAX_ROW_WIDTH,
  PIECE_ELEMENTS,
  rowWidthOf,
  SOURCE_TYPES,
  tensorInFile,
  type Rows,
} from '../weights/source-tensor.ts';
import { floatTypeOf, unreadType, type SafetensorsEntry } from './safetensors.ts';

/** A tensor of which any rows can be read. A stack's rows are counted through all its matrices. */
export interface RowSource {
  readonly shape: readonly number[];
  /** The next piece may overwrite the one before it. */
  rows(first: number, count: number): AsyncGenerator<Rows>;
}

export function plainRows(entry: SafetensorsEntry): RowSource {
  const { name, shape, file, start } = entry;
  const [type, width] = [floatTypeOf(entry), rowWidthOf(shape)];
  const rowBytes = width * SOURCE_TYPES[type].bytes;
  return {
    shape,
    rows: (first, count) =>
      tensorInFile({ name, shape: [count, width] }, file, type, start + first * rowBytes).pieces(),
  };
}

/** Some rows, all at once. */
export async function floatsIn(
  source: RowSource,
  first: number,
  count: number,
): Promise<Float32Array> {
  const values = new Float32Array(count * rowWidthOf(source.shape));
  const bytes = bytesOf(values);
  let filled = 0;
  for await (const rows of source.rows(first, count)) {
    const { data } = await convertRows(rows, {});
    bytes.set(data, filled);
    filled += data.length;
  }
  return values;
}

/** By its byte: a sign, four bits of exponent and three of mantissa. It has no infinity, and one NaN. */
const E4M3 = Float32Array.from({ length: 256 }, (_, byte) => {
  const [exponent, eighths] = [(byte >> 3) & 15, byte & 7];
  const size = exponent === 0 ? eighths * 2 ** -9 : (8 + eighths) * 2 ** (exponent - 10);
  return (byte & 127) === 127 ? NaN : byte < 128 ? size : -size;
});

/** A weight is its byte's value times its block's scale, even where that is called `scale_inv`. */
export function fp8Rows(
  weights: SafetensorsEntry,
  scales: SafetensorsEntry,
  format: PublishedFormat | undefined,
): RowSource {
  const { shape, file, start } = weights;
  if (weights.dtype !== 'F8_E4M3' || shape.length < 2) throw misfitScales(weights, scales);
  const [height, width] = shape.slice(-2) as [number, number];
  const scaleRows = plainRows(scales);
  const perMatrix = elementCount(scales.shape) / elementCount(shape.slice(0, -2));
  const across = scales.shape.length === shape.length ? at(scales.shape, shape.length - 1) : 1;
  const down = perMatrix / across;
  const stated = format?.kind === 'fp8' ? format.block : undefined;
  const spanOf = (size: number, count: number, block = size): number => {
    const span = [block, size, 1].find((one) => Math.ceil(size / one) === count);
    if (span === undefined) throw misfitScales(weights, scales);
    return span;
  };
  const blockRows = spanOf(height, down, stated?.[0]);
  const blockColumns = spanOf(width, across, stated?.[1]);
  return {
    shape,
    async *rows(first, count) {
      const scaleCount = elementCount(scales.shape) / rowWidthOf(scales.shape);
      const factors = await floatsIn(scaleRows, 0, scaleCount);
      const perPiece = Math.min(Math.ceil(PIECE_ELEMENTS / width), count);
      const values = new Float32Array(perPiece * width);
      const pieces = readRange(file, start + first * width, count * width, values.length);
      let row = first;
      for await (const bytes of pieces) {
        for (let offset = 0; offset < bytes.length; offset += width, row++) {
          const line = Math.floor(row / height) * down + Math.floor((row % height) / blockRows);
          for (let block = 0; block < across; block++) {
            const end = offset + Math.min((block + 1) * blockColumns, width);
            const scale = factors[line * across + block] ?? NaN;
            for (let index = offset + block * blockColumns; index < end; index++)
              values[index] = (E4M3[bytes[index] ?? 0] ?? NaN) * scale;
          }
        }
        const piece = bytesOf(values.subarray(0, bytes.length));
        yield { type: 'F32', count: bytes.length / width, width, bytes: piece };
      }
    },
  };
}

const { weights: BLOCK_WEIGHTS, bytes: BLOCK_BYTES } = SOURCE_TYPES.MXFP4;
const PACKED_BYTES = BLOCK_WEIGHTS / 2;

/**
 * A stack of MXFP4 matrices, in GGUF's blocks. With a `step` of 2 it has only every other row, from
 * the row `offset` on.
 */
export function mxfp4Rows(
  blocks: SafetensorsEntry,
  scales: SafetensorsEntry,
  [offset, step]: readonly [number, number] = [0, 1],
): RowSource {
  for (const entry of [blocks, scales]) if (entry.dtype !== 'U8') throw unreadType(entry);
  const [experts = 0, height = 0, perRow = 0] = scales.shape;
  const width = perRow * BLOCK_WEIGHTS;
  const fits = isDeepStrictEqual(blocks.shape, [experts, height, perRow, PACKED_BYTES]);
  if (!fits || scales.shape.length !== 3 || width > MAX_ROW_WIDTH)
    throw misfitScales(blocks, scales);
  return {
    shape: [experts, height / step, width],
    async *rows(first, count) {
      const perPiece = Math.min(Math.ceil((4 * PIECE_ELEMENTS) / width), count);
      const piecesOf = (
        { file, start }: SafetensorsEntry,
        bytes: number,
      ): AsyncGenerator<Buffer> => {
        const stride = step * perRow * bytes;
        return readRange(file, start + first * stride, count * stride, perPiece * stride);
      };
      const result = new Uint8Array(perPiece * perRow * BLOCK_BYTES);
      const exponentPieces = piecesOf(scales, 1);
      try {
        for await (const packed of piecesOf(blocks, PACKED_BYTES)) {
          const exponents = (await exponentPieces.next()).value as Buffer;
          let filled = 0;
          for (let row = offset * perRow; row < exponents.length; row += step * perRow) {
            for (let block = row; block < row + perRow; block++, filled += BLOCK_BYTES) {
              result[filled] = exponents[block] ?? 0;
              repack(packed, block * PACKED_BYTES, result, filled + 1);
            }
          }
          const rows = filled / BLOCK_BYTES / perRow;
          yield { type: 'MXFP4', count: rows, width, bytes: result.subarray(0, filled) };
        }
      } finally {
        await exponentPieces.return(undefined);
      }
    },
  };
}

/** Here a byte has two neighbouring weights. In GGUF, byte `i` has the weights `i` and `i + 16`. */
function repack(from: Uint8Array, start: number, into: Uint8Array, place: number): void {
  for (let index = 0; index < PACKED_BYTES / 2; index++) {
    const low = from[start + index] ?? 0;
    const high = from[start + index + PACKED_BYTES / 2] ?? 0;
    into[place + 2 * index] = (low & 15) | (high << 4);
    into[place + 2 * index + 1] = (low >> 4) | (high & 0xf0);
  }
}

function misfitScales(weights: SafetensorsEntry, scales: SafetensorsEntry): StagecoachError {
  const described = ({ name, dtype, shape }: SafetensorsEntry): string =>
    `"${name}" (${dtype} [${shape.join(', ')}])`;
  return new StagecoachError(
    'file_damaged',
    `The scales ${described(scales)} don't fit the weights ${described(weights)}.`,
    'Check that config.json and all the safetensors files belong to the same model.',
  );
}
