import { z } from 'zod';
import { asStagecoachError } from '../../../shared/errors.ts';
import type { TensorInfo } from '../../../shared/tensor.ts';
import { NO_EMBEDDINGS, type BlobRef, type Embedding, type PlainManifest } from '../manifest.ts';
import type { Job } from './job.ts';
import { storeTokenizer } from './language-files.ts';
import { SentenceModel, type Modules, type TextSettings } from './sentence-modules.ts';
import { Unserved } from './tasks/reader.ts';

const TEXT_INPUTS = ['input_ids', 'attention_mask', 'token_type_ids', 'position_ids'];
const STATE_OUTPUTS = ['last_hidden_state', 'token_embeddings'];
const POOLED_OUTPUT = 'sentence_embedding';
const USUAL_MAX_TOKENS = 512;

/** transformers writes 1e30 for a tokenizer without a limit, and -1 for a model without one. */
const limit = z.int().positive().optional().catch(undefined);
const configSchema = z
  .object({
    model_max_length: limit,
    max_position_embeddings: limit,
    n_positions: limit,
    architectures: z.array(z.string()).optional().catch(undefined),
    is_causal: z.boolean().optional().catch(undefined),
  })
  .catch({});

/** The graph's own pooled output, as it is. */
const AS_IT_IS: Modules = { pooling: ['first'], pools_prompt: true, steps: [], normalize: false };
const NO_TEXT_SETTINGS: TextSettings = { prompts: [], lowersCase: false };

/** Adds what /v1/embeddings needs to a text encoder. Any other graph comes back as it is. */
export async function withEmbedding(
  job: Job,
  manifest: PlainManifest,
  file: string,
): Promise<PlainManifest> {
  const { inputs, outputs } = manifest;
  const isEncoder =
    inputs.some(({ name }) => name === 'input_ids') &&
    outputs.some(({ name }) => name === POOLED_OUTPUT || STATE_OUTPUTS.includes(name));
  if (!isEncoder && job.files.near(file, 'modules.json') === undefined) return manifest;
  try {
    const { embedding, notes } = await embeddingOf(job, manifest, file);
    return { ...manifest, embedding, notes: [...manifest.notes, ...notes] };
  } catch (error) {
    if (!(error instanceof Unserved)) throw error;
    return { ...manifest, notes: [...manifest.notes, `${NO_EMBEDDINGS}${error.message}.`] };
  }
}

async function embeddingOf(
  job: Job,
  { inputs, outputs }: PlainManifest,
  file: string,
): Promise<{ embedding: Embedding; notes: string[] }> {
  const { files } = job;
  const other = inputs.find(({ name, optional }) => !optional && !TEXT_INPUTS.includes(name));
  if (other) throw new Unserved(`its graph takes "${other.name}" besides the text`);
  const pooled = outputs.find(({ name }) => name === POOLED_OUTPUT);
  const states = outputs.find(({ name }) => STATE_OUTPUTS.includes(name));
  if (!(states ?? pooled))
    throw new Unserved(`its graph has no ${STATE_OUTPUTS.join(', ')} or ${POOLED_OUTPUT}`);
  if (files.near(file, 'tokenizer.json') === undefined)
    throw new Unserved('no tokenizer.json lies beside it or one folder up');

  const model = (await SentenceModel.near(files, file)) ?? (await originalOf(job, pooled));
  const settings = (await model?.textSettings()) ?? NO_TEXT_SETTINGS;
  const config = configSchema.parse(await files.jsonNear(file, 'config.json'));
  const notes: string[] = [];
  let after = await afterGraph(job, model, { states, pooled }, notes);
  if (!after) {
    // Without modules, sentence-transformers chooses the pooling in the same way.
    const isCausal =
      config.architectures?.[0]?.endsWith('ForCausalLM') && config.is_causal !== false;
    const how = isCausal ? "the last token's state" : 'the mean over tokens';
    notes.push(`No modules.json says how it pools, so its embeddings are ${how}, normalised.`);
    const pooling = [isCausal ? ('last' as const) : ('mean' as const)];
    after = { ...AS_IT_IS, output: states?.name ?? '', pooling, normalize: true };
  }
  const { maxTokens, lowersCase, ...text } = settings;
  const named = text.prompts.filter((prompt) => prompt.text !== '').map(({ name }) => `"${name}"`);
  if (named.length > 0) {
    const usual = text.default_prompt === undefined ? 'none' : `"${text.default_prompt}"`;
    notes.push(
      `It has the prompts ${named.join(', ')}. A request without a prompt_name gets ${usual}.`,
    );
  }

  const fixed = inputs.find(({ name }) => name === 'input_ids')?.shape?.[1];
  const limits = [
    typeof fixed === 'number' ? fixed : undefined,
    maxTokens ??
      configSchema.parse(await files.jsonNear(file, 'tokenizer_config.json')).model_max_length,
    config.max_position_embeddings,
  ].filter((value) => value !== undefined);
  const { tokenizer, tokenizer_config } = await storeTokenizer(job, file);
  const embedding: Embedding = {
    tokenizer: lowersCase ? await withLowercase(job, tokenizer) : tokenizer,
    tokenizer_config,
    ...text,
    ...after,
    max_tokens: limits.length > 0 ? Math.min(...limits) : (config.n_positions ?? USUAL_MAX_TOKENS),
  };
  return { embedding, notes };
}

