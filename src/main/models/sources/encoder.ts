// Reads how a text encoder's states become embeddings.
import { asStagecoachError } from '../../../shared/errors.ts';
import type { TensorInfo } from '../../../shared/tensor.ts';
import type { BlobRef, Embedding } from '../manifest.ts';
import type { Job } from './job.ts';
import { SentenceModel, type Modules, type TextSettings } from './sentence-modules.ts';
import { outputOf, Unserved, type Clues } from './tasks/reader.ts';
import { checkTextInputs, readTextInput } from './tasks/text-input.ts';

const STATE_OUTPUTS = ['last_hidden_state', 'token_embeddings'];
const POOLED_OUTPUT = 'sentence_embedding';

/** The graph's own pooled output, as it is. */
const AS_IT_IS: Modules = { pooling: ['first'], pools_prompt: true, steps: [], normalize: false };
const NO_TEXT_SETTINGS: TextSettings = { prompts: [], lowersCase: false };

export function looksLikeEncoder({
  job,
  file,
  inputs,
  outputs,
}: Omit<Clues, 'config' | 'architecture'>): boolean {
  const hasPorts =
    inputs.some(({ name }) => name === 'input_ids') &&
    outputs.some(({ name }) => name === POOLED_OUTPUT || STATE_OUTPUTS.includes(name));
  return hasPorts || job.files.near(file, 'modules.json') !== undefined;
}

type Outputs = Partial<Record<'states' | 'pooled', TensorInfo>>;

/** The output with a state for each token, and the one with a vector for the whole text. */
function outputsOf(clues: Clues): Outputs {
  const { outputs, said } = clues;
  const pooled = outputs.find(({ name }) => name === POOLED_OUTPUT);
  const states = outputs.find(({ name }) => STATE_OUTPUTS.includes(name));
  if ((states ?? pooled) && said?.output === undefined) return { states, pooled };
  if (!said) throw new Unserved(`its graph has no ${STATE_OUTPUTS.join(', ')} or ${POOLED_OUTPUT}`);
  const output = outputOf(clues, STATE_OUTPUTS);
  return output.shape?.length === 2 ? { pooled: output } : { states: output };
}

export async function embeddingOf(
  clues: Clues,
): Promise<{ embedding: Embedding; notes: string[] }> {
  const { job, file, said } = clues;
  checkTextInputs(clues.inputs);
  const { states, pooled } = outputsOf(clues);
  const model = (await SentenceModel.near(job.files, file)) ?? (await originalOf(job, pooled));
  // A stored model keeps its prompts and its modules, unless files come that say otherwise.
  const earlier = !model && clues.earlier && 'steps' in clues.earlier ? clues.earlier : undefined;
  const { maxTokens, lowersCase, ...text } = (await model?.textSettings()) ?? {
    ...NO_TEXT_SETTINGS,
    ...earlier,
  };
  const { tokenizer, ...input } = await readTextInput(clues, maxTokens);
  const notes: string[] = [];
  const isUndone = clues.withdrawn?.some((key) => key === 'pooling' || key === 'output');
  const keepsModules = earlier && !isUndone && earlier.output === (said?.output ?? earlier.output);
  let after = keepsModules ? earlier : await afterGraph(job, model, { states, pooled }, notes);
  if (said?.pooling) {
    if (!states) throw new Unserved('its graph pools by itself, so no pooling can be chosen');
    const own = after?.output === states.name ? after : { ...AS_IT_IS, normalize: true };
    after = { ...own, output: states.name, pooling: [said.pooling] };
  }
  if (!after) {
    // Without modules, sentence-transformers chooses the pooling in the same way.
    const isCausal = clues.architecture.endsWith('ForCausalLM') && clues.config.is_causal !== false;
    const how = isCausal ? "the last token's state" : 'the mean over tokens';
    notes.push(`No modules.json says how it pools, so its embeddings are ${how}, normalised.`);
    const pooling = [isCausal ? ('last' as const) : ('mean' as const)];
    after = { ...AS_IT_IS, output: states?.name ?? '', pooling, normalize: true };
  }
  const named = text.prompts.filter((prompt) => prompt.text !== '').map(({ name }) => `"${name}"`);
  if (named.length > 0) {
    const usual = text.default_prompt === undefined ? 'none' : `"${text.default_prompt}"`;
    notes.push(
      `It has the prompts ${named.join(', ')}. A request without a prompt_name gets ${usual}.`,
    );
  }

  const embedding: Embedding = {
    ...text,
    ...after,
    ...input,
    tokenizer: lowersCase ? await withLowercase(job, tokenizer) : tokenizer,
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
  { states, pooled }: Outputs,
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
