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

const fieldsSchema = z.looseObject({});
const idsSchema = z.record(z.string(), z.int());
type Fields = z.infer<typeof fieldsSchema>;
type TokenizerFile = z.infer<typeof tokenizerSchema>;

/** A config gives a token as an object, or as its text alone. */
function contentOf(token: unknown): unknown {
  return fieldsSchema.safeParse(token).data?.content ?? token;
}

/** The templates that are files of their own, as a config has them: one, or several by name. */
async function readTemplates(files: ModelFiles, file: string, inConfig: unknown): Promise<unknown> {
  const read = async (name: string): Promise<string | undefined> => {
    const found = files.near(file, name);
    // A checkout with CRLF gives the same model: Jinja reads every line ending as \n.
    return found && readText(await files.open(found)).replaceAll('\r\n', '\n');
  };
  const usual =
    (await read('additional_chat_templates/default.jinja')) ?? (await read('chat_template.jinja'));
  const forTools = await read('additional_chat_templates/tool_use.jinja');
  if (forTools === undefined) return usual ?? inConfig;
  const named = Object.entries({
    default: usual ?? z.string().safeParse(inConfig).data,
    tool_use: forTools,
  });
  return named.flatMap(([name, template]) => (template === undefined ? [] : [{ name, template }]));
}

/** tokenizer_config.json, with what transformers takes from the files beside it. */
async function readConfig(
  files: ModelFiles,
  file: string,
  tokenizer: TokenizerFile,
): Promise<Fields> {
  const specialTokens = await readNear(files, file, 'special_tokens_map.json', fieldsSchema);
  const forProcessor = await readNear(files, file, 'chat_template.json', fieldsSchema);
  const own = await readNear(files, file, 'tokenizer_config.json', fieldsSchema);
  const config = { ...specialTokens, ...forProcessor, ...own };
  // Before configs listed the added tokens, two other files did, and those count for more.
  if (config.added_tokens_decoder === undefined) {
    Object.assign(config, specialTokens);
    const known = new Set(tokenizer.added_tokens.map(({ content }) => content));
    const others = Object.entries(
      (await readNear(files, file, 'added_tokens.json', idsSchema)) ?? {},
    )
      .filter(([content]) => !known.has(content))
      .map(([content, id]) => [id, { content }] as const);
    if (others.length > 0) config.added_tokens_decoder = Object.fromEntries(others);
  }
  const inConfig = config.chat_template ?? forProcessor?.chat_template;
  return {
    ...config,
    chat_template: (await readTemplates(files, file, inConfig)) ?? config.chat_template,
  };
}

/** The id of the config's `eos_token`, if any of the files gives it one. */
function endTokensOf({ added_tokens: added, model }: TokenizerFile, config: Fields): number[] {
  const end = contentOf(config.eos_token);
  const inConfig = Object.entries(fieldsSchema.safeParse(config.added_tokens_decoder).data ?? {});
  const id =
    added.find(({ content }) => content === end)?.id ??
    inConfig.find(([, token]) => contentOf(token) === end)?.[0] ??
    Object.entries(model.vocab ?? {}).find(([token]) => token === end)?.[1];
  return z.array(z.coerce.number().int().nonnegative()).catch([]).parse([id]);
}

/** Stores the tokenizer, and its config with the chat templates inside, as plain UTF-8 JSON. */
export async function storeTokenizer(
  { files, blobs }: Job,
  file: string,
): Promise<Pick<LanguageManifest, 'tokenizer' | 'tokenizer_config' | 'end_tokens'>> {
  const tokenizer = await readNear(files, file, 'tokenizer.json', tokenizerSchema);
  if (!tokenizer) {
    const message = `There is no tokenizer.json beside "${file}".`;
    throw new StagecoachError(
      'file_unreadable',
      message,
      'Put the one that was published with it there.',
    );
  }
  const config = await readConfig(files, file, tokenizer);
  return {
    tokenizer: await blobs.write([Buffer.from(JSON.stringify(tokenizer))]),
    tokenizer_config: await blobs.write([Buffer.from(JSON.stringify(config))]),
    end_tokens: endTokensOf(tokenizer, config),
  };
}
