// Adds up what the blocks of a part declare. A plan does this for thousands of parts, so each
// block's own figures are worked out once.
import {
  contentsKeyOf,
  isKv,
  isRecurrent,
  kvBytes,
  longestStepOf,
  mostPagesOf,
  pageBytesOf,
  pagedStaticBytes,
  PAGE_TOKENS,
  recurrentBytes,
  staticBytes,
  windowCapacityOf,
  type KvTensor,
  type RecurrentTensor,
} from '../../shared/decoder/state.ts';
import { least, sum, uniqueBy } from '../../shared/lists.ts';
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
import { footprintWithKernels } from '../models/quantized-blocks.ts';

/** The figures of one or more blocks that a worker's memory depends on. */
export class Totals {
  layers = 0;
  nodes = 0;
  /** The blocks' files, each counted once; and those of them that the runtime reads in place. */
  storedBytes = 0;
  mappedBytes = 0;
  /** Of the mapped files, the rotary tables. */
  rotaryBytes = 0;
  /** What the runtime keeps of graphs and weights in memory of its own. */
  copiedBytes = 0;
  /** Each of these three is the largest that any block's footprint gives. */
  loadingBytes = 0;
  unpackingBytes = 0;
  tensorBytes = 0;
  /** One token's keys and values, in the layers that attend to all tokens and in windowed ones. */
  wholeTokenBytes = 0;
  windowedTokenBytes = 0;
  /** How many tokens the windowed layers keep, if the context is longer. */
  windowCapacity = 0;
  /** The smallest size of an attention head, and whether any keys have a smaller type than float32. */
  headSize = Infinity;
  hasNarrowKeys = false;
  /** Whether keys and values are kept in pages, as our kernels keep them. */
  hasPages = false;
  /** One sequence's static state. */
  staticBytes = 0;
  /** Recurrent state and its snapshots, for all slots. */
  recurrentBytes = 0;
}

/** One block's totals, without what depends on the number of slots or on the other blocks. */
interface BlockFigures extends Readonly<Omit<Totals, 'recurrentBytes' | 'rotaryBytes'>> {
  readonly recurrent: readonly RecurrentTensor[];
  /** Files that other blocks have too, such as rotary tables. A stage holds each only once. */
  readonly sharedFiles: readonly (BlobRef & { isMapped: boolean })[];
  /** Keys and values whose pages other blocks use too. The token bytes above leave them out. */
  readonly sharedPages: readonly KvTensor[];
}

/** Each block's figures, with the runtime's kernels and with ours. */
const known = {
  runtime: new WeakMap<Manifest, Map<Block, BlockFigures>>(),
  kernels: new WeakMap<Manifest, Map<Block, BlockFigures>>(),
};

export function totalsOf(manifest: Manifest, part: Part, hasKernels: boolean): Totals {
  const remembered = hasKernels ? known.kernels : known.runtime;
  const figures = remembered.get(manifest) ?? figuresOfBlocks(manifest, hasKernels);
  remembered.set(manifest, figures);
  const totals = new Totals();
  const [stored, mapped] = [new Map<string, number>(), new Map<string, number>()];
  const rotary = new Map<string, number>();
  const sharedPages: KvTensor[] = [];
  for (const block of blocksOf(manifest, part)) {
    // The uncut copy of a graph is not among the manifest's blocks, and shares nothing.
    const own = figures.get(block) ?? figuresOf(block, () => false);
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
    totals.staticBytes += own.staticBytes;
    totals.windowCapacity = Math.max(totals.windowCapacity, own.windowCapacity);
    totals.headSize = Math.min(totals.headSize, own.headSize);
    totals.hasNarrowKeys ||= own.hasNarrowKeys;
    totals.hasPages ||= own.hasPages;
    sharedPages.push(...own.sharedPages);
    if (own.recurrent.length > 0)
      totals.recurrentBytes += recurrentBytes(own.recurrent, part.slots);
    for (const { hash, bytes, isMapped } of own.sharedFiles) {
      stored.set(hash, bytes);
      if (isMapped) mapped.set(hash, bytes);
      if (isMapped && isRotaryTable(manifest, block, bytes)) rotary.set(hash, bytes);
    }
  }
  for (const tensor of uniqueBy(sharedPages, contentsKeyOf))
    totals[tensor.window ? 'windowedTokenBytes' : 'wholeTokenBytes'] += pagedTokenBytes(tensor);
  totals.storedBytes += sum(stored.values());
  totals.mappedBytes += sum(mapped.values());
  totals.rotaryBytes = sum(rotary.values());
  return totals;
}

