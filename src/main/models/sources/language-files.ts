import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { readText } from '../../home/text-files.ts';
import type { LanguageManifest } from '../manifest.ts';
import type { Job } from './job.ts';
import type { ModelFiles } from './model-files.ts';
import { tokenizerOfVocabulary } from './vocabulary-files.ts';

export async function readNear<Schema extends z.ZodType>(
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

export const tokenizerSchema = z.looseObject({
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

/** Reads the chat templates that are separate files, into a config's form: one text, or a list by name. */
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
export async function readConfig(
  files: ModelFiles,
  file: string,
  tokenizer: TokenizerFile,
): Promise<Fields> {
  const specialTokens = await readNear(files, file, 'special_tokens_map.json', fieldsSchema);
  const forProcessor = await readNear(files, file, 'chat_template.json', fieldsSchema);
  const own = await readNear(files, file, 'tokenizer_config.json', fieldsSchema);
  const config = { ...specialTokens, ...forProcessor, ...own };
  // An old config doesn't list the added tokens. Two other files do, and they then override the config.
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
export function endTokensOf(
  { added_tokens: added, model }: TokenizerFile,
  config: Fields,
): number[] {
  const end = contentOf(config.eos_token);
  const inConfig = Object.entries(fieldsSchema.safeParse(config.added_tokens_decoder).data ?? {});
  const id: unknown =
    added.find(({ content }) => content === end)?.id ??
    inConfig.find(([, token]) => contentOf(token) === end)?.[0] ??
    Object.entries(model.vocab ?? {}).find(([token]) => token === end)?.[1];
  return z.array(z.coerce.number().int().nonnegative()).catch([]).parse([id]);
}

/** Whether `storeTokenizer` would find one: a tokenizer.json, or the vocabulary of an older model. */
export async function hasTokenizer(files: ModelFiles, file: string): Promise<boolean> {
  if (files.near(file, 'tokenizer.json') !== undefined) return true;
  return (await tokenizerOfVocabulary(files, file)) !== undefined;
}

/** Stores the tokenizer, and its config with the chat templates inside, as plain UTF-8 JSON. */
export async function storeTokenizer(
  { files, blobs }: Job,
  file: string,
): Promise<Pick<LanguageManifest, 'tokenizer' | 'tokenizer_config' | 'end_tokens'>> {
  const tokenizer =
    (await readNear(files, file, 'tokenizer.json', tokenizerSchema)) ??
    tokenizerSchema.optional().parse(await tokenizerOfVocabulary(files, file));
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
