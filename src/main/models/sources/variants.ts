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

const genaiSchema = z.object({ model: z.object({ decoder: z.object({ filename: z.string() }) }) });
const configSchema = z.object({ architectures: z.array(z.string()) });

/** For each different graph among `graphs`, the variant that suits a CPU best; and all that were compared. */
export async function bestVariants(
  files: ModelFiles,
  graphs: readonly string[],
): Promise<{ best: string[]; variants: string[] }> {
  // These files are only hints here, so one that can't be read is passed over.
  const hint = (file: string, name: string): Promise<unknown> =>
    files.jsonNear(file, name).catch(ignore);
  const decoders: string[] = [];
  for (const file of graphs) {
    const named = genaiSchema.safeParse(await hint(file, 'genai_config.json')).data?.model.decoder
      .filename;
    if (named === path.posix.basename(file)) decoders.push(file);
  }
  const config = configSchema.safeParse(await hint(graphs[0] ?? '', 'config.json')).data;
  const isLanguage =
    decoders.length > 0 || /CausalLM|LMHead/.test(config?.architectures.join() ?? '');

  const described = (decoders.length > 0 ? decoders : graphs).map((file) => {
    const { dir, name } = path.posix.parse(file.toLowerCase());
    const variant =
      (VARIANT_SUFFIX.exec(name) ?? PRECISION_WORD.exec(dir))?.[1]?.replace('fp32', '') ?? '';
    const order = isLanguage ? LANGUAGE_VARIANTS : GRAPH_VARIANTS;
    return {
      file,
      stem: decoders.length > 0 ? 'model' : name.replace(VARIANT_SUFFIX, ''),
      folder: dir
        .split('/')
        .filter((part) => !isVariantFolder(part))
        .join('/'),
      rank:
        (OTHER_DEVICE_WORD.test(dir) ? 100 : 0) +
        (order.includes(variant) ? order.indexOf(variant) : order.length),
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
