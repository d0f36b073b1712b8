// What a language model needs on an accelerator, beside its weights. It follows the layout of
// models/lower/segments.ts. test/full/device-estimate.test.ts holds workers to it.
import { isKv, PREFILL_CHUNK_TOKENS, type KvTensor } from '../../shared/decoder/state.ts';
import { greatest, sum } from '../../shared/lists.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import { byteCount } from '../../shared/tensor.ts';
import { needsOf, type Needs, type Target } from '../models/lower/needs.ts';
import {
  bindsWeights,
  cacheLengthsOf,
  CHUNK_TOKENS,
  framesOf,
  halvesCache,
  isFixedOn,
  segmentsOf,
} from '../models/lower/segments.ts';
import type { Block, LanguageManifest } from '../models/manifest.ts';
import { blocksOf, type BlockRange, type Part } from '../models/part.ts';
import { fusedExpertBytes } from '../models/sources/footprint.ts';
import { totalsOf, type Totals } from './block-totals.ts';

/** For each stored node in each fixed graph: the plain operators that it becomes, and their kernels. */
const FIXED_NODE_BYTES = 24 * KIB;
/** A block with tiles counts the hundreds of nodes that could unpack them. A device gets about this many for each file. */
const NODES_FOR_TILES = 3;
/** Plain attention holds its scores as they are multiplied, masked and normalised. */
const SCORE_COPIES = 7;
/** It also holds a layer's cache joined with the chunk, widened and transposed. */
const LAYER_CACHE_COPIES = 3;
/** A growing buffer passes through the worker as it was and as it will be, and the runtime copies both. */
const GROWING_COPIES = 4;

/**
 * What a graph for Intel's NPU takes for its code and activations, with copies of one layer's keys in
 * float32. By their compiled files, the four for four layers of Qwen3-1.7B take 158 MiB together.
 */
const SCRATCH = { bytes: 14 * MIB, cacheCopies: 1.2 };

/** Fused attention's scores grow with the text, and WebGPU's pool keeps the outgrown buffers. */
const POOLED_SCORE_COPIES = 4;
/** How many freed buffers that pool keeps of a size up to each of these (the runtime's buffer_manager.cc). */
const POOL_LIMITS = [
  [MIB, 50],
  [2 * MIB, 30],
  [4 * MIB, 20],
  [16 * MIB, 10],
  [32 * MIB, 22],
  [Infinity, 6],
] as const;

export interface DeviceNeeds {
  /** For one slot at the full context. */
  readonly slotBytes: number;
  /** What the device holds of keys and values beside the slots'. */
  readonly spareBytes: number;
  /** The rotary tables that segments hold a copy of each. */
  readonly tableBytes: number;
  /** How much larger the experts are than in their files. */
  readonly expertBytes: number;
  /** The graphs themselves, and what attention holds in a run. */
  readonly workingBytes: number;
  /** The most weights that the device's provider works on at once as it loads. */
  readonly compiledBytes: number;
}

function cachesOf(manifest: LanguageManifest, range: BlockRange): KvTensor[] {
  return blocksOf(manifest, range).flatMap(({ state }) => state.filter(isKv));
}

function deviceNodesOf({ footprint, weights }: Block): number {
  return footprint?.for_kernels ? NODES_FOR_TILES * weights.length : (footprint?.nodes ?? 0);
}

function tokenBytesOf({ dtype, heads, size }: KvTensor, isHalved: boolean): number {
  return byteCount(isHalved && dtype === 'float32' ? 'float16' : dtype, [heads, size]);
}

/** WebGPU's pool rounds a buffer up to at most a power of two. */
function pooledSize(bytes: number): number {
  return 2 ** Math.ceil(Math.log2(bytes));
}

/** What one token's keys and values take on a device. */
export function cacheTokenBytes(manifest: LanguageManifest, part: Part, device: Target): number {
  const needs = needsOf(device);
  const isHalved = halvesCache(manifest, needs);
  const bytes = cachesOf(manifest, part).map((tensor) => tokenBytesOf(tensor, isHalved));
  if (isFixedOn(manifest, needs)) return sum(bytes);
  return Math.ceil(sum(bytes.map((one) => pooledSize(one * part.context))) / part.context);
}

