import path from 'node:path';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, uniqueBy } from '../../../shared/lists.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';
import { isKnownFamily } from '../checkpoint/config.ts';
import { hasImpostorName, refuseImpostor } from './impostors.ts';
import type { ImportRequest } from './job.ts';
import type { ModelFiles } from './model-files.ts';
import type { Source } from './source.ts';

export type Choice =
  | { readonly kind: 'stage_graph' | 'artifact' | 'checkpoint'; readonly file: string }
  /** `file` is where their manifest would be. */
  | { readonly kind: 'several'; readonly file: string; readonly graphs: readonly string[] }
  | { readonly kind: 'onnx'; readonly file: string; readonly note?: string };

type Wishes = Pick<ImportRequest, 'quantize' | 'only' | 'manifest'>;

/** Best first on a CPU. A language model is bound by memory bandwidth; other graphs stay exact. */
const LANGUAGE_VARIANTS = ['q4', 'int4', 'int8', 'quantized', 'uint8', '', 'q4f16', 'fp16', 'bnb4'];
const GRAPH_VARIANTS = ['', 'fp16', 'int8', 'quantized', 'uint8', 'q4', 'q4f16', 'bnb4'];
const VARIANT_SUFFIX = /[_.-](q\d(?:f16)?|q?u?int\d(?:_\w+)?|quantized|fp16|bnb4|O\d)$/i;

/** onnxruntime-genai names a variant's folder, as in `cpu-int4-rtn-block-32/model.onnx`. */
const VARIANT_FOLDER = /(?:^|[/_-])(int4|int8|fp16)(?=[_-][^/]*\/|\/)/i;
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
  if (/\.(json|jinja|data|bin|pb)$/i.test(picked)) {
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
    const isBuildable = isKnownFamily(await files.jsonNear(checkpoint, 'config.json'));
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
  const all = graphs.map((file) => {
    const stem = baseName(file).replace(/\.onnx$/, '');
    return {
      file,
      graph: stem.replace(VARIANT_SUFFIX, ''),
      variant: (VARIANT_SUFFIX.exec(stem) ?? VARIANT_FOLDER.exec(file))?.[1]?.toLowerCase() ?? '',
    };
  });
  const config = z
    .object({ architectures: z.array(z.string()) })
    .safeParse(await files.jsonNear(at(graphs, 0), 'config.json'));
  const isLanguage =
    files.near(at(graphs, 0), 'genai_config.json') !== undefined ||
    /CausalLM|LMHead/.test(config.data?.architectures.join() ?? '');
  // Older exports hold a decoder three times: for the prompt, for later tokens, and both merged.
  const usual = (isLanguage ? ['model', 'decoder_model_merged'] : ['model']).find((graph) =>
    all.some((candidate) => candidate.graph === graph),
  );
  const variants =
    usual !== undefined && (isLanguage || config.success)
      ? all.filter(({ graph }) => graph === usual)
      : all;
  const order = isLanguage ? LANGUAGE_VARIANTS : GRAPH_VARIANTS;
  const rank = ({ file, variant }: (typeof all)[number]): number => {
    // onnxruntime-genai keeps each device's variant in a folder of its own.
    const isForOtherDevice = /(^|[/_-])(gpu|cuda|dml|directml|web(gpu)?|npu|qnn)[/_-]/i.test(file);
    return (
      (isForOtherDevice ? 100 : 0) +
      (order.includes(variant) ? order.indexOf(variant) : order.length)
    );
  };
  const best = uniqueBy(
    variants.toSorted((a, b) => rank(a) - rank(b)),
    ({ graph }) => graph,
  ).map(({ file }) => file);
  if (best.length > 1)
    return { kind: 'several', file: path.posix.join(folder, 'stagecoach.json'), graphs: best };
  const file = at(best, 0);
  const note = `Of ${graphs.length} graphs, ${file} suits this PC's CPU best; add another by its own path.`;
  return { kind: 'onnx', file, note: graphs.length > 1 ? note : undefined };
}
