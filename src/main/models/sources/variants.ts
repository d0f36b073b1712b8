import path from 'node:path';
import { z } from 'zod';
import { uniqueBy } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { ModelFiles } from './model-files.ts';

/** Best first on a CPU. A language model is bound by memory bandwidth; other graphs stay exact. */
const LANGUAGE_VARIANTS = ['q4', 'int4', 'int8', 'quantized', 'uint8', '', 'q4f16', 'fp16', 'bnb4'];
const GRAPH_VARIANTS = ['', 'fp16', 'int8', 'quantized', 'uint8', 'q4', 'q4f16', 'bnb4'];
const VARIANT_SUFFIX = /[_.-](q\d(?:f16)?|q?u?int\d(?:_\w+)?|quantized|fp16|bnb4|O\d)$/i;

// onnxruntime-genai names a variant by its folders, as in cpu_and_mobile/cpu-int4-rtn-block-32.
const PRECISION_WORD = /(?:^|[/_-])(int4|int8|fp16|fp32)(?:$|[/_-])/i;
const OTHER_DEVICE_WORD = /(^|[/_-])(gpu|cuda|dml|directml|webgpu|npu|qnn)($|[/_-])/i;

/** Whether a folder's name says only which variant is in it, and not which model. */
export function isVariantFolder(name: string): boolean {
  return /^(onnx|web|(cpu|gpu|cuda|dml|directml|webgpu|npu|qnn|int4|int8|fp16|fp32|quantized)([_-].*)?)$/i.test(
    name,
  );
}

/** transformers.js splits a model that also sees or hears into a decoder, an embedding and encoders. */
const PARTS = {
  decoder: /^decoder(_model_merged)?$/,
  embedding: /^embed_tokens$/,
  encoder: /^(vision_encoder|audio_encoder|embed_images)$/,
};

/** A graph's name without its variant's suffix, and that variant, or '' for the plain one. */
function parseGraphName(file: string): { dir: string; stem: string; variant: string } {
  const { dir, name } = path.posix.parse(file.toLowerCase());
  const variant = (VARIANT_SUFFIX.exec(name) ?? PRECISION_WORD.exec(dir))?.[1];
  return {
    dir,
    stem: name.replace(VARIANT_SUFFIX, ''),
    variant: variant?.replace('fp32', '') ?? '',
  };
}

const rankIn = (order: readonly string[], variant: string): number =>
  order.includes(variant) ? order.indexOf(variant) : order.length;

/** The `embed_tokens` graph beside a decoder: of the same variant, or else the most exact one. */
export function embeddingGraphOf(files: ModelFiles, decoder: string): string | undefined {
  const { dir, variant } = parseGraphName(decoder);
  const order = [variant, ...GRAPH_VARIANTS];
  return files
    .list()
    .map((file) => ({ file, ...parseGraphName(file) }))
    .filter(
      (other) =>
        /\.onnx$/i.test(other.file) && other.dir === dir && PARTS.embedding.test(other.stem),
    )
    .sort((a, b) => rankIn(order, a.variant) - rankIn(order, b.variant))[0]?.file;
}

/** The decoders among `graphs`, if all of these are the parts of a model that can chat without its encoders. */
function decodersAmongParts(graphs: readonly string[]): string[] {
  const named = (part: RegExp): string[] =>
    graphs.filter((file) => part.test(parseGraphName(file).stem));
  const isWhole = Object.values(PARTS).flatMap(named).length === graphs.length;
  return isWhole && named(PARTS.embedding).length > 0 ? named(PARTS.decoder) : [];
}

const genaiSchema = z.object({ model: z.object({ decoder: z.object({ filename: z.string() }) }) });
const configSchema = z.object({ architectures: z.array(z.string()) });

/** `best` has, for each different graph, the variant that suits a CPU best. `variants` has all that were compared. */
export async function bestVariants(
  files: ModelFiles,
  graphs: readonly string[],
): Promise<{ best: string[]; variants: string[] }> {
  // These files are only hints here, so a file that can't be read is passed over.
  const hint = (file: string, name: string): Promise<unknown> =>
    files.jsonNear(file, name).catch(ignore);
  const decoders: string[] = [];
  for (const file of graphs) {
    const named = genaiSchema.safeParse(await hint(file, 'genai_config.json')).data?.model.decoder
      .filename;
    if (named === path.posix.basename(file)) decoders.push(file);
  }
  if (decoders.length === 0) decoders.push(...decodersAmongParts(graphs));
  const config = configSchema.safeParse(await hint(graphs[0] ?? '', 'config.json')).data;
  const isLanguage =
    decoders.length > 0 || /CausalLM|LMHead/.test(config?.architectures.join() ?? '');

  const described = (decoders.length > 0 ? decoders : graphs).map((file) => {
    const { dir, stem, variant } = parseGraphName(file);
    const order = isLanguage ? LANGUAGE_VARIANTS : GRAPH_VARIANTS;
    return {
      file,
      stem: decoders.length > 0 ? 'model' : stem,
      folder: dir
        .split('/')
        .filter((part) => !isVariantFolder(part))
        .join('/'),
      rank: (OTHER_DEVICE_WORD.test(dir) ? 100 : 0) + rankIn(order, variant),
    };
  });
  // Older exports hold a decoder three times: for the prompt, for later tokens, and both merged.
  const stems = new Set(described.map(({ stem }) => stem));
  const isSuperseded = ({ stem }: { stem: string }): boolean =>
    config && stems.has('model')
      ? stem.startsWith('decoder_')
      : stems.has('decoder_model_merged') && /^decoder(_with_past)?_model$/.test(stem);
  const ranked = described.filter((graph) => !isSuperseded(graph)).sort((a, b) => a.rank - b.rank);
  return {
    best: uniqueBy(ranked, ({ folder, stem }) => `${folder}/${stem}`).map(({ file }) => file),
    variants: described.map(({ file }) => file),
  };
}
