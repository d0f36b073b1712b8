// How many bits a matrix gets, and how it is rounded to them. Each choice was made by KL divergence
// and speed on SmolLM2.
import type { Quantization } from '../../../shared/bridge.ts';

export interface Format {
  /** With 4, each group also has a zero point. */
  readonly bits: 4 | 8;
  /** How many neighbouring weights of a row share a scale. */
  readonly groupSize: number;
}

const SMALLEST_GROUP = 32;
/** Beyond this share of a row, padding costs more time than the larger groups save. */
const MOST_PADDING = 1 / 8;

/** With int4. The CPU's kernels read two floats for each group, so 128 is a quarter faster than 32. */
const PRECISIONS = {
  usual: { bits: 4, largestGroup: 128, padding: MOST_PADDING },
  /** For matrices that lose the most to large groups, such as query, key and value. */
  sensitive: { bits: 4, largestGroup: 64, padding: MOST_PADDING },
  high: { bits: 8, largestGroup: 128, padding: MOST_PADDING },
  /** The embedding and the head. Looking a row up would return its padding, so they have none. */
  table: { bits: 8, largestGroup: 128, padding: 0 },
} as const;
/** How much a matrix suffers from rounding. An `exact` one always stays float32. */
export type Precision = keyof typeof PRECISIONS | 'exact';

/** Undefined for a tensor that stays float32. */
export function formatOf(
  { shape, precision = 'exact' }: { shape: readonly number[]; precision?: Precision },
  quantization: Quantization,
): Format | undefined {
  const [, columns = 0] = shape;
  const fits = shape.length === 2 && columns % SMALLEST_GROUP === 0;
  if (quantization === 'none' || precision === 'exact' || !fits) return undefined;
  if (quantization === 'int8') return { bits: 8, groupSize: SMALLEST_GROUP };
  const { bits, largestGroup, padding } = PRECISIONS[precision];
  const groupSize = [128, 64].find(
    (size) => size <= largestGroup && Math.ceil(columns / size) * size <= columns * (1 + padding),
  );
  return { bits, groupSize: groupSize ?? SMALLEST_GROUP };
}

/** A row's last group is filled up with zeros. */
export function groupsIn(columns: number, { groupSize }: Format): number {
  return Math.ceil(columns / groupSize);
}

/** Two zero points share a byte. */
export function zeroPointBytesIn(columns: number, format: Format): number {
  return format.bits === 4 ? Math.ceil(groupsIn(columns, format) / 2) : 0;
}

/** Rows in the layout of `MatMulNBits`: a weight is its group's scale × (its level − the zero point). */
export interface Quantized {
  readonly levels: Uint8Array;
  readonly scales: Float32Array;
  /** Empty with 8 bits, whose zero point is always 128. */
  readonly zeroPoints: Uint8Array;
}

const TOP_LEVEL = 15;

/**
 * By how many levels a group's range may overshoot the sixteen that there are. Clipping its extremes
 * gives all its other weights finer steps. Trying sixteen candidates was no better than these four.
 */
const OVERSHOOTS = [0, 0.5, 1, 1.5];

/** Quantises whole rows. With 4 bits, `importance` says how much each column's squared error counts. */
export function quantize(
  weights: Float32Array,
  columns: number,
  format: Format,
  importance: Float32Array = new Float32Array(columns).fill(1),
): Quantized {
  const { bits, groupSize } = format;
  const rows = weights.length / columns;
  const groups = groupsIn(columns, format);
  const zeroPointBytes = zeroPointBytesIn(columns, format);
  const levels = new Uint8Array((rows * groups * groupSize * bits) / 8);
  const scales = new Float32Array(rows * groups);
  const zeroPoints = new Uint8Array(rows * zeroPointBytes);
  for (let row = 0; row < rows; row++) {
    for (let group = 0; group < groups; group++) {
      const column = group * groupSize;
      const start = row * columns + column;
      const end = start + Math.min(groupSize, columns - column);
      const index = row * groups + group;
      const offset = (index * groupSize * bits) / 8;
      if (bits === 8) {
        levels.fill(128, offset + end - start, offset + groupSize);
        scales[index] = roundToBytes(weights, start, end, levels, offset);
        continue;
      }
      const grid = searchGrid(weights, start, end, importance, column);
      roundToNibbles(weights, start, end, grid, levels, offset);
      levels.fill(0x11 * grid.zero, offset + (end - start) / 2, offset + groupSize / 2);
      scales[index] = grid.scale;
      const byte = row * zeroPointBytes + (group >> 1);
      zeroPoints[byte] = (zeroPoints[byte] ?? 0) | (grid.zero << (4 * (group & 1)));
    }
  }
  return { levels, scales, zeroPoints };
}

/**
 * Returns the group's scale. Its sign puts the weight of the largest magnitude on the level -128,
 * which would otherwise go unused, since the highest level is 127.
 */
function roundToBytes(
  weights: Float32Array,
  start: number,
  end: number,
  levels: Uint8Array,
  offset: number,
): number {
  let extreme = 0;
  for (let index = start; index < end; index++) {
    const weight = weights[index] ?? 0;
    if (Math.abs(weight) > Math.abs(extreme)) extreme = weight;
  }
  const inverse = extreme === 0 ? 0 : -128 / extreme;
  for (let index = start; index < end; index++) {
    levels[offset + index - start] = Math.min(((weights[index] ?? 0) * inverse + 128.5) | 0, 255);
  }
  return extreme / -128;
}

interface Grid {
  readonly scale: number;
  readonly zero: number;
}

function levelOf(position: number): number {
  return Math.min(Math.max(position | 0, 0), TOP_LEVEL);
}

/** Rounds to each candidate grid, fits the scale to those levels by least squares, and takes the best. */
function searchGrid(
  weights: Float32Array,
  start: number,
  end: number,
  importance: Float32Array,
  column: number,
): Grid {
  let least = 0;
  let most = 0;
  for (let index = start; index < end; index++) {
    const weight = weights[index] ?? 0;
    if (weight < least) least = weight;
    if (weight > most) most = weight;
  }
  let best: Grid = { scale: 0, zero: 0 };
  if (least === most) return best;
  let mostExplained = 0;
  for (const overshoot of OVERSHOOTS) {
    const inverse = (TOP_LEVEL + overshoot) / (most - least);
    const zero = levelOf((TOP_LEVEL + 1 - (most + least) * inverse) / 2);
    const shift = zero + 0.5;
    let products = 0;
    let squares = 0;
    for (let index = start; index < end; index++) {
      const weight = weights[index] ?? 0;
      const steps = levelOf(weight * inverse + shift) - zero;
      const weighted = steps * (importance[column + index - start] ?? 0);
      products += weighted * weight;
      squares += weighted * steps;
    }
    // The error that remains is the weights' own sum of squares, less this.
    const explained = (products * products) / squares;
    if (explained > mostExplained) {
      mostExplained = explained;
      best = { scale: products / squares, zero };
    }
  }
  return best;
}

function roundToNibbles(
  weights: Float32Array,
  start: number,
  end: number,
  { scale, zero }: Grid,
  levels: Uint8Array,
  offset: number,
): void {
  const inverse = scale === 0 ? 0 : 1 / scale;
  const shift = zero + 0.5;
  for (let index = start; index < end; index += 2) {
    const first = levelOf((weights[index] ?? 0) * inverse + shift);
    const second = levelOf((weights[index + 1] ?? 0) * inverse + shift);
    levels[offset + ((index - start) >> 1)] = first | (second << 4);
  }
}
