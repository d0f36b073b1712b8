// The arithmetic of quantising: which integers stand for which numbers, in each format.
import type { QdqFormat } from '../../../shared/qdq.ts';
import { bytesOf, DTYPES } from '../../../shared/tensor.ts';

export type Range = readonly [least: number, most: number];

const LEVELS = {
  uint8: [0, 255],
  int8: [-128, 127],
  uint16: [0, 65_535],
  int32: [-(2 ** 31), 2 ** 31 - 1],
} as const;

/** The level `n` stands for `(n - zeroPoint) * scale`. One grid serves a whole tensor: AMD's older NPUs take no other. */
export interface Grid {
  readonly dtype: keyof typeof LEVELS;
  readonly scale: number;
  readonly zeroPoint: number;
}

/** Qualcomm's compiler refuses a narrower range. */
const LEAST_SPAN = 1e-4;

export function rangeOf(values: Float32Array): Range {
  let [least, most] = [Infinity, -Infinity];
  for (const value of values) {
    least = Math.min(least, value);
    most = Math.max(most, value);
  }
  return [least, most];
}

/** Spreads the levels over a range, with one of them on zero. */
function asymmetricGrid(dtype: 'uint8' | 'uint16', range: Range): Grid {
  const least = Math.min(range[0], 0);
  const scale = Math.max(Math.max(range[1], 0) - least, LEAST_SPAN) / LEVELS[dtype][1];
  return { dtype, scale: Math.fround(scale), zeroPoint: Math.abs(Math.round(least / scale)) };
}

/** The least power of two with which 128 steps to each side cover a range. */
function coveringScale([least, most]: Range): number {
  return 2 ** Math.ceil(Math.log2(Math.max(-least, most, LEAST_SPAN) / 128));
}

export function activationGrid(format: QdqFormat, range: Range): Grid {
  return format === 'xint8'
    ? { dtype: 'uint8', scale: coveringScale(range), zeroPoint: 128 }
    : asymmetricGrid(format === 'a8w8' ? 'uint8' : 'uint16', range);
}

/** Unsigned but for xint8: a CPU without VNNI overflows in products with signed weights. */
export function weightGrid(format: QdqFormat, values: Float32Array): Grid {
  const range = rangeOf(values);
  if (format !== 'xint8') return asymmetricGrid('uint8', range);
  // Steps that are powers of two are coarse, so it often pays to cut the largest weights off.
  const tried = [1, 2, 4].map((divisor) => {
    const grid = { dtype: 'int8', scale: coveringScale(range) / divisor, zeroPoint: 0 } as const;
    const errors = roundingErrors(values, grid);
    return { grid, loss: errors.reduce((total, error) => total + error * error, 0) };
  });
  return tried.reduce((best, next) => (next.loss < best.loss ? next : best)).grid;
}

function levelOf(value: number, { dtype, scale, zeroPoint }: Grid): number {
  const [least, most] = LEVELS[dtype];
  return Math.min(Math.max(Math.round(value / scale) + zeroPoint, least), most);
}

/** What rounding adds to each value. */
export function roundingErrors(values: Float32Array, grid: Grid): Float32Array {
  return values.map((value) => (levelOf(value, grid) - grid.zeroPoint) * grid.scale - value);
}

/** The bytes of the values' levels. */
export function levelsOf(values: Float32Array, grid: Grid): Uint8Array {
  const levels = new DTYPES[grid.dtype].array(values.length);
  values.forEach((value, index) => (levels[index] = levelOf(value, grid)));
  return bytesOf(levels);
}
