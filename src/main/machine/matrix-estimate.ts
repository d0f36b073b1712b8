// Intel's NPU holds a quantised matrix in one byte for each weight, or in two, whatever the store has.
// A manifest doesn't count weights, so their number is told from a block's footprint.
import { sum } from '../../shared/lists.ts';
import { needsOf, type Target } from '../models/lower/needs.ts';
import type { Block, LanguageManifest } from '../models/manifest.ts';
import { blocksOf, type BlockRange } from '../models/part.ts';
import { footprintWithKernels } from '../models/quantized-blocks.ts';

/** What the runtime holds for a weight of 8 bits in a group of 32, with the copies of its scale. */
const PACKED_BYTES_AT_8_BITS = 1.5;
/** That is this many times the files of `int8` or Q8_0. Some layers of 4 bits look the same, but their head doesn't. */
const BYTE_COPIES = { least: 1.3, most: 1.45 };

/** How much more the device holds of some blocks' matrices than the runtime would. It may be negative. */
export function addedMatrixBytes(
  manifest: LanguageManifest,
  range: BlockRange,
  device: Target,
): number {
  const { matrixForm } = needsOf(device);
  if (!matrixForm) return 0;
  const added = blocksOf(manifest, range).map((block) => {
    const { footprint } = block;
    if (!footprint?.packed_bytes || !footprintWithKernels(manifest, block)) return 0;
    const count = weightCountOf(manifest, block, footprint.packed_bytes);
    return count * (matrixForm === 'int8' ? 1 : 2) - footprint.packed_bytes;
  });
  return Math.ceil(sum(added));
}

/** It errs on the large side. */
function weightCountOf(manifest: LanguageManifest, block: Block, packedBytes: number): number {
  const headCount = manifest.vocabulary_size * manifest.hidden_size;
  if (block.layers === 0) return headCount;
  const copies = packedBytes / block.read_bytes;
  const hasWideHead = (manifest.blocks.at(-1)?.read_bytes ?? 0) >= headCount;
  const isOfBytes = hasWideHead && copies > BYTE_COPIES.least && copies < BYTE_COPIES.most;
  // The runtime widens GGUF's other formats to 8 bits, which more than doubles them. The rest have 4.
  return isOfBytes || copies > 2 ? packedBytes / PACKED_BYTES_AT_8_BITS : 2 * block.read_bytes;
}
