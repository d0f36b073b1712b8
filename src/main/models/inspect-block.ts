import { isPrecompiled, nodesIn } from '../../shared/onnx/walk.ts';
import type { Blobs } from './blobs.ts';
import { readBlock } from './compose.ts';
import { tiledTypeOfProduct } from './layers/tiled.ts';
import type { Block, Manifest } from './manifest.ts';
import { blocksOf, type BlockRange } from './part.ts';
import { ROUNDED_TYPES } from './weights/quantize.ts';
import { rowBytesOf } from './weights/source-tensor.ts';

/** Whether a part holds code that was compiled for a device, which no other can run. */
export async function hasPrecompiledBlock(
  blobs: Blobs,
  manifest: Manifest,
  range: BlockRange,
): Promise<boolean> {
  for (const block of blocksOf(manifest, range)) {
    if (block.compiled_for) return true;
    // Looking for the word first spares parsing the many graphs that lack it.
    if (!(await blobs.read(block.graph.hash)).includes('EPContext')) continue;
    if (isPrecompiled(await readBlock(blobs, block))) return true;
  }
  return false;
}

/** How a block's weights are stored: "int4", "int8" and so on, its narrowest GGUF type, or "none". */
export async function quantizationOf(blobs: Blobs, block: Block): Promise<string> {
  const nodes = nodesIn(await readBlock(blobs, block));
  const [narrowest] = nodes
    .flatMap((node) => tiledTypeOfProduct(node) ?? [])
    .sort((a, b) => rowBytesOf(a, 256) - rowBytesOf(b, 256));
  if (narrowest) return narrowest in ROUNDED_TYPES ? 'int4' : narrowest;
  const widths = nodes
    .filter(({ opType }) => opType === 'MatMulNBits')
    .map(({ attribute }) => Number(attribute.find(({ name }) => name === 'bits')?.i ?? 4));
  if (widths.length > 0) return `int${widths.reduce((a, b) => Math.min(a, b))}`;
  return nodes.some(({ opType }) => /Integer|Quantize/.test(opType)) ? 'int8' : 'none';
}
