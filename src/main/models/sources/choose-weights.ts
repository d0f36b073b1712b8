// Whether to build a model from its checkpoint, or to take one of its ONNX exports.
import path from 'node:path';
import type { Quantization } from '../../../shared/bridge.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { architectureOf } from '../families/architecture.ts';
import { checkpointsAmong, isCheckpointFile } from './checkpoint-weights.ts';
import { severalModels, type Choice } from './choices.ts';
import { folderOf, isOnnx } from './contents.ts';
import { pipelineConfigNear } from './genai-config.ts';
import type { ModelFiles } from './model-files.ts';
import { statelessArchitectureNear } from './stateless-checkpoint.ts';
import { bestVariants } from './variants.ts';
import { isWhisper } from './whisper.ts';

/** What a family would make of a checkpoint, going by its config. Undefined if none builds it. */
async function builtAs(files: ModelFiles, file: string): Promise<'graph' | 'decoder' | undefined> {
  try {
    if (await statelessArchitectureNear(files, file)) return 'graph';
    if (!(await isWhisper(files, file))) architectureOf(await files.jsonNear(file, 'config.json'));
    return 'decoder';
  } catch {
    // If there is no export either, the import gives this reason.
    return undefined;
  }
}

/** `weights` are the graphs and checkpoints of one model. `shown` gives a name as `--pick` takes it. */
export async function chooseWeights(
  files: ModelFiles,
  folder: string,
  weights: readonly string[],
  quantize: Quantization | undefined,
  shown: (name: string) => string,
): Promise<Choice> {
  const graphs = weights.filter(isOnnx);
  const checkpoints = await checkpointsAmong(files, weights.filter(isCheckpointFile));
  const [file] = checkpoints;
  if (file === undefined) return chooseGraphs(files, folder, graphs, shown);
  // A graph that we build ourselves has the fused attention that exports often lack.
  const built = await builtAs(files, file);
  const modules = built === 'graph' ? undefined : files.near(file, 'modules.json');
  if (graphs.length > 0 && (modules || (!built && quantize === undefined)))
    return chooseGraphs(files, folder, graphs, shown);
  if (modules !== undefined && built) {
    throw new StagecoachError(
      'architecture_unsupported',
      `"${modules}" makes this a sentence-transformers model, and Stagecoach makes a decoder's embeddings only with an ONNX graph.`,
      'Add its ONNX export, which sentence-transformers saves with backend="onnx".' +
        ` To generate text with it, use --pick "${shown(file)}".`,
    );
  }
  if (checkpoints.length === 1) return { kind: 'checkpoint', file };
  throw severalModels(checkpoints.map(shown).map((pick) => ({ pick, label: pick })));
}

export async function chooseGraphs(
  files: ModelFiles,
  folder: string,
  graphs: readonly string[],
  shown: (name: string) => string,
): Promise<Choice> {
  const configs: (string | undefined)[] = [];
  for (const graph of graphs) configs.push(await pipelineConfigNear(files, graph));
  // A variant that runs on any PC comes before those that were made for one kind of device.
  const portable = graphs.filter((_, index) => configs[index] === undefined);
  const pipelines = [...new Set(configs)].filter((config) => config !== undefined);
  if (portable.length === 0 && pipelines.length === 1)
    return { kind: 'pipeline', file: at(pipelines, 0) };
  if (portable.length === 0)
    throw severalModels(
      pipelines
        .map(folderOf)
        .map(shown)
        .map((pick) => ({ pick, label: pick })),
    );
  const { best, variants } = await bestVariants(files, portable);
  return best.length > 1
    ? { kind: 'several', file: path.posix.join(folder, 'stagecoach.json'), graphs: best }
    : { kind: 'onnx', file: at(best, 0), variants };
}
