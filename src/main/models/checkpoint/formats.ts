// Which tensor gets how many bits. Each choice was made by KL divergence and speed on SmolLM2.
import type { Quantization } from '../../../shared/bridge.ts';

export interface Format {
  /** With 4, each group also has a zero point. */
  readonly bits: 4 | 8;
  /** How many neighbouring weights of a row share a scale. */
  readonly groupSize: number;
}

/** All that decides how a checkpoint's tensors are stored. */
export interface Recipe {
  readonly quantization: Quantization;
  readonly layerCount: number;
}

const SMALLEST_GROUP = 32;
/** Beyond this share of a row, padding costs more time than the larger groups save. */
const MOST_PADDING = 1 / 8;

/** A row's last group is filled up with zeros. */
export function groupsIn(columns: number, { groupSize }: Format): number {
  return Math.ceil(columns / groupSize);
}

/** Two to a byte. */
export function zeroPointBytesIn(columns: number, format: Format): number {
  return format.bits === 4 ? Math.ceil(groupsIn(columns, format) / 2) : 0;
}

export function levelBytesIn(columns: number, format: Format): number {
  return (groupsIn(columns, format) * format.groupSize * format.bits) / 8;
}

/** Undefined for a tensor that stays float32. */
export function formatOf(
  name: string,
  shape: readonly number[],
  { quantization, layerCount }: Recipe,
): Format | undefined {
  const [, columns = 0] = shape;
  const fits = shape.length === 2 && columns > 0 && columns % SMALLEST_GROUP === 0;
  if (quantization === 'none' || !fits) return undefined;
  if (quantization === 'int8') return { bits: 8, groupSize: SMALLEST_GROUP };

  // The CPU's kernels read two floats for each group, so groups of 128 are a quarter faster than 32.
  const upTo = (largest: number, padding: number): number =>
    [128, 64].find(
      (size) => size <= largest && Math.ceil(columns / size) * size <= columns * (1 + padding),
    ) ?? SMALLEST_GROUP;
  // The errors of the head and of the last projection reach the logits with no layer left to average
  // them out. A lookup would return a row's padding, so the tables have none.
  if (!name.startsWith('layers.')) return { bits: 8, groupSize: upTo(128, 0) };
  if (name === `layers.${layerCount - 1}.mlp.down_proj.weight`)
    return { bits: 8, groupSize: upTo(128, MOST_PADDING) };
  // Query, key and value lose the most to large groups, and are few of the weights.
  const isSensitive = /\.[qkv]_proj\./.test(name);
  return { bits: 4, groupSize: upTo(isSensitive ? 64 : 128, MOST_PADDING) };
}
