import { sum } from '../../shared/lists.ts';
import { totalOf, type MemoryItems } from '../../shared/memory.ts';
import { MIB } from '../../shared/sizes.ts';
import { byteCount } from '../../shared/tensor.ts';
import { blobsOfBlocks, totalBytes, type Manifest } from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';

/** The most tokens of a prompt that one step takes. It bounds a stage's working memory. */
export const PREFILL_CHUNK_TOKENS = 256;

/** Node, the runtime and the protocol, with nothing loaded. */
const RUNTIME_BYTES = 128 * MIB;
/** A graph's activations can't be known before it runs. */
const GRAPH_WORKING_BYTES = 64 * MIB;
/** How many hidden states' worth of activations a layer has at once, its wider MLP included. */
const LIVE_HIDDEN_STATES = 32;

export function estimateBytes(manifest: Manifest, part: Part): number {
  return totalOf(estimateItems(manifest, part));
}

/** The memory that a worker needs for a part on the CPU, with all its slots full. */
export function estimateItems(manifest: Manifest, part: Part): MemoryItems {
  const blocks = blocksOf(manifest, part);
  const blobs = blobsOfBlocks(blocks);
  const weightBytes = totalBytes(blobs);
  if (manifest.kind !== 'language') {
    // Weights are mapped, and the runtime may keep a rearranged copy of any of them.
    return {
      weights_bytes: weightBytes,
      cache_bytes: 0,
      runtime_bytes: RUNTIME_BYTES + GRAPH_WORKING_BYTES,
      compile_bytes: weightBytes,
      transport_bytes: 0,
    };
  }
  // Each weight is unmapped once it is packed, so only the largest is ever held twice.
  const packingBytes = blobs.reduce((largest, { bytes }) => Math.max(largest, bytes), 0);
  const caches = blocks.flatMap((block) => block.caches);
  const slotBytes = sum(
    caches.map(({ dtype, heads, size }) => byteCount(dtype, [heads, part.context, size])),
  );
  // A copied cache is held by the runtime and on its way out too.
  const cacheBytes = slotBytes * (part.slots + (manifest.in_place ? 0 : 2));
  const tokens = Math.min(PREFILL_CHUNK_TOKENS, part.context);
  const queryHeads = caches[0] ? Math.ceil(manifest.hidden_size / caches[0].size) : 0;
  const workingBytes =
    4 * tokens * (LIVE_HIDDEN_STATES * manifest.hidden_size + queryHeads * part.context);
  return {
    weights_bytes: weightBytes,
    cache_bytes: cacheBytes,
    runtime_bytes: RUNTIME_BYTES + workingBytes,
    compile_bytes: packingBytes,
    transport_bytes: 0,
  };
}
