// Reads a stored matrix of any format as float32, a few rows at a time.
import { at } from '../../../shared/lists.ts';
import { floatsFromHalves } from '../../../shared/tensor-values.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { readBytes, readRange, type Blobs } from '../blobs.ts';
import { untileRows } from './native.ts';
import { LAYOUTS, TILE_ROWS, tiledShape, unpackedBits, type TiledType } from './tiles.ts';

/** About this many weights are worked on at once, between which the host does its other work. */
const BATCH_WEIGHTS = 2 ** 19;
/** A matrix that is stored by columns is read in strips of this many rows. */
const STRIP_ROWS = 1024;

/** The numbers of a file in the store, by its hash, or those that a graph holds itself. */
export interface Numbers {
  readonly from: string | readonly number[];
  readonly dtype: 'float32' | 'float16' | 'uint8';
}

/** As `MatMulNBits` has them: a weight is its group's scale × (its level − the zero point). */
interface Groups {
  readonly bits: number;
  readonly groupSize: number;
  readonly scales: Numbers;
  /** Bytes are packed as the levels are. Without any, levels count from their middle. */
  readonly zeroPoints?: Numbers;
}

/** Each row makes one of a product's outputs. `hash` is the file of its tiles, levels or floats. */
export type Matrix = { readonly hash: string; readonly rows: number; readonly columns: number } & (
  | { readonly kind: 'tiles'; readonly type: TiledType }
  | ({ readonly kind: 'groups' } & Groups)
  | { readonly kind: 'floats'; readonly isHalf: boolean; readonly isByColumn: boolean }
);

type Of<Kind> = Extract<Matrix, { kind: Kind }>;

export function isRounded(matrix: Matrix): boolean {
  if (matrix.kind === 'tiles') return LAYOUTS[matrix.type].levels !== undefined;
  return matrix.kind === 'groups';
}

export function filesOf(matrix: Matrix): string[] {
  const others = matrix.kind === 'groups' ? [matrix.scales.from, matrix.zeroPoints?.from] : [];
  return [matrix.hash, ...others.filter((from) => typeof from === 'string')];
}

/** Yields whole rows, in their order. */
export function rowsOf(blobs: Blobs, matrix: Matrix): AsyncGenerator<Float32Array> {
  if (matrix.kind === 'tiles') return tiledRows(blobs, matrix);
  if (matrix.kind === 'groups') return groupedRows(blobs, matrix);
  return matrix.isByColumn ? transposedRows(blobs, matrix) : floatRows(blobs, matrix);
}

/** A file's bytes, in batches of whole units. */
function batchesOf(
  file: string,
  units: number,
  unit: { bytes: number; weights: number },
): AsyncGenerator<Buffer> {
  const batchBytes = Math.ceil(BATCH_WEIGHTS / unit.weights) * unit.bytes;
  return readRange(file, 0, units * unit.bytes, batchBytes);
}

function floatsIn({ buffer, byteOffset, length }: Uint8Array, isHalf = false): Float32Array {
  return isHalf
    ? floatsFromHalves(new Uint16Array(buffer, byteOffset, length / 2))
    : new Float32Array(buffer, byteOffset, length / 4);
}

async function* floatRows(blobs: Blobs, matrix: Of<'floats'>): AsyncGenerator<Float32Array> {
  const { hash, rows, columns, isHalf } = matrix;
  const row = { bytes: columns * (isHalf ? 2 : 4), weights: columns };
  for await (const batch of batchesOf(blobs.pathOf(hash), rows, row)) yield floatsIn(batch, isHalf);
}

async function* transposedRows(blobs: Blobs, matrix: Of<'floats'>): AsyncGenerator<Float32Array> {
  const { hash, rows, columns, isHalf } = matrix;
  const size = isHalf ? 2 : 4;
  for (let first = 0; first < rows; first += STRIP_ROWS) {
    const count = Math.min(STRIP_ROWS, rows - first);
    const strip = new Float32Array(count * columns);
    for (let column = 0; column < columns; column++) {
      const bytes = await readBytes(
        blobs.pathOf(hash),
        size * (column * rows + first),
        size * count,
      );
      floatsIn(bytes, isHalf).forEach((weight, row) => (strip[row * columns + column] = weight));
    }
    yield strip;
  }
}

