import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { readText } from '../../home/text-files.ts';
import { USUAL_NAMES, type DecoderNames } from '../cut/decoder-ports.ts';
import { samplingDefaultsSchema, type LanguageManifest } from '../manifest.ts';
import type { Job } from './job.ts';
import type { ModelFiles } from './model-files.ts';

const size = z.int().positive().nullish();
const tokenIds = z.union([z.int(), z.array(z.int())]).nullish();
const sampling = z.looseObject({ do_sample: z.boolean().nullish(), eos_token_id: tokenIds });
const sizes = {
  hidden_size: size,
  num_attention_heads: size,
  num_key_value_heads: size,
};

const configSchema = z.object({
  ...sizes,
  head_dim: size,
  n_embd: size,
  vocab_size: size,
  max_position_embeddings: size,
  n_positions: size,
  eos_token_id: tokenIds,
});

const names = z.record(z.string(), z.string()).optional();
const genaiSchema = z.object({
  model: z.object({
    context_length: size,
    vocab_size: size,
    eos_token_id: tokenIds,
    decoder: z.object({ ...sizes, head_size: size, inputs: names, outputs: names }),
  }),
  search: sampling.optional(),
});

/** What the files beside a decoder say of it. */
export interface LanguageFacts {
  readonly names: DecoderNames;
  readonly heads: number | undefined;
  readonly headSize: number | undefined;
  readonly hiddenSize: number | undefined;
  readonly vocabularySize: number | undefined;
  readonly contextLimit: number | undefined;
  readonly endTokens: readonly number[];
  readonly sampling: LanguageManifest['sampling'];
}

async function readNear<Schema extends z.ZodType>(
  files: ModelFiles,
  file: string,
  name: string,
  schema: Schema,
): Promise<z.output<Schema> | undefined> {
  return parseOrThrow(schema.optional(), await files.jsonNear(file, name), {
    code: 'config_unreadable',
    subject: name,
    remedy: 'Use the file that was published with the model.',
  });
}

export async function readLanguageFacts(files: ModelFiles, file: string): Promise<LanguageFacts> {
  const config = await readNear(files, file, 'config.json', configSchema);
  const genai = await readNear(files, file, 'genai_config.json', genaiSchema);
  const generation = await readNear(files, file, 'generation_config.json', sampling);
  const decoder = genai?.model.decoder;
  const hiddenSize = decoder?.hidden_size ?? config?.hidden_size ?? config?.n_embd ?? undefined;
  const queryHeads = config?.num_attention_heads ?? undefined;
  const defaults = generation ?? genai?.search;
  return {
    names: { ...USUAL_NAMES, ...decoder?.inputs, ...decoder?.outputs },
    heads: decoder?.num_key_value_heads ?? config?.num_key_value_heads ?? queryHeads,
    headSize:
      decoder?.head_size ??
      config?.head_dim ??
      (hiddenSize && queryHeads && hiddenSize / queryHeads),
    hiddenSize,
    vocabularySize: genai?.model.vocab_size ?? config?.vocab_size ?? undefined,
    contextLimit:
      genai?.model.context_length ??
      config?.max_position_embeddings ??
      config?.n_positions ??
      undefined,
    endTokens: [generation, genai?.model, config].flatMap((source) => source?.eos_token_id ?? []),
    // As in transformers, a model is greedy unless its config asks for sampling.
    sampling: defaults?.do_sample
      ? samplingDefaultsSchema.catch({}).parse(defaults)
      : {
          temperature: 0,
          ...samplingDefaultsSchema.pick({ repetition_penalty: true }).catch({}).parse(defaults),
        },
  };
}

const tokenizerSchema = z.looseObject({
  model: z.looseObject({}),
  added_tokens: z.array(z.looseObject({ id: z.int(), content: z.string() })).default([]),
});

/** Stores the tokenizer, and its config with the chat template inside, as plain UTF-8 JSON. */
export async function storeTokenizer(
  { files, blobs }: Job,
  file: string,
): Promise<Pick<LanguageManifest, 'tokenizer' | 'tokenizer_config' | 'end_tokens'>> {
  const object = z.looseObject({});
  const tokenizer = await readNear(files, file, 'tokenizer.json', tokenizerSchema);
  if (!tokenizer) {
    const message = `There is no tokenizer.json beside "${file}".`;
    throw new StagecoachError(
      'file_unreadable',
      message,
      'Put the one that was published with it there.',
    );
  }
  const config = {
    ...(await readNear(files, file, 'special_tokens_map.json', object)),
    ...(await readNear(files, file, 'chat_template.json', object)),
    ...(await readNear(files, file, 'tokenizer_config.json', object)),
  };
  const template = files.near(file, 'chat_template.jinja');
  // Jinja reads every line ending as \n, so a checkout with CRLF gives the same prompts.
  if (template !== undefined)
    config.chat_template = readText(await files.open(template)).replaceAll('\r\n', '\n');
  const endText =
    z.object({ content: z.string() }).safeParse(config.eos_token).data?.content ?? config.eos_token;
  return {
    tokenizer: await blobs.write([Buffer.from(JSON.stringify(tokenizer))]),
    tokenizer_config: await blobs.write([Buffer.from(JSON.stringify(config))]),
    end_tokens: tokenizer.added_tokens
      .filter(({ content }) => content === endText)
      .map(({ id }) => id),
  };
}
