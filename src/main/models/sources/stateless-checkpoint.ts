// A safetensors checkpoint of a family without state, as a source of a plain graph.
import type { ModelProto } from 'onnx-buf';
import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { checkFreeSpace } from '../blobs.ts';
import {
  statelessArchitectureOf,
  type StatelessArchitecture,
} from '../families/stateless-architecture.ts';
import { storedIn } from '../layers/decoder.ts';
import { Graph } from '../layers/graph.ts';
import { tensorInFile, type SourceTensor } from '../weights/source-tensor.ts';
import { weightFilesOf } from './checkpoint-weights.ts';
import type { Job } from './job.ts';
import type { ModelFiles } from './model-files.ts';
import { floatTypeOf, readSafetensorsHeader } from './safetensors.ts';
import { convertStateless } from './stateless-weights.ts';

const modulesSchema = z.array(z.object({ type: z.string() })).catch([]);

/** Undefined if the checkpoint is of no family without state. */
export async function statelessArchitectureNear(
  files: ModelFiles,
  file: string,
): Promise<StatelessArchitecture | undefined> {
  const config = z.looseObject({}).safeParse(await files.jsonNear(file, 'config.json')).data;
  const modules = modulesSchema.parse(await files.jsonNear(file, 'modules.json'));
  // sentence-transformers pools the bare encoder's states, whichever head the config names.
  const pools = modules.some(({ type }) => type.endsWith('.Pooling'));
  return statelessArchitectureOf(pools ? { ...config, architectures: undefined } : config);
}

export async function convertStatelessCheckpoint(
  job: Job,
  file: string,
  architecture: StatelessArchitecture,
  quantization: Quantization = 'none',
): Promise<{ model: ModelProto; note: string }> {
  checkQuantization(architecture, quantization);
  const tensors = await tensorsOfCheckpoint(job, file, (name) => architecture.identify(name));
  const model = await convertStateless(job, tensors, quantization, (graph) =>
    architecture.describe(graph),
  );
  const weights = quantization === 'none' ? 'float32' : quantization;
  return { model, note: `Built from safetensors, with ${weights} weights.` };
}

/** Opens all of a checkpoint's files. `identify` gives each tensor its name, or leaves it out. */
export async function tensorsOfCheckpoint(
  { files, blobs }: Job,
  file: string,
  identify: (stored: string) => string | undefined,
): Promise<SourceTensor[]> {
  const names = await weightFilesOf(files, file);
  // A missing file or a full disk is reported now, and not after a long download.
  for (const name of names.filter((name) => !files.has(name))) await files.open(name);
  checkFreeSpace(
    blobs.folder,
    sum(names.map((name) => files.sizeOf(name) + files.bytesToFetch(name))),
  );

  const tensors = new Map<string, SourceTensor>();
  for (const own of names) {
    for (const entry of await readSafetensorsHeader(await files.open(own), own)) {
      const name = identify(entry.name);
      if (name === undefined) continue;
      if (tensors.has(name)) {
        throw new StagecoachError(
          'file_damaged',
          `The checkpoint has the tensor "${name}" twice.`,
          'Check that all the safetensors files come from the same save.',
        );
      }
      tensors.set(
        name,
        tensorInFile({ ...entry, name }, entry.file, floatTypeOf(entry), entry.start),
      );
    }
  }
  return [...tensors.values()];
}

function checkQuantization(architecture: StatelessArchitecture, quantization: Quantization): void {
  if (quantization === 'none') return;
  const graph = new Graph('int8', []);
  architecture.describe(graph);
  const hasMatrices = storedIn(graph).some(({ dtype }) => dtype !== 'float32');
  if (hasMatrices && quantization === 'int8') return;
  throw new StagecoachError(
    'invalid_request',
    hasMatrices
      ? `--quantize ${quantization} is for language models; an encoder's results would change too much.`
      : '--quantize would change nothing in this model, since it has no matrices that Stagecoach rounds.',
    hasMatrices ? 'Use --quantize int8, or leave it out.' : 'Leave it out.',
    'quantize',
  );
}
