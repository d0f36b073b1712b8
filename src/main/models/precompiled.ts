import { isPrecompiled } from '../../shared/onnx/walk.ts';
import type { Blobs } from './blobs.ts';
import { readBlock } from './compose.ts';
import type { Manifest } from './manifest.ts';
import { blocksOf, type BlockRange } from './part.ts';

/** Whether a part holds code that was compiled for a device, which no other can run. */
export async function hasPrecompiledBlock(
  blobs: Blobs,
  manifest: Manifest,
  range: BlockRange,
): Promise<boolean> {
  for (const block of blocksOf(manifest, range)) {
    // Looking for the word first spares parsing the many graphs that lack it.
    if (!(await blobs.read(block.graph.hash)).includes('EPContext')) continue;
    if (isPrecompiled(await readBlock(blobs, block))) return true;
  }
  return false;
}
