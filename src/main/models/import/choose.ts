import path from 'node:path';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, uniqueBy } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import { isKnownFamily } from '../checkpoint/config.ts';
import { hasImpostorName, refuseImpostor } from './impostors.ts';
import type { ModelFiles } from './model-files.ts';
import type { Source } from './source.ts';

export type Choice =
  | { readonly kind: 'stage_graph' | 'checkpoint'; readonly file: string }
  | { readonly kind: 'onnx'; readonly file: string; readonly note?: string };

/** Best first on a CPU. A language model is bound by memory bandwidth; other graphs stay exact. */
const LANGUAGE_VARIANTS = ['q4', 'int4', 'int8', 'quantized', 'uint8', '', 'q4f16', 'fp16', 'bnb4'];
const GRAPH_VARIANTS = ['', 'fp16', 'int8', 'quantized', 'uint8', 'q4', 'q4f16', 'bnb4'];
const VARIANT_SUFFIX = /[_.-](q\d(?:f16)?|q?u?int\d(?:_\w+)?|quantized|fp16|bnb4|O\d)$/i;

const baseName = (name: string): string => path.posix.basename(name).toLowerCase();
const isOnnx = (name: string): boolean => /\.onnx$/i.test(name);
const depthOf = (name: string): number => name.split('/').length;

/** Finds what to import from whatever was named: a folder, a graph, its config or its weights. */
export async function choose({ files, picked }: Source, wantsCheckpoint: boolean): Promise<Choice> {
  if (!files.has(picked)) return chooseInFolder(files, picked, wantsCheckpoint);
  const weightsOf = /^(.+\.onnx)([._]data(_\d+)?)$/i.exec(picked)?.[1];
  if (isOnnx(picked) || weightsOf) return { kind: 'onnx', file: weightsOf ?? picked };
  if (/\.safetensors(\.index\.json)?$/i.test(picked)) return { kind: 'checkpoint', file: picked };
  if (await isStageManifest(files, picked)) return { kind: 'stage_graph', file: picked };
  if (/\.(json|jinja|data|bin|pb)$/i.test(picked)) {
    return chooseInFolder(files, path.posix.dirname(picked).replace(/^\.$/, ''), wantsCheckpoint);
  }
  return { kind: 'onnx', file: picked };
}

async function isStageManifest(files: ModelFiles, name: string): Promise<boolean> {
  if (baseName(name) === 'stagecoach.json') return true;
  if (!/\.json$/i.test(name) || /config|tokenizer|vocab|index/.test(baseName(name))) return false;
  const json = await files.json(name).catch(ignore);
  return (
    json instanceof Object && (('schema_version' in json && 'files' in json) || 'edges' in json)
  );
}

async function chooseInFolder(
  files: ModelFiles,
  folder: string,
  wantsCheckpoint: boolean,
): Promise<Choice> {
  const names = files
    .list()
    .filter((name) => folder === '' || name.startsWith(`${folder}/`))
    .sort((a, b) => depthOf(a) - depthOf(b));
  for (const file of names.filter((name) => /(^stagecoach|manifest)\.json$/.test(baseName(name)))) {
    if (await isStageManifest(files, file)) return { kind: 'stage_graph', file };
  }
  const graphs = names.filter(isOnnx);
  const checkpoints = names.filter((name) => /\.safetensors$/i.test(name));
  const checkpoint =
    checkpoints.find((name) => baseName(name).startsWith('model')) ?? checkpoints[0];
  if (checkpoint !== undefined) {
    // A graph that we build ourselves has the fused attention that exports often lack.
    const isBuildable = isKnownFamily(await files.jsonNear(checkpoint, 'config.json'));
    if (isBuildable || wantsCheckpoint || graphs.length === 0)
      return { kind: 'checkpoint', file: checkpoint };
  }
  if (graphs.length > 0) return chooseVariant(files, graphs);
  const impostor = names.find(hasImpostorName);
  if (impostor !== undefined) refuseImpostor(undefined, impostor);
  throw new StagecoachError(
    'file_unreadable',
    `No model was found${folder === '' ? '' : ` in "${folder}"`}: there is no .onnx, .safetensors or stagecoach.json file.`,
    'Add the folder that holds one.',
  );
}

async function chooseVariant(files: ModelFiles, graphs: readonly string[]): Promise<Choice> {
  const all = graphs.map((file) => {
    const stem = baseName(file).replace(/\.onnx$/, '');
    return {
      file,
      graph: stem.replace(VARIANT_SUFFIX, ''),
      variant: VARIANT_SUFFIX.exec(stem)?.[1] ?? '',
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
  if (uniqueBy(variants, ({ graph }) => graph).length > 1) {
    throw new StagecoachError(
      'manifest_invalid',
      `There are several graphs, and no stagecoach.json that joins them: ${graphs.join(', ')}.`,
      'Add one of them by its own path, or write that manifest.',
    );
  }
  const order = isLanguage ? LANGUAGE_VARIANTS : GRAPH_VARIANTS;
  const rank = ({ file, variant }: (typeof all)[number]): number => {
    // onnxruntime-genai keeps each device's variant in a folder of its own.
    const isForOtherDevice = /(^|[/_-])(gpu|cuda|dml|directml|web(gpu)?|npu|qnn)[/_-]/i.test(file);
    return (
      (isForOtherDevice ? 100 : 0) +
      (order.includes(variant) ? order.indexOf(variant) : order.length)
    );
  };
  const { file } = at(
    variants.toSorted((a, b) => rank(a) - rank(b)),
    0,
  );
  const note = `Of ${graphs.length} graphs, ${file} suits this PC's CPU best; add another by its own path.`;
  return { kind: 'onnx', file, note: graphs.length > 1 ? note : undefined };
}
