import path from 'node:path';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { readModelFile } from '../../../shared/onnx/model-file.ts';
import { externalDataOf, tensorsIn } from '../../../shared/onnx/walk.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';
import { architectureOf } from '../checkpoint/config.ts';
import { hasImpostorName, refuseImpostor } from './impostors.ts';
import type { ImportRequest } from './job.ts';
import type { ModelFiles } from './model-files.ts';
import type { Source } from './source.ts';
import { bestVariants } from './variants.ts';

export type Choice =
  | { readonly kind: 'stage_graph' | 'artifact' | 'checkpoint'; readonly file: string }
  /** `file` is where their manifest would be. */
  | { readonly kind: 'several'; readonly file: string; readonly graphs: readonly string[] }
  | { readonly kind: 'onnx'; readonly file: string; readonly note?: string };

type Wishes = Pick<ImportRequest, 'quantize' | 'only' | 'manifest'>;

const MAX_MANIFEST_BYTES = MIB;

const baseName = (name: string): string => path.posix.basename(name).toLowerCase();
const isOnnx = (name: string): boolean => /\.onnx$/i.test(name);
const depthOf = (name: string): number => name.split('/').length;

/** Finds what to import from whatever was named: a folder, a graph, its config or its weights. */
export async function choose({ files, picked }: Source, wishes: Wishes): Promise<Choice> {
  if (!files.has(picked)) return chooseInFolder(files, picked, wishes);
  const weightsOf = /^(.+\.onnx)([._]data(_\d+)?)$/i.exec(picked)?.[1];
  if (isOnnx(picked) || weightsOf) return { kind: 'onnx', file: weightsOf ?? picked };
  if (/\.safetensors(\.index\.json)?$/i.test(picked)) return { kind: 'checkpoint', file: picked };
  const manifest = await asManifest(files, picked);
  if (manifest) return manifest;
  const owner = /\.json$/i.test(picked)
    ? undefined
    : await graphOfWeights(files, picked).catch(ignore);
  if (owner !== undefined) return { kind: 'onnx', file: owner };
  if (/\.(json|jinja)$/i.test(picked)) {
    return chooseInFolder(files, path.posix.dirname(picked).replace(/^\.$/, ''), wishes);
  }
  return { kind: 'onnx', file: picked };
}

/** What kind of manifest a file is, if it is one. */
async function asManifest(files: ModelFiles, file: string): Promise<Choice | undefined> {
  if (baseName(file) === 'stagecoach.json') return { kind: 'stage_graph', file };
  const isOtherJson = /config|token|vocab|index|modules|template/.test(baseName(file));
  if (!/\.json$/i.test(file) || isOtherJson || files.sizeOf(file) > MAX_MANIFEST_BYTES)
    return undefined;
  const json = await files.json(file).catch(ignore);
  if (!(json instanceof Object)) return undefined;
  if ('schema_version' in json && 'files' in json) return { kind: 'artifact', file };
  return 'stages' in json && 'edges' in json ? { kind: 'stage_graph', file } : undefined;
}

async function chooseInFolder(
  files: ModelFiles,
  folder: string,
  { quantize, only, manifest: given }: Wishes,
): Promise<Choice> {
  if (given !== undefined)
    return { kind: 'stage_graph', file: path.posix.join(folder, 'stagecoach.json') };
  const listed = only?.map((name) => path.posix.join(folder, name)) ?? files.list();
  const names = listed
    .filter((name) => folder === '' || name.startsWith(`${folder}/`))
    .sort((a, b) => depthOf(a) - depthOf(b));
  const ours = names.find((name) => baseName(name) === 'stagecoach.json');
  // Only at the top: a repository can hold any number of JSON files further down.
  for (const file of ours === undefined
    ? names.filter((name) => depthOf(name) === depthOf(names[0] ?? ''))
    : [ours]) {
    const manifest = await asManifest(files, file);
    if (manifest) return manifest;
  }
  const graphs = names.filter(isOnnx);
  const checkpoints = names.filter((name) => /\.safetensors$/i.test(name));
  const checkpoint =
    checkpoints.find((name) => baseName(name).startsWith('model')) ?? checkpoints[0];
  if (checkpoint !== undefined) {
    // A graph that we build ourselves has the fused attention that exports often lack.
    const isBuildable = await files
      .jsonNear(checkpoint, 'config.json')
      .then(architectureOf)
      .then(Boolean, () => false);
    if (isBuildable || quantize !== undefined || graphs.length === 0)
      return { kind: 'checkpoint', file: checkpoint };
  }
  if (graphs.length > 0) return chooseVariant(files, folder, graphs);
  const impostor = names.find(hasImpostorName);
  if (impostor !== undefined) refuseImpostor(undefined, impostor);
  throw new StagecoachError(
    'file_unreadable',
    `No model was found${folder === '' ? '' : ` in "${folder}"`}: there is no .onnx, .safetensors or stagecoach.json file.`,
    'Add the folder that holds one.',
  );
}

async function chooseVariant(
  files: ModelFiles,
  folder: string,
  graphs: readonly string[],
): Promise<Choice> {
  const best = await bestVariants(files, graphs);
  if (best.length > 1)
    return { kind: 'several', file: path.posix.join(folder, 'stagecoach.json'), graphs: best };
  const file = at(best, 0);
  const note = `Of ${graphs.length} graphs, ${file} suits this PC's CPU best; add another by its own path.`;
  return { kind: 'onnx', file, note: graphs.length > 1 ? note : undefined };
}

/** The graph beside a file that keeps its weights in that file, if there is one. */
async function graphOfWeights(files: ModelFiles, weights: string): Promise<string | undefined> {
  const isBeside = (name: string): boolean =>
    path.posix.dirname(name) === path.posix.dirname(weights);
  for (const graph of files.list().filter((name) => isOnnx(name) && isBeside(name))) {
    const model = await files
      .open(graph)
      .then((file) => readModelFile(file, graph))
      .catch(ignore);
    const locations = model
      ? tensorsIn(model).map((tensor) => externalDataOf(tensor)?.location)
      : [];
    if (locations.includes(path.posix.basename(weights))) return graph;
  }
  return undefined;
}
