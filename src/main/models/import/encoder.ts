import { z } from 'zod';
import { ignore } from '../../../shared/waiting.ts';
import type { Embedding, PlainManifest } from '../manifest.ts';
import type { Job } from './job.ts';
import { storeTokenizer } from './language-files.ts';
import type { ModelFiles } from './model-files.ts';

const TEXT_INPUTS = ['input_ids', 'attention_mask', 'token_type_ids', 'position_ids'];
const USUAL_MAX_TOKENS = 512;

/** sentence-transformers' names: as a flag of the older config, and as the newer one's value. */
const POOLINGS = [
  { flag: 'cls_token', name: 'cls', pooling: 'first' },
  { flag: 'mean_tokens', name: 'mean', pooling: 'mean' },
  { flag: 'max_tokens', name: 'max', pooling: 'max' },
  { flag: 'lasttoken', name: 'lasttoken', pooling: 'last' },
] as const;

const modulesSchema = z.array(z.object({ path: z.string(), type: z.string() }));
const limit = z.number().positive().optional().catch(undefined);
const limitsSchema = z
  .object({ max_seq_length: limit, model_max_length: limit, max_position_embeddings: limit })
  .catch({});

type Recipe = Pick<Embedding, 'pooling' | 'normalize'> & { readonly maxTokens?: number };

/** What sentence-transformers does after the graph, or why we can't. Undefined if no file says. */
async function readRecipe(files: ModelFiles, file: string): Promise<Recipe | string | undefined> {
  const modules = modulesSchema.safeParse(await files.jsonNear(file, 'modules.json')).data;
  if (!modules) return undefined;
  const kinds = modules.map(({ type }) => type.split('.').at(-1) ?? '');
  const unknown = kinds.find((kind) => !['Transformer', 'Pooling', 'Normalize'].includes(kind));
  if (unknown !== undefined) return `its ${unknown} module is not in the graph`;
  const folder = modules[kinds.indexOf('Pooling')]?.path ?? '1_Pooling';
  const config = z
    .looseObject({})
    .catch({})
    .parse(await files.jsonNear(file, `${folder}/config.json`));
  const flags = Object.keys(config).filter(
    (key) => key.startsWith('pooling_mode_') && config[key] === true,
  );
  const known = POOLINGS.find(
    ({ flag, name }) => flags.join() === `pooling_mode_${flag}` || config.pooling_mode === name,
  );
  if (!known)
    return `its pooling (${flags.join(', ') || `${folder}/config.json`}) is not one that Stagecoach has`;
  const { max_seq_length: maxTokens } = limitsSchema.parse(
    await files.jsonNear(file, 'sentence_bert_config.json'),
  );
  return { pooling: known.pooling, normalize: kinds.includes('Normalize'), maxTokens };
}

/** Adds what /v1/embeddings needs to a text encoder. Any other graph comes back as it is. */
export async function withEmbedding(
  job: Job,
  manifest: PlainManifest,
  file: string,
): Promise<PlainManifest> {
  const { files } = job;
  const { inputs, outputs, notes } = manifest;
  const takesText =
    inputs.some(({ name }) => name === 'input_ids') &&
    inputs.every(({ name, optional }) => optional ?? TEXT_INPUTS.includes(name));
  const pooled = outputs.find(({ name }) => name === 'sentence_embedding');
  const output =
    pooled ??
    outputs.find(({ name }) => name === 'last_hidden_state' || name === 'token_embeddings');
  if (!takesText || !output || files.near(file, 'tokenizer.json') === undefined) return manifest;

  // An ONNX copy on the hub often leaves the recipe behind in the repository that it was made from.
  const original = async (): Promise<Recipe | string | undefined> => {
    const base = await files.baseModel();
    return base && readRecipe(base, '');
  };
  const found = (await readRecipe(files, file)) ?? (await original().catch(ignore));
  if (typeof found === 'string' && !pooled)
    return { ...manifest, notes: [...notes, `It gives no embeddings: ${found}.`] };
  const recipe = found instanceof Object ? found : undefined;

  const fixed = inputs.find(({ name }) => name === 'input_ids')?.shape?.[1];
  const limits = [
    typeof fixed === 'number' ? fixed : undefined,
    recipe?.maxTokens ??
      limitsSchema.parse(await files.jsonNear(file, 'tokenizer_config.json')).model_max_length,
    limitsSchema.parse(await files.jsonNear(file, 'config.json')).max_position_embeddings ??
      USUAL_MAX_TOKENS,
  ];
  const { tokenizer, tokenizer_config } = await storeTokenizer(job, file);
  const embedding: Embedding = {
    tokenizer,
    tokenizer_config,
    output: output.name,
    pooling: pooled ? 'first' : (recipe?.pooling ?? 'mean'),
    normalize: recipe?.normalize ?? !pooled,
    max_tokens: Math.floor(Math.min(...limits.map((value) => value ?? Infinity))),
  };
  const guess =
    'No modules.json says how it pools, so its embeddings are the mean over tokens, normalised.';
  return { ...manifest, embedding, notes: recipe || pooled ? notes : [...notes, guess] };
}