/** An ONNX copy on the hub often leaves the modules behind in the repository that it was made from. */
async function originalOf({ files }: Job, pooled?: TensorInfo): Promise<SentenceModel | undefined> {
  const base = await files.baseModel().catch((error: unknown) => {
    // A graph that pools by itself works without the modules, and the original is often gated.
    if (pooled) return undefined;
    const reason = asStagecoachError(error).message.replace(/\.$/, '');
    throw new Unserved(`only the model that it was made from says how it pools (${reason})`);
  });
  if (!base) return undefined;
  return SentenceModel.near(base, '').catch((error: unknown) => {
    if (pooled) return undefined;
    throw error;
  });
}

/** Which output to take, and what to do with it. Undefined if nothing says. */
async function afterGraph(
  job: Job,
  model: SentenceModel | undefined,
  { states, pooled }: Record<'states' | 'pooled', TensorInfo | undefined>,
  notes: string[],
): Promise<(Modules & { output: string }) | undefined> {
  if (model && states) {
    try {
      const width = states.shape?.at(-1);
      const modules = await model.storeModules(job, typeof width === 'number' ? width : undefined);
      return { ...modules, output: states.name };
    } catch (error) {
      // A graph that was exported with its modules needs none of ours.
      if (!(pooled && error instanceof Unserved)) throw error;
      notes.push(`Its embeddings are its graph's own ${pooled.name}, because ${error.message}.`);
    }
  }
  if (!pooled) return undefined;
  if (await model?.leavesOutPrompts())
    throw new Unserved('its graph pools all tokens, and "include_prompt" is false');
  return { ...AS_IT_IS, output: pooled.name, normalize: model?.endsInNormalize() ?? false };
}

/** Lowers the case first of all, as `do_lower_case` does. Special tokens are found before that. */
async function withLowercase({ blobs }: Job, stored: BlobRef): Promise<BlobRef> {
  const tokenizer = JSON.parse((await blobs.read(stored.hash)).toString()) as {
    normalizer?: { type?: string; normalizers?: { type?: string }[] } | null;
  };
  const { normalizer } = tokenizer;
  const steps = normalizer?.normalizers ?? (normalizer ? [normalizer] : []);
  if (steps.some(({ type }) => type === 'Lowercase')) return stored;
  tokenizer.normalizer = { type: 'Sequence', normalizers: [{ type: 'Lowercase' }, ...steps] };
  return blobs.write([Buffer.from(JSON.stringify(tokenizer))]);
}
