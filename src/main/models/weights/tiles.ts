// How a matrix of a GGUF file or of int4 is stored: in tiles of 16 rows. native/tiles.h
// describes those, and has the same table.
import { sum } from '../../../shared/lists.ts';
import { SOURCE_TYPES, type SourceType } from './source-tensor.ts';

export type TiledType = Exclude<SourceType, 'F32'>;

export const TILE_ROWS = 16;

/** The bits of a whole number in each of two planes, and what is stored for 0. */
export type Packing = readonly [lowBits: number, highBits: number, zero: number];

export interface Layout {
  readonly scale: 'float16' | 'bfloat16' | 'exponent';
  /** Floats have none: each is a block that consists of its scale. */
  readonly levels?: Packing;
  readonly groupSize: number;
  readonly factors?: Packing;
  readonly hasOffsets?: boolean;
  readonly hasZeroPoints?: boolean;
  /** The level that each packed number stands for. */
  readonly table?: readonly number[];
}

const IQ4_TABLE = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
const FP4_TABLE = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

const OF_32 = { scale: 'float16', groupSize: 32 } as const;
const OF_16 = { scale: 'float16', groupSize: 16 } as const;

export const LAYOUTS: Readonly<Record<TiledType, Layout>> = {
  F16: { scale: 'float16', groupSize: 1 },
  BF16: { scale: 'bfloat16', groupSize: 1 },
  Q4_0: { ...OF_32, levels: [4, 0, 8] },
  Q4_1: { ...OF_32, levels: [4, 0, 0], hasOffsets: true },
  Q5_0: { ...OF_32, levels: [4, 1, 16] },
  Q5_1: { ...OF_32, levels: [4, 1, 0], hasOffsets: true },
  Q8_0: { ...OF_32, levels: [8, 0, 128] },
  Q2_K: { ...OF_16, levels: [2, 0, 0], factors: [4, 0, 0], hasOffsets: true },
  Q3_K: { ...OF_16, levels: [2, 1, 4], factors: [4, 2, 32] },
  Q4_K: { ...OF_32, levels: [4, 0, 0], factors: [4, 2, 0], hasOffsets: true },
  Q5_K: { ...OF_32, levels: [4, 1, 0], factors: [4, 2, 0], hasOffsets: true },
  Q6_K: { ...OF_16, levels: [4, 2, 32], factors: [8, 0, 128] },
  IQ4_NL: { ...OF_32, levels: [4, 0, 128], table: IQ4_TABLE },
  IQ4_XS: { ...OF_32, levels: [4, 0, 128], factors: [8, 0, 32], table: IQ4_TABLE },
  MXFP4: { ...OF_32, scale: 'exponent', levels: [4, 0, 12], table: FP4_TABLE },
  INT4_128: { scale: 'float16', groupSize: 128, levels: [4, 0, 0], hasZeroPoints: true },
  INT4_64: { scale: 'float16', groupSize: 64, levels: [4, 0, 0], hasZeroPoints: true },
  INT6_64: { scale: 'float16', groupSize: 64, levels: [4, 2, 32] },
};

export const TILED_TYPES = Object.keys(LAYOUTS) as TiledType[];

/** The type that a node's attribute `format` names. */
export function tiledTypeOf(code: number): TiledType | undefined {
  return TILED_TYPES.find((type) => SOURCE_TYPES[type].code === code);
}

/** The bytes that one row has in each part of a block, in the parts' order. */
export function partsOf(
  type: TiledType,
): Record<'scale' | 'offset' | 'zeroPoint' | 'factors' | 'levels', number> {
  const { scale, levels, groupSize, factors, hasOffsets, hasZeroPoints } = LAYOUTS[type];
  const { weights } = SOURCE_TYPES[type];
  const bytesOf = (count: number, [low, high]: Packing = [0, 0, 0]): number =>
    (count * (low + high)) / 8;
  return {
    scale: scale === 'exponent' ? 1 : 2,
    offset: hasOffsets ? 2 : 0,
    zeroPoint: hasZeroPoints ? 1 / 2 : 0,
    factors: bytesOf((weights / groupSize) * (hasOffsets ? 2 : 1), factors),
    levels: bytesOf(weights, levels),
  };
}

/** The shape of a matrix's bytes: its tiles, their blocks, and a block's bytes. */
export function tiledShape(
  type: TiledType,
  rows: number,
  columns: number,
): [tiles: number, blocks: number, bytes: number] {
  return [
    Math.ceil(rows / TILE_ROWS),
    columns / SOURCE_TYPES[type].weights,
    TILE_ROWS * sum(Object.values(partsOf(type))),
  ];
}

/** The bits of a level in `MatMulNBits`. */
export function unpackedBits(type: TiledType): 4 | 8 {
  const { levels: [lowBits, highBits] = [], table } = LAYOUTS[type];
  return lowBits === 4 && highBits === 0 && !table ? 4 : 8;
}

interface Piece {
  readonly dtype: 'float32' | 'uint8';
  readonly shape: number[];
}

/**
 * A matrix as the runtime's operators take it: its scales, its levels, and any offsets or zero points.
 * Floats are only their scales. The rows that fill up the last tile are included.
 */
export function unpackedPieces(type: TiledType, rows: number, columns: number): Piece[] {
  const { levels, groupSize, hasOffsets, hasZeroPoints } = LAYOUTS[type];
  const [filled, groups] = [Math.ceil(rows / TILE_ROWS) * TILE_ROWS, columns / groupSize];
  const floats: Piece = { dtype: 'float32', shape: [filled, groups] };
  const bytes = (...row: number[]): Piece => ({ dtype: 'uint8', shape: [filled, ...row] });
  if (!levels) return [floats];
  const others = hasOffsets ? [floats] : hasZeroPoints ? [bytes(Math.ceil(groups / 2))] : [];
  return [floats, bytes(groups, (groupSize * unpackedBits(type)) / 8), ...others];
}

/**
 * Divides a stack into the runs that are stored and multiplied as one matrix: neighbours of one type.
 * A tensor that doesn't fill its last tile ends its run.
 */
export function runsOf<Tensor extends { shape: readonly number[]; type?: TiledType }>(
  stack: readonly Tensor[],
): Tensor[][] {
  const runs: Tensor[][] = [];
  for (const tensor of stack) {
    const run = runs.at(-1) ?? [];
    const last = run.at(-1);
    const isFull = !last?.type || (last.shape[0] ?? 0) % TILE_ROWS === 0;
    if (last && last.type === tensor.type && isFull) run.push(tensor);
    else runs.push([tensor]);
  }
  return runs;
}
