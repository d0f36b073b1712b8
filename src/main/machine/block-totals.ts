// Adds up what the blocks of a part declare. A plan does this for thousands of parts, so each
// block's own figures are worked out once.
import {
  isKv,
  isRecurrent,
  kvBytes,
  recurrentBytes,
  windowCapacityOf,
  type RecurrentTensor,
} from '../../shared/decoder/state.ts';
import { greatest, least, sum } from '../../shared/lists.ts';
import {
  blobsOfBlocks,
  isDecoder,
  totalBytes,
  type BlobRef,
  type Block,
  type Footprint,
  type Manifest,
} from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';

/** The figures of one or more blocks that a worker's memory depends on. */
export class Totals {
  layers = 0;
  nodes = 0;
  /** The blocks' files, each counted once; and those of them that the runtime reads in place. */
  storedBytes = 0;
  mappedBytes = 0;
  /** What the runtime keeps of graphs and weights in memory of its own. */
  copiedBytes = 0;
  /** These three are the largest of any block's footprint. */
  loadingBytes = 0;
  unpackingBytes = 0;
  tensorBytes = 0;
  /** One token's keys and values, in the layers that attend to all tokens and in windowed ones. */
  wholeTokenBytes = 0;
  windowedTokenBytes = 0;
  /** How many tokens the windowed layers keep, if the context is longer. */
  windowCapacity = 0;
  /** The smallest of any keys, and whether any are narrower than float32. */
  headSize = Infinity;
  hasNarrowKeys = false;
  /** Recurrent state and its snapshots, for all slots. */
  recurrentBytes = 0;
}

interface BlockFigures extends Readonly<Totals> {
  readonly recurrent: readonly RecurrentTensor[];
  /** Files that other blocks have too, such as rotary tables. The totals leave these out. */
  readonly sharedFiles: readonly (BlobRef & { isMapped: boolean })[];
}

const known = new WeakMap<Manifest, Map<Block, BlockFigures>>();

export function totalsOf(manifest: Manifest, part: Part): Totals {
  const figures = known.get(manifest) ?? figuresOfBlocks(manifest);
  known.set(manifest, figures);
  const totals = new Totals();
  const [stored, mapped] = [new Map<string, number>(), new Map<string, number>()];
  for (const block of blocksOf(manifest, part)) {
    // The uncut copy of a graph is not among the manifest's blocks, and shares nothing.
    const own = figures.get(block) ?? figuresOf(manifest, block, () => false);
    totals.layers += own.layers;
    totals.nodes += own.nodes;
    totals.storedBytes += own.storedBytes;
    totals.mappedBytes += own.mappedBytes;
    totals.copiedBytes += own.copiedBytes;
    totals.loadingBytes = Math.max(totals.loadingBytes, own.loadingBytes);
    totals.unpackingBytes = Math.max(totals.unpackingBytes, own.unpackingBytes);
    totals.tensorBytes = Math.max(totals.tensorBytes, own.tensorBytes);
    totals.wholeTokenBytes += own.wholeTokenBytes;
    totals.windowedTokenBytes += own.windowedTokenBytes;
    totals.windowCapacity = Math.max(totals.windowCapacity, own.windowCapacity);
    totals.headSize = Math.min(totals.headSize, own.headSize);
    totals.hasNarrowKeys ||= own.hasNarrowKeys;
    if (own.recurrent.length > 0)
      totals.recurrentBytes += recurrentBytes(own.recurrent, part.slots);
    for (const { hash, bytes, isMapped } of own.sharedFiles) {
      stored.set(hash, bytes);
      if (isMapped) mapped.set(hash, bytes);
    }
  }
  totals.storedBytes += sum(stored.values());
  totals.mappedBytes += sum(mapped.values());
  return totals;
}

/** For each file of a model's blocks, how many of the blocks have it. */
export function usesOfFiles({ blocks }: Manifest): Map<string, number> {
  const uses = new Map<string, number>();
  for (const { hash } of blocks.flatMap((block) => blobsOfBlocks([block])))
    uses.set(hash, (uses.get(hash) ?? 0) + 1);
  return uses;
}

function figuresOfBlocks(manifest: Manifest): Map<Block, BlockFigures> {
  const uses = usesOfFiles(manifest);
  const isShared = ({ hash }: BlobRef): boolean => uses.get(hash) !== 1;
  return new Map(manifest.blocks.map((block) => [block, figuresOf(manifest, block, isShared)]));
}

function figuresOf(
  manifest: Manifest,
  block: Block,
  isShared: (file: BlobRef) => boolean,
): BlockFigures {
  const { graph, weights, state } = block;
  const footprint = block.footprint ?? guessFootprint(manifest, block, isShared);
  const mapped = new Set(footprint.mapped.map((index) => weights[index]?.hash));
  const files = blobsOfBlocks([block]).map((file) => ({
    ...file,
    isMapped: mapped.has(file.hash),
  }));
  const ownFiles = files.filter((file) => !isShared(file));
  const kv = state.filter(isKv);
  return {
    layers: block.layers,
    nodes: footprint.nodes,
    storedBytes: totalBytes(ownFiles),
    mappedBytes: totalBytes(ownFiles.filter(({ isMapped }) => isMapped)),
    // A graph is held as it arrived and as it was parsed, and the runtime copies what is inline.
    copiedBytes: footprint.packed_bytes + 2 * graph.bytes,
    loadingBytes: footprint.loading_bytes,
    unpackingBytes: footprint.unpacking_bytes,
    tensorBytes: footprint.tensor_bytes,
    wholeTokenBytes: kvBytes(kv, 1, 0),
    windowedTokenBytes: kvBytes(kv, 0, 1),
    windowCapacity: windowCapacityOf(kv, Infinity) ?? 0,
    headSize: least(kv.map(({ size }) => size)),
    hasNarrowKeys: kv.some(({ dtype }) => dtype !== 'float32'),
    recurrentBytes: 0,
    recurrent: state.filter(isRecurrent),
    sharedFiles: files.filter(isShared),
  };
}

/** For a block without a footprint, as in the catalogue: that of the costliest format that it may have. */
function guessFootprint(
  manifest: Manifest,
  block: Block,
  isShared: (file: BlobRef) => boolean,
): Footprint {
  // The embedding is only looked up, and so are the rotary tables that layers have in common.
  const isEmbedding = isDecoder(manifest) && block.layers === 0 && manifest.blocks[0] === block;
  const isMapped = (file: BlobRef): boolean => isEmbedding || (block.layers > 0 && isShared(file));
  const packed = block.weights.filter((file) => !isMapped(file));
  const isHalf = block.state[0]?.dtype === 'float16';
  return {
    nodes: block.graph.bytes / 128,
    packed_bytes: (isDecoder(manifest) && !isHalf ? 1.4 : 2) * totalBytes(packed),
    mapped: block.weights.flatMap((file, index) => (isMapped(file) ? index : [])),
    loading_bytes: (isHalf ? 2 : 1) * greatest([0, ...packed.map(({ bytes }) => bytes)]),
    unpacking_bytes: 0,
    tensor_bytes: 0,
  };
}