async function* groupedRows(blobs: Blobs, matrix: Of<'groups'>): AsyncGenerator<Float32Array> {
  const { hash, rows, columns, bits, groupSize } = matrix;
  const groups = Math.ceil(columns / groupSize);
  const row = { bytes: (groups * groupSize * bits) / 8, weights: columns };
  const zeroWidth = matrix.zeroPoints?.dtype === 'uint8' ? Math.ceil((groups * bits) / 8) : groups;
  let first = 0;
  for await (const levels of batchesOf(blobs.pathOf(hash), rows, row)) {
    const count = levels.length / row.bytes;
    const read = (numbers: Numbers, width: number): Promise<Float32Array | Uint8Array> =>
      readNumbers(blobs, numbers, first * width, count * width);
    const scales = await read(matrix.scales, groups);
    const zeroPoints = matrix.zeroPoints && (await read(matrix.zeroPoints, zeroWidth));
    yield weightsOf({ levels, scales, zeroPoints, bits, groupSize }, count, columns);
    first += count;
  }
}

async function readNumbers(
  blobs: Blobs,
  { from, dtype }: Numbers,
  start: number,
  count: number,
): Promise<Float32Array | Uint8Array> {
  if (typeof from !== 'string') {
    const own = from.slice(start, start + count);
    return dtype === 'uint8' ? Uint8Array.from(own) : Float32Array.from(own);
  }
  const size = { float32: 4, float16: 2, uint8: 1 }[dtype];
  const bytes = await readBytes(blobs.pathOf(from), size * start, size * count);
  return dtype === 'uint8' ? bytes : floatsIn(bytes, dtype === 'float16');
}

async function* tiledRows(blobs: Blobs, matrix: Of<'tiles'>): AsyncGenerator<Float32Array> {
  const { hash, type, rows, columns } = matrix;
  const bytes = elementCount(tiledShape(type, TILE_ROWS, columns));
  const tile = { bytes, weights: TILE_ROWS * columns };
  let left = rows;
  for await (const batch of batchesOf(blobs.pathOf(hash), Math.ceil(rows / TILE_ROWS), tile)) {
    const count = (batch.length / bytes) * TILE_ROWS;
    const weights = await weightsOfTiles(batch, type, count, columns);
    yield weights.subarray(0, Math.min(left, count) * columns);
    left -= count;
  }
}

/** The weights of some whole tiles, row by row. */
export async function weightsOfTiles(
  tiles: Uint8Array,
  type: TiledType,
  rows: number,
  columns: number,
): Promise<Float32Array> {
  const pieces = await untileRows(tiles, type, rows, columns);
  const [scales, levels, others] = [floatsIn(at(pieces, 0)), pieces[1], pieces[2]];
  if (!levels) return scales;
  const { groupSize, hasOffsets } = LAYOUTS[type];
  const bits = unpackedBits(type);
  const offsets = hasOffsets && others ? floatsIn(others) : undefined;
  // Levels of 4 bits that have an offset count from 0.
  const fromZero = bits === 4 ? new Float32Array(scales.length) : undefined;
  const zeroPoints = offsets ? fromZero : others;
  return weightsOf({ levels, scales, zeroPoints, offsets, bits, groupSize }, rows, columns);
}

interface Pieces extends Pick<Groups, 'bits' | 'groupSize'> {
  readonly levels: Uint8Array;
  readonly scales: Float32Array | Uint8Array;
  readonly zeroPoints?: Float32Array | Uint8Array;
  /** What is added to each of a group's weights. */
  readonly offsets?: Float32Array;
}

function weightsOf(pieces: Pieces, rows: number, columns: number): Float32Array {
  const { levels, scales, zeroPoints, offsets, bits, groupSize } = pieces;
  const groups = Math.ceil(columns / groupSize);
  const mask = 2 ** bits - 1;
  const fieldAt = (bytes: Uint8Array, bit: number): number =>
    ((bytes[bit >> 3] ?? 0) >> (bit & 7)) & mask;
  const zeroRowBits = 8 * Math.ceil((groups * bits) / 8);
  const weights = new Float32Array(rows * columns);
  for (let index = 0; index < rows * groups; index++) {
    const [row, group] = [Math.floor(index / groups), index % groups];
    const zero =
      zeroPoints instanceof Uint8Array
        ? fieldAt(zeroPoints, row * zeroRowBits + group * bits)
        : (zeroPoints?.[index] ?? (mask + 1) / 2);
    const scale = scales[index] ?? 0;
    const offset = (offsets?.[index] ?? 0) - scale * zero;
    const start = row * columns + group * groupSize;
    const end = Math.min(start + groupSize, (row + 1) * columns);
    for (let place = start, bit = index * groupSize * bits; place < end; place++, bit += bits)
      weights[place] = scale * fieldAt(levels, bit) + offset;
  }
  return weights;
}
