// Every constant here was measured on the CPU provider. `npm run bench -- --only memory` checks them.
import { isKv, kvBytes, PREFILL_CHUNK_TOKENS, recurrentBytes } from '../../shared/decoder/state.ts';
import { sum } from '../../shared/lists.ts';
import { totalOf, type MemoryItems } from '../../shared/memory.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import {
  blobsOfBlocks,
  totalBytes,
  type Block,
  type Footprint,
  type GraphManifest,
  type LanguageManifest,
  type Manifest,
} from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';

/** Node, the runtime and the protocol take 90 MiB at first, and V8's young generation then grows. */
const RUNTIME_BYTES = 128 * MIB;
/** A node's kernel and its description. */
const NODE_BYTES = 2.5 * KIB;
/** How much of dead frames and logits V8 lets pile up before it collects them. */
const GARBAGE_BYTES = 64 * MIB;

/** How many hidden states' worth of activations a layer has at once, its wider MLP included. */
const LIVE_HIDDEN_STATES = 28;
/** Plain attention's scores grow with each chunk, and the runtime's arena keeps what they outgrow. */
const PLAIN_SCORE_COPIES = 7;
/** A copied cache passes through that arena too, and each step leaves a dead copy behind. */
const PASSING_CACHE_COPIES = 3;

/** A graph's free sizes can't be known before it runs. */
const MIN_GRAPH_WORKING_BYTES = 64 * MIB;
const LIVE_GRAPH_TENSORS = 14;
/** Few texts are longer. A worker that gets one asks the ledger for more. */
const USUAL_TEXT_TOKENS = 512;

/** What only running takes. */
interface Running {
  readonly cacheBytes: number;
  readonly workingBytes: number;
  readonly transportBytes: number;
}

export function estimateBytes(manifest: Manifest, part: Part): number {
  return totalOf(estimateItems(manifest, part));
}

/** The most memory that a worker needs for a part on the CPU, with all its slots full. */
export function estimateItems(manifest: Manifest, part: Part): MemoryItems {
  const blocks = blocksOf(manifest, part).map((block) => ({
    ...block,
    footprint: block.footprint ?? guessFootprint(manifest, block),
  }));
  const each = (fact: Exclude<keyof Footprint, 'mapped'>): number[] =>
    blocks.map(({ footprint }) => footprint[fact]);
  const mappedBytes = totalBytes(
    blobsOfBlocks(
      blocks.map((block) => ({
        ...block,
        weights: block.footprint.mapped.flatMap((index) => block.weights[index] ?? []),
      })),
    ),
  );
  // A graph is held as it arrived and as it was parsed, and the runtime copies what is inline.
  const graphBytes = 2 * totalBytes(blocks.map(({ graph }) => graph));
  const heldBytes = sum(each('packed_bytes')) + mappedBytes + graphBytes;
  const { cacheBytes, workingBytes, transportBytes } =
    manifest.kind === 'language'
      ? decoderRunning(manifest, part)
      : graphRunning(manifest, Math.max(0, ...each('tensor_bytes')));
  const runBytes = workingBytes + Math.max(0, ...each('unpacking_bytes'));
  // Loading ends before a run touches any of these, so only what it needs beyond them counts.
  const untouchedBytes = mappedBytes + cacheBytes + runBytes + transportBytes;
  return {
    // A peer wrote the footprints of a lent model, and could claim that it needs nothing.
    weights_bytes: Math.max(Math.ceil(heldBytes), totalBytes(blobsOfBlocks(blocks))),
    cache_bytes: cacheBytes,
    runtime_bytes: Math.ceil(RUNTIME_BYTES + NODE_BYTES * sum(each('nodes')) + runBytes),
    compile_bytes: Math.ceil(Math.max(0, Math.max(...each('loading_bytes')) - untouchedBytes)),
    transport_bytes: Math.ceil(transportBytes),
  };
}

/** For a block without one, as in the catalogue: that of the costliest format that it may have. */
function guessFootprint(manifest: Manifest, block: Block): Footprint {
  const isLanguage = manifest.kind === 'language';
  const isHalf = isLanguage && manifest.blocks.some(({ state }) => state[0]?.dtype === 'float16');
  // Layers have the rotary tables in common, and the embedding is only looked up.
  const other = isLanguage && manifest.blocks[manifest.blocks[1] === block ? 2 : 1];
  const isEmbedding = isLanguage && manifest.blocks.length > 1 && manifest.blocks[0] === block;
  const mapped = block.weights.flatMap(({ hash }, index) =>
    isEmbedding || (other && other.weights.some((weight) => weight.hash === hash)) ? index : [],
  );
  const packed = block.weights.filter((_, index) => !mapped.includes(index));
  const factor = isLanguage && !isHalf ? 1.4 : 2;
  return {
    nodes: block.graph.bytes / 128,
    packed_bytes: factor * totalBytes(packed),
    mapped,
    loading_bytes: packed.reduce((most, { bytes }) => Math.max(most, (isHalf ? 2 : 1) * bytes), 0),
    unpacking_bytes: 0,
    tensor_bytes: 0,
  };
}

function decoderRunning(manifest: LanguageManifest, part: Part): Running {
  const { hidden_size: hiddenSize, in_place: inPlace } = manifest;
  const state = blocksOf(manifest, part).flatMap((block) => block.state);
  const slotBytes = kvBytes(state, part.context);
  const tokens = manifest.takes_one_token ? 1 : Math.min(PREFILL_CHUNK_TOKENS, part.context);
  const chunkBytes = 4 * tokens * hiddenSize;
  const cache = state.find(isKv);
  const scoreBytes = cache ? 4 * tokens * Math.ceil(hiddenSize / cache.size) * part.context : 0;
  // Fused attention works through the scores in tiles, but only in float32.
  const fusedScoreCopies = cache?.dtype === 'float32' ? 0 : 2;
  const hasHead = part.end === manifest.blocks.length;
  const trimsLogits = manifest.feeds.some(({ role }) => role.startsWith('logits'));
  const rowBytes = hasHead ? 4 * manifest.vocabulary_size : 0;
  // The runtime's logits, and our copy of them.
  const logitBytes = 2 * rowBytes * Math.max(part.slots, trimsLogits ? 1 : tokens);
  const passingBytes = inPlace ? 0 : slotBytes;
  return {
    cacheBytes:
      slotBytes * part.slots +
      recurrentBytes(state, part.slots) +
      PASSING_CACHE_COPIES * passingBytes,
    workingBytes:
      (state.length > 0 ? LIVE_HIDDEN_STATES : 4) * chunkBytes +
      (inPlace ? fusedScoreCopies : PLAIN_SCORE_COPIES) * scoreBytes +
      logitBytes,
    // Small buffers die young, long before there are enough of them to reach the limit.
    transportBytes: Math.min(GARBAGE_BYTES, 32 * chunkBytes + 256 * rowBytes + 8 * passingBytes),
  };
}

function graphRunning(manifest: GraphManifest, unitBytes: number): Running {
  const limit = manifest.kind === 'graph' ? manifest.embedding?.max_tokens : undefined;
  const ids = manifest.inputs.find(({ name }) => name === 'input_ids');
  const takesText = ids !== undefined && typeof ids.shape?.[1] !== 'number';
  const tensorBytes = unitBytes * (takesText ? Math.min(limit ?? Infinity, USUAL_TEXT_TOKENS) : 1);
  return {
    cacheBytes: 0,
    workingBytes: Math.max(MIN_GRAPH_WORKING_BYTES, LIVE_GRAPH_TENSORS * tensorBytes),
    transportBytes: 4 * tensorBytes,
  };
}
