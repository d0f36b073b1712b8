import { halfFromFloat, tensorOf } from '../tensor-values.ts';
import { bytesOf, type Tensor } from '../tensor.ts';
import { positionFor } from './feeds.ts';
import type { FixedFeed, FixedLayout } from './layout.ts';

/** What a mask adds to a score in float16. Even twice this value does not overflow. */
export const MASKED_IN_FLOAT16 = -32_000;
const MASKED = -1e30;

/** What a graph of fixed shapes is made for. */
export interface Frame {
  readonly tokens: number;
  readonly context: number;
  readonly writer: FixedLayout['cache_writer'];
  /** Whether attention stays fused, and extends the cache in place. */
  readonly inPlace?: boolean;
}

/** One run: `length` real tokens at `position`. Copies of the last one fill the frame. */
export interface Chunk extends Frame {
  readonly position: number;
  readonly length: number;
  readonly long?: boolean;
}

export function feedShape(role: FixedFeed['role'], { tokens, context, writer }: Frame): number[] {
  return {
    positions: [1, tokens],
    last_token: [1],
    bias: [1, 1, tokens, writer === 'graph' ? context : context + tokens],
    kept: [1, 1, context, 1],
    placement: [1, 1, context, tokens],
    order: [context],
    padded_mask: [1, context + tokens],
    length: [1],
    rows: [tokens],
    last_position: [1],
    end: [],
  }[role];
}

export function makeFixedFeed(feed: FixedFeed, chunk: Chunk): Tensor {
  const { name, dtype, role } = feed;
  const { position, length, tokens, context } = chunk;
  const shape = feedShape(role, chunk);
  const listing = (count: number, valueAt: (index: number) => number | boolean): Tensor => {
    const values = Array.from({ length: count }, (_, index) => Number(valueAt(index)));
    return tensorOf(name, dtype, shape, values);
  };
  switch (role) {
    case 'positions':
      return listing(tokens, (token) => positionFor(feed, chunk) + Math.min(token, length - 1));
    case 'last_token':
      return listing(1, () => length - 1);
    // These two take the padding off a chunk, and put it on again.
    case 'length':
      return listing(1, () => length);
    case 'rows':
      return listing(tokens, (token) => Math.min(token, length - 1));
    // Fused attention learns from these two how long the text is.
    case 'last_position':
      return listing(1, () => position + length - 1);
    case 'end':
      return listing(1, () => position + length);
    // Which of the cache's positions outlast the chunk.
    case 'kept':
      return listing(context, (index) => index < position);
    // These two show the cache as a text that is padded on the left.
    case 'order':
      return listing(context, (index) => Math.max(0, index - (context - position)));
    case 'padded_mask':
      return listing(context + tokens, (index) => index >= context - position);
    // A 1 where a real token goes to a position of the cache.
    case 'placement': {
      const { values, encode } = floats(feed, context * tokens);
      for (let token = 0; token < length; token++) {
        values[(position + token) * tokens + token] = encode(1);
      }
      return { name, dtype, shape, data: bytesOf(values) };
    }
    case 'bias':
      return { name, dtype, shape, data: attentionBias(feed, chunk, shape.at(-1) ?? 0) };
  }
}

/** These feeds are large and made for every run, so they are filled in their own type. */
function floats(
  { dtype }: FixedFeed,
  count: number,
): { values: Uint16Array | Float32Array; encode: (value: number) => number } {
  return dtype === 'float16'
    ? { values: new Uint16Array(count), encode: halfFromFloat }
    : { values: new Float32Array(count), encode: Number };
}

/** For each token, 0 at the keys that it sees. */
function attentionBias(feed: FixedFeed, chunk: Chunk, width: number): Uint8Array {
  const { position, length, tokens, context, writer } = chunk;
  const { values, encode } = floats(feed, tokens * width);
  values.fill(encode(feed.dtype === 'float16' ? MASKED_IN_FLOAT16 : MASKED));
  // Where the worker writes the cache, the graph sees the chunk's own keys after the whole cache.
  const own = writer === 'graph' ? position : context;
  for (let token = 0; token < tokens; token++) {
    const row = values.subarray(token * width, (token + 1) * width);
    const end = position + Math.min(token, length - 1) + 1;
    const start = Math.max(0, end - (feed.window ?? end));
    row.fill(0, start, position);
    row.fill(0, own + Math.max(0, start - position), own + end - position);
  }
  return bytesOf(values);
}
