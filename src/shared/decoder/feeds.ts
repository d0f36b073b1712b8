import { tensorOf } from '../tensor-values.ts';
import { bytesOf, type Tensor } from '../tensor.ts';
import type { FeedInfo } from './layout.ts';

/**
 * The input that gives each token's row in LongRoPE's tables. A text of more than `after` tokens is a
 * long one, and its rows follow the `after` rows for short texts.
 */
export const rotaryRowsName = (after: number): string => `rotary_rows.${after}`;

/** The `after` in such a name, and 0 for any other input. */
export function longAfter(name: string): number {
  return Number(/^rotary_rows\.(\d{1,8})$/.exec(name)?.[1] ?? 0);
}

/** The position of a step's first token, as one of the graph's inputs counts it. */
export function positionFor(
  { name }: { name: string },
  { position, long }: { position: number; long?: boolean },
): number {
  return long ? position + longAfter(name) : position;
}

/** Makes one input for a run in which row `r` adds `length` tokens at `positions[r]`. */
export function makeFeed(
  feed: FeedInfo,
  positions: readonly number[],
  length: number,
  logitRows = 1,
): Tensor {
  const { name, dtype, role } = feed;
  const single = (value: number): Tensor =>
    tensorOf(name, dtype, new Array<number>(feed.rank).fill(1), [value]);
  switch (role) {
    case 'attention_mask':
      return attentionMask(feed, positions, length);
    case 'position_ids':
    case 'rotary_rows':
    case 'cache_position': {
      const ids = positions.flatMap((start) => Array.from({ length }, (_, index) => start + index));
      const shape = role === 'cache_position' ? [length] : [positions.length, length];
      return tensorOf(name, dtype, shape, ids);
    }
    case 'logits_to_keep':
      return single(logitRows);
    case 'logits_from':
      return single(-logitRows);
    // Fused attention learns from these two how long the text is. They are for one row.
    case 'last_position':
      return single(Math.max(...positions) + length - 1);
    case 'end':
      return single(Math.max(...positions) + length);
  }
}

function attentionMask(feed: FeedInfo, positions: readonly number[], length: number): Tensor {
  const { name, dtype } = feed;
  const width = Math.max(...positions) + length;
  const shape = [positions.length, width];
  // The mask grows with the sequence and is made for every token, so the usual type is filled
  // without a loop of ours.
  const mask = new BigInt64Array(positions.length * width);
  positions.forEach((position, row) => mask.fill(1n, row * width, row * width + position + length));
  return dtype === 'int64'
    ? { name, dtype, shape, data: bytesOf(mask) }
    : tensorOf(name, dtype, shape, mask);
}
