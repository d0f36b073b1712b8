// Tells from a manifest alone which blocks our kernels will run, and what they then need.
//
// A plan can't read a peer's graphs. A block with tiles or experts says that it is for our kernels.
// Other blocks can't, since a new field would give stored models other ids than the same models that
// are added today. So this goes by their footprints, which describe the runtime's needs. A block that it misses gets the runtime's larger reservation. If it names one that
// the kernels don't take, the launcher finds that out, and reserves for the runtime's.
import { sum } from '../../shared/lists.ts';
import { isDecoder, type Block, type Footprint, type Manifest } from './manifest.ts';
import { blocksOf, type BlockRange } from './part.ts';

/**
 * The runtime's copies of a block's matrices, as a multiple of their files. That is 1 for float32 and
 * for plain int8, and 2 for float16. Only `MatMulNBits` lies between, by its copies of the scales.
 */
const GROUPED_COPIES = { least: 1.05, most: 1.95 };

/** Whether a range of a model's blocks, or else the whole model, has any that our kernels run. */
export function isQuantized(manifest: Manifest, range?: BlockRange): boolean {
  const blocks = range ? blocksOf(manifest, range) : manifest.blocks;
  return blocks.some((block) => footprintWithKernels(manifest, block) !== undefined);
}

/** Undefined for a block that stays with the runtime's kernels. */
export function footprintWithKernels(manifest: Manifest, block: Block): Footprint | undefined {
  const { footprint, weights, layers, inputs } = block;
  if (block.pipeline) return undefined;
  if (footprint?.for_kernels) return inPlace(block, footprint, 0);
  const head = manifest.blocks.at(-1);
  if (!isDecoder(manifest) || !footprint?.packed_bytes) return undefined;
  const mapped = new Set(footprint.mapped);
  const fileBytes = sum(weights.map(({ bytes }, index) => (mapped.has(index) ? 0 : bytes)));
  const copies = footprint.packed_bytes / fileBytes;
  // An uncut model's tied table is both mapped and copied, which would look like copies of scales.
  const copiesScales = manifest.blocks.length > 1 && copies > GROUPED_COPIES.least;
  // An export that doesn't ask for int8 activations has no such copies, but its head shows its bits.
  const headBytes = head?.footprint?.loading_bytes ?? 0;
  const isEmbedding = layers === 0 && block !== head;
  const hasNarrowHead =
    !isEmbedding && headBytes > 0 && headBytes < manifest.vocabulary_size * manifest.hidden_size;
  if (!(copiesScales || hasNarrowHead) || copies >= GROUPED_COPIES.most) return undefined;
  const isHalf = inputs.some(({ dtype }) => dtype === 'float16');
  // Scales of float16 are widened once. The runtime makes at least two such copies.
  return inPlace(
    block,
    footprint,
    isHalf ? Math.max(footprint.packed_bytes - fileBytes, 0) / 2 : 0,
  );
}

function inPlace({ weights }: Block, footprint: Footprint, copiedBytes: number): Footprint {
  const copies = { packed_bytes: copiedBytes, loading_bytes: 0, unpacking_bytes: 0 };
  return { ...footprint, ...copies, mapped: [...weights.keys()] };
}
