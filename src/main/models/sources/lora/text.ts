// The tokenizer, chat template and generation config that a trainer has saved beside an adapter.
import { z } from 'zod';
import { StagecoachError } from '../../../../shared/errors.ts';
import { greatest } from '../../../../shared/lists.ts';
import type { Blobs } from '../../blobs.ts';
import type { AdapterManifest, BlobRef } from '../../manifest.ts';
import type { Job } from '../job.ts';
import { readLanguageFacts } from '../language-facts.ts';
import { endTokensOf, readConfig, readNear, tokenizerSchema } from '../language-files.ts';
import { besideFile } from '../model-files.ts';
import type { Base } from './base.ts';
import { anotherBase } from './lora.ts';

const TOKENIZER_FILES = [
  ...['tokenizer.json', 'tokenizer_config.json', 'special_tokens_map.json', 'added_tokens.json'],
  ...['chat_template.jinja', 'chat_template.json', 'additional_chat_templates/default.jinja'],
];
/** Trainers give a few spare tokens other texts. Another model's tokenizer agrees in hardly any. */
const LEAST_AGREEMENT = 0.9;

type Text = Pick<
  AdapterManifest,
  'tokenizer' | 'tokenizer_config' | 'sampling' | 'end_tokens' | 'notes'
>;
type Tokenizer = z.infer<typeof tokenizerSchema>;

/** As with transformers, what lies beside the adapter is used in place of the base's. */
export async function storeText(job: Job, file: string, base: Base, store: Blobs): Promise<Text> {
  const { files } = job;
  const isBeside = (name: string): boolean => files.has(besideFile(file, name));
  const own = TOKENIZER_FILES.some(isBeside)
    ? await storeTokenizer(job, file, base, store, isBeside('tokenizer.json'))
    : { end_tokens: [], notes: [] };
  if (!isBeside('generation_config.json')) return own;
  const { sampling, endTokens, notes } = await readLanguageFacts(files, file);
  return {
    ...own,
    sampling,
    end_tokens: [...new Set([...own.end_tokens, ...endTokens])],
    notes: [...own.notes, 'It uses its own generation config.', ...notes],
  };
}

async function storeTokenizer(
  { files, blobs }: Job,
  file: string,
  base: Base,
  store: Blobs,
  hasOwn: boolean,
): Promise<Text> {
  const { manifest } = base;
  const stored = async ({ hash }: BlobRef): Promise<unknown> =>
    JSON.parse((await store.read(hash)).toString());
  const ofBase = tokenizerSchema.parse(await stored(manifest.tokenizer));
  const own = hasOwn ? await readNear(files, file, 'tokenizer.json', tokenizerSchema) : undefined;
  const baseConfig = z.looseObject({}).parse(await stored(manifest.tokenizer_config));
  const given = await readConfig(files, file, own ?? ofBase);
  const template: unknown = given.chat_template ?? baseConfig.chat_template;
  const config = { ...(own ? {} : baseConfig), ...given, chat_template: template };
  checkTokens(base, ofBase, own ?? ofBase, given);
  const ifNew = async (json: unknown, { hash }: BlobRef): Promise<BlobRef | undefined> => {
    const blob = await blobs.write([Buffer.from(JSON.stringify(json))]);
    return blob.hash === hash ? undefined : blob;
  };
  const tokenizer = own && (await ifNew(own, manifest.tokenizer));
  const tokenizerConfig = await ifNew(config, manifest.tokenizer_config);
  const hasTemplate = JSON.stringify(template) !== JSON.stringify(baseConfig.chat_template);
  const used = [
    tokenizer ? 'tokenizer' : tokenizerConfig && 'tokenizer config',
    hasTemplate && 'chat template',
  ].filter(Boolean);
  return {
    tokenizer,
    tokenizer_config: tokenizerConfig,
    end_tokens: endTokensOf(own ?? ofBase, config),
    notes: used.length > 0 ? [`It uses its own ${used.join(' and ')}, and not the base's.`] : [],
  };
}

function idsOf({ model, added_tokens: added }: Tokenizer): Map<unknown, unknown> {
  const { vocab = {} } = model;
  // A Unigram model lists its tokens, each with a score.
  const listed = Array.isArray(vocab)
    ? vocab.map((entry: unknown, id) => [[entry].flat()[0], id] as const)
    : Object.entries(Object(vocab) as object);
  return new Map<unknown, unknown>([
    ...listed,
    ...added.map(({ content, id }) => [content, id] as const),
  ]);
}

function checkTokens(
  base: Base,
  ofBase: Tokenizer,
  own: Tokenizer,
  config: Record<string, unknown>,
): void {
  const [known, ids] = [idsOf(ofBase), idsOf(own)];
  const agreeing = [...ids].filter(([token, id]) => known.get(token) === id).length;
  if (agreeing < LEAST_AGREEMENT * Math.min(ids.size, known.size))
    throw anotherBase(base, 'its tokenizer has other tokens');
  const listed = Object.keys(Object(config.added_tokens_decoder) as object);
  const [last, lastOfBase] = [[...ids.values(), ...listed], [...known.values()]].map((all) =>
    greatest(all.map(Number)),
  );
  const count = Math.max(base.manifest.vocabulary_size, (lastOfBase ?? 0) + 1);
  if ((last ?? 0) < count) return;
  throw new StagecoachError(
    'weight_format_unsupported',
    `The adapter's tokenizer adds tokens up to ${last ?? 0}, and "${base.name}" has embeddings for ${count}.`,
    "Merge the adapter into the enlarged base that it was trained on, as PEFT's merge_and_unload does, and add the result.",
  );
}
