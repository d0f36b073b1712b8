// What a block of a language model remembers from one token to the next, and how much memory that takes.
import { z } from 'zod';
import { sum } from '../lists.ts';
import { byteCount, dtypeSchema, MAX_RANK, type Dtype } from '../tensor.ts';

/** The most tokens of a prompt that one step takes. It bounds a stage's working memory. */
export const PREFILL_CHUNK_TOKENS = 256;
/** Of one picture. Where its tokens see each other, they make one step, which may be longer than a chunk. */
export const MOST_PICTURE_TOKENS = 4096;

/** The graph reads a state tensor as the input `past`, and writes its next value as `present`. */
const ports = { past: z.string(), present: z.string(), dtype: dtypeSchema };

/** Attention's keys or values, `[batch, heads, positions, size]`. They can be cut back to any position. */
const kvSchema = z.object({
  kind: z.literal('kv').default('kv'),
  ...ports,
  heads: z.int().positive(),
  size: z.int().positive(),
  /** How many positions a token attends to, itself included, if not all. */
  window: z.int().positive().optional(),
  /** With a window: the most tokens of a step, if a picture can have more than a chunk. */
  longest_step: z.int().positive().max(MOST_PICTURE_TOKENS).optional(),
  /** If several layers keep the very same: the `past` of the first. Our kernels keep one copy for all. */
  shared: z.string().optional(),
});
export type KvTensor = z.infer<typeof kvSchema>;

/** Is equal for the tensors that may share their pages. */
export function contentsKeyOf({ shared, past, heads, size, window }: KvTensor): string {
  return [shared ?? past, heads, size, window].join();
}

/** A summary of all tokens so far, `[batch, ...shape]`. It can't be cut back, only restored. */
const recurrentSchema = z.object({
  kind: z.literal('recurrent'),
  ...ports,
  shape: z.array(z.int().positive()).max(MAX_RANK - 1),
});
export type RecurrentTensor = z.infer<typeof recurrentSchema>;

/** The input from which a block computes its static state: what the model's encoder has made of a recording. */
export const ENCODED = 'encoder_hidden_states';

/**
 * Cross-attention's keys or values, `[batch, heads, positions, size]`. The graph computes `present` from `ENCODED`,
 * which is `[batch, ...source]`. The worker keeps that as `past`, and gives `ENCODED` no rows in all other runs.
 */
const staticSchema = recurrentSchema.extend({
  kind: z.literal('static'),
  shape: z.tuple([kvSchema.shape.heads, z.int().positive(), kvSchema.shape.size]),
  source: recurrentSchema.shape.shape,
});
export type StaticTensor = z.infer<typeof staticSchema>;

export const stateTensorSchema = z.union([kvSchema, recurrentSchema, staticSchema]);
export type StateTensor = z.infer<typeof stateTensorSchema>;

export const isKv = (tensor: StateTensor): tensor is KvTensor => tensor.kind === 'kv';
export const isRecurrent = (tensor: StateTensor): tensor is RecurrentTensor =>
  tensor.kind === 'recurrent';
export const isStatic = (tensor: StateTensor): tensor is StaticTensor => tensor.kind === 'static';
export const isWindowed = (tensor: StateTensor): boolean => isKv(tensor) && !!tensor.window;

/** The type and shape of `ENCODED` in a sequence's first step. Undefined if none of the state is static. */
export function encodedOf(
  state: readonly StateTensor[],
): { name: string; dtype: Dtype; shape: number[] } | undefined {
  const tensor = state.find(isStatic);
  return tensor && { name: ENCODED, dtype: tensor.dtype, shape: [1, ...tensor.source] };
}

/** The bytes of one sequence's static state. */
export function staticBytes(state: readonly StateTensor[]): number {
  return sum(state.filter(isStatic).map(({ dtype, shape }) => byteCount(dtype, shape)));
}

/** Snapshots are kept after a conversation's first turn and after its latest two. */
export const TURN_SNAPSHOTS = 3;
/**
 * A slot has its current recurrent state, the one from before its last step, one from the end of its
 * prompt, and those of turns. A batch copies its rows into one tensor, and gets another back.
 */
const RECURRENT_COPIES = { perSlot: 3 + TURN_SNAPSHOTS, perBatchRow: 2, spare: 2 };

