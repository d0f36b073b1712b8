// The two imports that make a quantised copy of a stored graph. The first gives a float32 model that also
// reports its tensors' ranges. The host runs that on examples, and the second rounds it to those ranges.
import path from 'node:path';
import type { ModelProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { Blobs } from '../blobs.ts';
import { readBlock } from '../compose.ts';
import {
  blobsOf,
  encodeManifest,
  parseManifest,
  type Block,
  type GraphManifest,
} from '../manifest.ts';
import { blocksOf, stageRangesOf } from '../part.ts';
import { withMeasures, withoutMeasures } from '../qdq/calibration.ts';
import { canQuantize, prepare, reread } from '../qdq/prepare.ts';
import { toQdq } from '../qdq/rewrite.ts';
import type { ImportRequest, ImportResult, QdqStep, Report } from './job.ts';
import { storeBlock } from './onnx-graph.ts';
import { importPlainGraph } from './plain-graph.ts';

/** An import's new blobs, with a stored model's seen among them. Those are only read. */
class BlobsBeside extends Blobs {
  constructor(
    folder: string,
    private readonly store: Blobs,
    private readonly stored: ReadonlySet<string>,
  ) {
    super(folder);
  }

  override pathOf(hash: string): string {
    return this.stored.has(hash) ? this.store.pathOf(hash) : super.pathOf(hash);
  }

  protected override async moveIn(file: string, hash: string): Promise<void> {
    if (!this.stored.has(hash)) await super.moveIn(file, hash);
  }
}

export async function importQdq(
  { storeFolder, stagingFolder }: ImportRequest,
  id: string,
  step: QdqStep,
  report: Report,
): Promise<ImportResult> {
  const store = new Blobs(storeFolder);
  const stored = parseManifest(id, await store.read(id)) as GraphManifest;
  const hashes = new Set(blobsOf(stored).map(({ hash }) => hash));
  const blobs = new BlobsBeside(path.join(stagingFolder, 'blobs'), store, hashes);
  const change = async (block: Block, index: number): Promise<ModelProto | undefined> => {
    const model = await readBlock(blobs, block);
    if (step.kind === 'prepare') {
      const staysOnCpu = 'stages' in stored && stored.stages[index]?.devices?.join() === 'cpu';
      if (staysOnCpu || !canQuantize(model)) return undefined;
      report({ text: 'Preparing the graph' });
      return withMeasures(await prepare(model, fedInputsOf(stored, block, index), blobs));
    }
    const summary = step.summaries[index];
    if (!summary) return undefined;
    report({ text: `Rounding the weights to ${step.format}` });
    return reread(await toQdq(withoutMeasures(model), step.format, summary, blobs));
  };

  const blocks = stageRangesOf(stored).flatMap((range) => blocksOf(stored, range));
  const changed: (ModelProto | undefined)[] = [];
  for (const [index, block] of blocks.entries()) changed.push(await change(block, index));
  const [first] = changed.filter((model) => model !== undefined);
  if (!first) {
    throw new StagecoachError(
      'weight_format_unsupported',
      'The model has no float32 matrices or convolutions to quantise.',
      'If it is float16 or quantised already, add its float32 version, and quantise that.',
      'model',
    );
  }
  let manifest: GraphManifest;
  if (stored.kind === 'graph' && step.kind === 'round') {
    manifest = { ...stored, ...(await importPlainGraph({ blobs }, first)) };
  } else {
    for (const [index, model] of changed.entries())
      if (model) blocks[index] = await storeBlock(blobs, model);
    manifest = { ...stored, blocks, ...(stored.kind === 'graph' && { whole: undefined }) };
  }
  return { id: (await blobs.write([encodeManifest(manifest)])).hash, name: '' };
}

function fedInputsOf(manifest: GraphManifest, { inputs }: Block, index: number): string[] {
  const isWired = (name: string): boolean =>
    'edges' in manifest &&
    manifest.edges.some(({ to }) => to === `${at(manifest.stages, index).name}.${name}`);
  return inputs.flatMap(({ name, optional }) => (!optional || isWired(name) ? name : []));
}