export function deviceNeedsOf(
  manifest: LanguageManifest,
  part: Part,
  totals: Totals,
  device: Target,
): DeviceNeeds {
  const { context } = part;
  const needs = needsOf(device);
  const caches = cachesOf(manifest, part);
  const slotBytes = context * cacheTokenBytes(manifest, part, device);
  const bufferBytes = context * greatest([0, ...caches.map((one) => tokenBytesOf(one, false))]);
  // A stage without keys has no scores, since its head size is infinite.
  const rowScoreBytes = 4 * Math.ceil(manifest.hidden_size / totals.headSize) * context;
  if (!isFixedOn(manifest, needs)) {
    const heldBytes = caches.map((one) => tokenBytesOf(one, halvesCache(manifest, needs)));
    const pooledBytes = cacheLengthsOf(context, needs).map((length) => {
      const bytes = pooledSize(length * greatest([0, ...heldBytes]));
      const [, most = 0] = POOL_LIMITS.find(([size]) => bytes <= size) ?? [];
      return bytes * Math.min(most, caches.length * part.slots);
    });
    return {
      slotBytes,
      spareBytes: sum(pooledBytes),
      tableBytes: 0,
      expertBytes: sum(
        blocksOf(manifest, part).map((one) => fusedExpertBytes(one) - (one.experts?.bytes ?? 0)),
      ),
      workingBytes:
        GROWING_COPIES * bufferBytes +
        POOLED_SCORE_COPIES * Math.min(PREFILL_CHUNK_TOKENS, context) * rowScoreBytes,
      // Experts are uploaded a whole stack at a time, from their file and through a second buffer.
      compiledBytes: greatest([
        totals.loadingBytes,
        ...blocksOf(manifest, part).map(fusedExpertBytes),
      ]),
    };
  }
  const segments = segmentsOf(manifest, part, needs)
    .filter(({ isOnCpu }) => !isOnCpu)
    .map((range) => ({
      totals: totalsOf(manifest, { ...part, ...range }, false),
      nodes: sum(blocksOf(manifest, range).map(deviceNodesOf)),
      frames: framesOf(manifest, range, context, needs),
      tokenBytes: cacheTokenBytes(manifest, { ...part, ...range }, device),
    }));
  const largest = (sizeOf: (segment: (typeof segments)[number]) => number): number =>
    greatest([0, ...segments.map(sizeOf)]);
  // A graph that writes the cache needs one segment's spare buffers, in each length.
  const spareTokens = needs.cacheWriter === 'graph' ? sum(cacheLengthsOf(context, needs)) : 0;
  const rotaryBytes = sum(
    segments.map(
      ({ totals: own, frames }) => own.rotaryBytes * tableCopiesOf(needs, frames.length),
    ),
  );
  // Intel's compiler gives each graph memory of its own, where others reuse what one run needs.
  const scratchOf = ({ length }: { length: number }): number =>
    SCRATCH.bytes + (SCRATCH.cacheCopies * bufferBytes * length) / context;
  const attentionBytes = needs.matrixForm
    ? GROWING_COPIES * bufferBytes + sum(segments.flatMap(({ frames }) => frames.map(scratchOf)))
    : SCORE_COPIES * CHUNK_TOKENS * rowScoreBytes +
      Math.max(2 * LAYER_CACHE_COPIES, GROWING_COPIES) * bufferBytes;
  return {
    slotBytes,
    spareBytes: bufferBytes + spareTokens * largest(({ tokenBytes }) => tokenBytes),
    tableBytes: Math.ceil((rotaryBytes * context) / manifest.context_limit),
    expertBytes: 0,
    workingBytes:
      FIXED_NODE_BYTES * sum(segments.map((one) => one.frames.length * one.nodes)) + attentionBytes,
    compiledBytes: largest((one) => weightBytesOf(one.totals)),
  };
}

/** A GPU's graphs share the tables. On Intel's NPU each has its own, in float16. */
function tableCopiesOf(needs: Needs, graphs: number): number {
  if (bindsWeights(needs)) return 0;
  return needs.matrixForm ? graphs / 2 : 1;
}

/** A peer wrote the footprints of a lent model, and could claim that it needs nothing. */
export function weightBytesOf({ copiedBytes, mappedBytes, storedBytes }: Totals): number {
  return Math.ceil(Math.max(copiedBytes + mappedBytes, storedBytes));
}