/**
 * Of the files that layers share, only such a table has a float for each position and pair of a head.
 * One of float16 doesn't count, since it is widened as a whole.
 */
function isRotaryTable(manifest: Manifest, { state }: Block, bytes: number): boolean {
  if (!isDecoder(manifest)) return false;
  const pairs = bytes / (4 * manifest.context_limit);
  return (
    Number.isInteger(pairs) &&
    state.some((one) => isKv(one) && one.dtype === 'float32' && 2 * pairs <= one.size)
  );
}

/** For each file of a model's blocks, how many of the blocks have it. */
export function usesOfFiles({ blocks }: Manifest): Map<string, number> {
  const uses = new Map<string, number>();
  for (const { hash } of blocks.flatMap((block) => blobsOfBlocks([block])))
    uses.set(hash, (uses.get(hash) ?? 0) + 1);
  return uses;
}

function figuresOfBlocks(manifest: Manifest, hasKernels: boolean): Map<Block, BlockFigures> {
  const uses = usesOfFiles(manifest);
  const isShared = ({ hash }: BlobRef): boolean => uses.get(hash) !== 1;
  const isInPlace = isDecoder(manifest) && manifest.in_place;
  return new Map(
    manifest.blocks.map((block) => {
      const footprint = hasKernels ? footprintWithKernels(manifest, block) : undefined;
      if (!footprint) return [block, figuresOf(block, isShared)];
      const own = figuresOf({ ...block, footprint }, isShared);
      return [block, isInPlace ? { ...own, ...pagedFiguresOf(block) } : own];
    }),
  );
}

/** A page holds keys and values, and a block lists each of them. */
const pagedTokenBytes = (tensor: KvTensor): number => pageBytesOf(tensor) / 2 / PAGE_TOKENS;

/** Our attention keeps keys and values in pages of float16, whatever type the graph gives them. */
function pagedFiguresOf({ state }: Block): Partial<BlockFigures> {
  const kv = state.filter(isKv);
  const [windowed, whole] = [kv.filter(({ window }) => window), kv.filter(({ window }) => !window)];
  const tokenBytes = (tensors: KvTensor[]): number =>
    sum(tensors.filter(({ shared }) => shared === undefined).map(pagedTokenBytes));
  const pages = windowed.map(({ window }) =>
    mostPagesOf(Infinity, window, longestStepOf(windowed)),
  );
  return {
    wholeTokenBytes: tokenBytes(whole),
    windowedTokenBytes: tokenBytes(windowed),
    windowCapacity: PAGE_TOKENS * Math.max(0, ...pages),
    hasNarrowKeys: false,
    hasPages: kv.length > 0,
    staticBytes: pagedStaticBytes(state),
    sharedPages: kv.filter(({ shared }) => shared !== undefined),
  };
}

function figuresOf(block: Block, isShared: (file: BlobRef) => boolean): BlockFigures {
  const { graph, weights, state } = block;
  const footprint = block.footprint ?? worstFootprint(block);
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
    hasPages: false,
    staticBytes: staticBytes(state),
    recurrent: state.filter(isRecurrent),
    sharedFiles: files.filter(isShared),
    sharedPages: [],
  };
}

/** For a manifest that lacks a block's footprint. The costliest format doubles the weights that it reads. */
function worstFootprint({ weights, read_bytes: readBytes }: Block): Footprint {
  const packed = { packed_bytes: 2 * readBytes, loading_bytes: readBytes };
  return { ...packed, nodes: 0, mapped: [...weights.keys()], unpacking_bytes: 0, tensor_bytes: 0 };
}
