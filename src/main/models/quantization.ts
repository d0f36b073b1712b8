import { nodesIn } from '../../shared/onnx/walk.ts';
import type { Blobs } from './blobs.ts';
import { readBlock } from './compose.ts';
import type { Block } from './manifest.ts';

/** How a block's weights are stored: "int4", "int8" and so on, or "none". */
export async function quantizationOf(blobs: Blobs, block: Block): Promise<string> {
  const nodes = nodesIn(await readBlock(blobs, block));
  const widths = nodes
    .filter(({ opType }) => opType === 'MatMulNBits')
    .map(({ attribute }) => Number(attribute.find(({ name }) => name === 'bits')?.i ?? 4));
  if (widths.length > 0) return `int${widths.reduce((a, b) => Math.min(a, b))}`;
  return nodes.some(({ opType }) => /Integer|Quantize/.test(opType)) ? 'int8' : 'none';
}