/** The inputs through which the worker tells windowed attention where in its buffer a step goes. */
export const WINDOW_INPUTS = {
  lastIndexes: 'stagecoach.window_last_indexes',
  length: 'stagecoach.window_length',
  positions: 'stagecoach.window_positions',
} as const;

export function longestStepOf(caches: readonly Pick<KvTensor, 'longest_step'>[]): number {
  return Math.max(PREFILL_CHUNK_TOKENS, ...caches.map(({ longest_step: tokens = 0 }) => tokens));
}

/**
 * How many positions a stage keeps of its windowed keys and values: the widest window, plus the longest
 * step. Undefined if it has none, or if that would be no less than the context.
 */
export function windowCapacityOf(
  state: readonly StateTensor[],
  context: number,
): number | undefined {
  const windows = state.filter(isKv).flatMap(({ window }) => window ?? []);
  const capacity = Math.max(...windows) + longestStepOf(state.filter(isKv));
  return windows.length > 0 && capacity < context ? capacity : undefined;
}

/** One layer's keys and values as our own attention keeps them: float16, in pages. */
export const pagedCacheSchema = kvSchema
  .pick({ heads: true, size: true, window: true, longest_step: true })
  .extend({
    name: z.string(),
    /** The `past` of the keys and of the values that it stands for, for each layer that uses it. */
    holds: z.array(z.tuple([z.string(), z.string()])).optional(),
  });
export type PagedCache = z.infer<typeof pagedCacheSchema>;

/** A recurrent tensor as our own operators keep it: float32, in the pool with this name. */
export const pooledTensorSchema = recurrentSchema
  .pick({ past: true, shape: true })
  .extend({ name: z.string() });
export type PooledTensor = z.infer<typeof pooledTensorSchema>;

/** As in native/kernels.h. */
export const PAGE_TOKENS = 64;
/** A windowed layer keeps at least this many tokens before its window, for going back. */
export const REWIND_TOKENS = PREFILL_CHUNK_TOKENS / 2;

/** Keys and values together. Each head is filled up to a multiple of 16. */
export function pageBytesOf({ heads, size }: Pick<KvTensor, 'heads' | 'size'>): number {
  return byteCount('float16', [2, heads, PAGE_TOKENS, 16 * Math.ceil(size / 16)]);
}

/** The static state that our own attention keeps: for each layer, a cache with the same pages for every slot. */
export const pagedStaticSchema = staticSchema.pick({ source: true }).extend({
  positions: z.int().positive(),
  caches: z.array(pagedCacheSchema),
});
export type PagedStatic = z.infer<typeof pagedStaticSchema>;

/** The bytes of one sequence's static state in pages. A page holds keys and values, and a block lists each. */
export function pagedStaticBytes(state: readonly StateTensor[]): number {
  return sum(
    state
      .filter(isStatic)
      .map(
        ({ shape: [heads, positions, size] }) =>
          (mostPagesOf(positions) * pageBytesOf({ heads, size })) / 2,
      ),
  );
}

/** The most pages that one sequence holds. A window may start and end in the middle of a page. */
export function mostPagesOf(
  context: number,
  window = Infinity,
  longestStep = PREFILL_CHUNK_TOKENS,
): number {
  const held = window + REWIND_TOKENS + longestStep + PAGE_TOKENS;
  return Math.ceil(Math.min(context, held) / PAGE_TOKENS);
}

/** The bytes of one sequence's keys and values. Without `windowCapacity`, all fill the context. */
export function kvBytes(
  state: readonly StateTensor[],
  context: number,
  windowCapacity = context,
): number {
  return sum(
    state
      .filter(isKv)
      .map(({ dtype, heads, size, window }) =>
        byteCount(dtype, [heads, window ? windowCapacity : context, size]),
      ),
  );
}

/** The bytes of a stage's recurrent state and of its snapshots, with every slot in use. */
export function recurrentBytes(state: readonly StateTensor[], slots: number): number {
  const { perSlot, perBatchRow, spare } = RECURRENT_COPIES;
  const copies = slots * (perSlot + (slots > 1 ? perBatchRow : 0)) + spare;
  return copies * sum(state.filter(isRecurrent).map(({ dtype, shape }) => byteCount(dtype, shape)));
}

/** Our own operators copy nothing for a batch. They need the zeros, and for each slot the next version too. */
export function mostPooledCopiesOf(slots: number): number {
  return 1 + slots * (RECURRENT_COPIES.perSlot + 1);
}
