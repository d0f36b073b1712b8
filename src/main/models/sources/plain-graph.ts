import type { ModelProto } from 'onnx-buf';
import { isPrecompiled } from '../../../shared/onnx/walk.ts';
import { Uncuttable } from '../cut/extract.ts';
import { cutGraph } from '../cut/graph.ts';
import { MANIFEST_VERSION, type Block, type PlainManifest } from '../manifest.ts';
import type { Job } from './job.ts';
import { storeBlock } from './onnx-graph.ts';

/** Stores a graph as it is, and cut into blocks for when it must run in stages. */
export async function importPlainGraph(
  { blobs }: Pick<Job, 'blobs'>,
  model: ModelProto,
): Promise<PlainManifest> {
  const whole = await storeBlock(blobs, model);
  const common = {
    kind: 'graph',
    version: MANIFEST_VERSION,
    inputs: whole.inputs,
    outputs: whole.outputs,
  } as const;
  try {
    if (isPrecompiled(model)) throw new Uncuttable('it is compiled for one kind of device');
    const blocks: Block[] = [];
    for (const piece of cutGraph(model))
      blocks.push({ ...(await storeBlock(blobs, piece.model)), width: piece.width });
    return { ...common, blocks, whole, notes: [] };
  } catch (error) {
    if (!(error instanceof Uncuttable)) throw error;
    return {
      ...common,
      blocks: [whole],
      notes: [`It can't be cut (${error.message}), so it always runs as one stage.`],
    };
  }
}
