// How many bits a matrix gets. Each choice was made by KL divergence and speed on SmolLM2.
import type { Quantization } from '../../../shared/bridge.ts';

/** As `MatMulNBits` reads it. */
export interface Format {
  /** With 4, each group also has a zero point. */
  readonly bits: 4 | 8;
  /** How many neighbouring weights of a row share a scale. */
  readonly groupSize: number;
}

/** The formats of int4 that are stored in tiles, which have fewer bytes and are read faster. */
export const ROUNDED_TYPES = {
  INT4_128: { bits: 4, groupSize: 128 },
  INT4_64: { bits: 4, groupSize: 64 },
  INT6_64: { bits: 6, groupSize: 64 },
} as const;
export type RoundedType = keyof typeof ROUNDED_TYPES;

const SMALLEST_GROUP = 32;

/**
 * With int4, a matrix gets the first of its `types` whose groups fill its rows, or else the other settings.
 * Larger groups have fewer scales to read, and the CPU's kernels are faster with them.
 */
const PRECISIONS = {
  usual: { types: ['INT4_128', 'INT4_64'], bits: 4, largestGroup: 128, mayPad: true },
  /** For matrices that lose the most to large groups, such as query, key and value. */
  sensitive: { types: ['INT4_64'], bits: 4, largestGroup: 64, mayPad: true },
  high: { types: [], bits: 8, largestGroup: 128, mayPad: true },
  /** The embedding and the head. Looking a row up would return its padding, so they have none. */
  table: { types: ['INT6_64'], bits: 8, largestGroup: 128, mayPad: false },
} as const;
/** How much a matrix suffers from rounding. An `exact` one always stays float32. */
export type Precision = keyof typeof PRECISIONS | 'exact';

/** Undefined for a tensor that stays float32. */
export function formatOf(
  { shape, precision = 'exact' }: { shape: readonly number[]; precision?: Precision },
  quantization: Quantization,
): Format | RoundedType | undefined {
  const columns = shape.at(-1) ?? 0;
  const fits = shape.length >= 2 && columns % SMALLEST_GROUP === 0;
  if (quantization === 'none' || precision === 'exact' || !fits) return undefined;
  if (quantization === 'int8') return { bits: 8, groupSize: SMALLEST_GROUP };
  const { types, bits, largestGroup, mayPad } = PRECISIONS[precision];
  const type = types.find((one) => columns % ROUNDED_TYPES[one].groupSize === 0);
  if (type) return type;
  // A row's padding can take more bytes than its larger groups save.
  return [128, 64, SMALLEST_GROUP]
    .filter((size) => size <= largestGroup && (mayPad || columns % size === 0))
    .map((groupSize) => ({ bits, groupSize }))
    .reduce((best, format) => (bytesIn(columns, format) < bytesIn(columns, best) ? format : best));
}

/** Of one row: its levels, its float32 scales and its zero points. */
function bytesIn(columns: number, format: Format): number {
  const groupBytes = (format.groupSize * format.bits) / 8 + 4;
  return groupsIn(columns, format) * groupBytes + zeroPointBytesIn(columns, format);
}

/** A row's last group is filled up with zeros. */
export function groupsIn(columns: number, { groupSize }: Format): number {
  return Math.ceil(columns / groupSize);
}

/** Two zero points share a byte. */
export function zeroPointBytesIn(columns: number, format: Format): number {
  return format.bits === 4 ? Math.ceil(groupsIn(columns, format) / 2) : 0;
}
