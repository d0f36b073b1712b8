// How many bits a matrix gets. Each choice was made by KL divergence and speed on SmolLM2.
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
