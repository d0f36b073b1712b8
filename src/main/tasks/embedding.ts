// The embedding task: texts become tokens, an encoder runs on them, and its states become one vector each.
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { at, commonLength, greatest, sum } from '../../shared/lists.ts';
import {
  isGraph,
  weightsOfSteps,
  type BlobRef,
  type Embedding,
  type GraphManifest,
  type Manifest,
  type Model,
} from '../models/manifest.ts';
import { applyStep, normalized, pool } from './encoder/pooling.ts';
import { reportCuts, runTexts } from './encoder/run-texts.ts';
import { MAX_INPUTS, task, type TaskJob } from './task.ts';
import type { Encoding } from './text/encodings.ts';
import type { Tokenizer } from './text/text-program.ts';

export interface Embeddings {
  readonly vectors: readonly Float32Array[];
  readonly tokenCount: number;
  /** The indexes of the inputs that were cut to `maxTokens`. */
  readonly truncated: readonly number[];
  readonly maxTokens: number;
}

interface EmbedRequest {
  /** Texts, or lists of token ids, which get no prompt. */
  readonly inputs: readonly (string | number[])[];
  /** Whether the client says that its ids come from this model's tokenizer. */
  readonly hasOwnIds?: boolean;
  readonly promptName?: string;
  /** How many of each vector's first values to keep. */
  readonly dimensions?: number;
  /** If false, an input that is longer than the model reads is refused. */
  readonly truncate?: boolean;
  /** In place of what the model's own modules say. */
  readonly normalize?: boolean;
}

/** One input, ready to run. */
interface Tokenized extends Encoding {
  /** Pooling leaves out the tokens before this one. */
  readonly firstPooled: number;
}

/** Of how many models the weights of the modules after pooling stay in memory. */
const KEPT_MODELS = 2;

const invalid = (message: string, remedy: string, param = 'input'): StagecoachError =>
  new StagecoachError('invalid_request', message, remedy, param);

const foreignIds = (): StagecoachError =>
  invalid(
    '"input" holds token ids that are not evidently this model\'s; clients make them with OpenAI\'s tokenizer.',
    'Send text: give LangChain\'s OpenAIEmbeddings check_embedding_ctx_length=False. The model\'s own ids can go in "input_ids".',
  );

type EncoderManifest = GraphManifest & { embedding: Embedding };
type Encoder = Model<EncoderManifest>;

/** For each model's id, the weights of its modules by their hashes. */
const modules = new LRUCache<string, Map<string, Float32Array>>({ max: KEPT_MODELS });

const similaritySchema = z.strictObject({
  source_sentence: z.string(),
  sentences: z.array(z.string()).max(MAX_INPUTS),
});

export const EMBEDDING = task({
  name: 'feature-extraction',
  takes: 'text',
  input: z.union(
    [z.string(), similaritySchema],
    'expected a text, or {"source_sentence", "sentences"}',
  ),
  parameters: z.strictObject({
    prompt_name: z.string().optional(),
    dimensions: z.int().positive().optional(),
    truncate: z.boolean().optional(),
    normalize: z.boolean().optional(),
    encoding_format: z.literal('float').optional(),
  }),
  supports: (manifest: Manifest): manifest is EncoderManifest =>
    isGraph(manifest) && manifest.embedding !== undefined,
  describe: ({ embedding }) => ({ max_tokens: embedding.max_tokens }),
  async run(job, inputs, { prompt_name: promptName, ...parameters }) {
    const texts = inputs.flatMap((input) =>
      typeof input === 'string' ? [input] : [input.source_sentence, ...input.sentences],
    );
    if (texts.length > MAX_INPUTS + 1)
      throw invalid(`There are more than ${MAX_INPUTS} texts.`, 'Send fewer at a time.', 'inputs');
    const { vectors } = await embed(job, { ...parameters, promptName, inputs: texts });
    let next = 0;
    return inputs.map((input) => {
      const vector = at(vectors, next++);
      if (typeof input === 'string') return Array.from(vector);
      return input.sentences.map(() => cosine(vector, at(vectors, next++)));
    });
  },
});

export async function embed(
  job: TaskJob<EncoderManifest>,
  request: EmbedRequest,
): Promise<Embeddings> {
  const { embedding } = job.model.manifest;
  const inputs = await prepare(job.model, request, job.text.tokenizerOf(embedding, job.signal));
  const truncated = reportCuts(job, embedding, inputs, request.truncate);
  const floatsOf = await weightsOf(job);
  const vectors = await runTexts(job, embedding, inputs, (output, index) => {
    const { ids, firstPooled } = at(inputs, index);
    let vector = pool(output, embedding.pooling, { start: firstPooled, end: ids.length });
    for (const step of embedding.steps) vector = applyStep(step, vector, floatsOf);
    return finish(vector, embedding, request);
  });
  const tokenCount = sum(inputs.map(({ ids }) => ids.length));
  return { vectors, tokenCount, truncated, maxTokens: embedding.max_tokens };
}

function cosine(first: Float32Array, second: Float32Array): number {
  const other = normalized(second);
  return sum(normalized(first).map((value, index) => value * at(other, index)));
}

async function weightsOf({
  model,
  blobs,
}: TaskJob<EncoderManifest>): Promise<(blob: BlobRef) => Float32Array> {
  const weights = modules.get(model.id) ?? new Map<string, Float32Array>();
  modules.set(model.id, weights);
  for (const { hash } of weightsOfSteps(model.manifest.embedding.steps)) {
    if (weights.has(hash)) continue;
    const bytes = new Uint8Array(await blobs.read(hash));
    weights.set(hash, new Float32Array(bytes.buffer, 0, bytes.length >> 2));
  }
  return ({ hash }) => weights.get(hash) ?? new Float32Array();
}

/** Checks and tokenises all inputs, so that a wrong one fails before the model loads. */
async function prepare(
  model: Encoder,
  request: EmbedRequest,
  tokenizer: Tokenizer,
): Promise<Tokenized[]> {
  const { max_tokens: most, pools_prompt: poolsPrompt } = model.manifest.embedding;
  await checkIds(request, tokenizer);
  const prompt = promptOf(model, request.promptName);
  const unpooled = poolsPrompt || prompt === '' ? 0 : await lengthOf(prompt, most, tokenizer);
  const texts = request.inputs.filter((input) => typeof input === 'string');
  const encodings = await tokenizer.encodeAll(
    texts.map((text) => [prompt + text]),
    most,
  );
  let next = 0;
  return request.inputs.map((input, index) => {
    const tokenized =
      typeof input === 'string'
        ? { ...at(encodings, next++), firstPooled: unpooled }
        : { ids: input.slice(0, most), isCut: input.length > most, firstPooled: 0 };
    if (tokenized.ids.length > tokenized.firstPooled) return tokenized;
    throw invalid(`Input ${index} has no tokens.`, 'Leave it out.');
  });
}

/** Throws unless the inputs that are token ids come from this model's tokenizer. */
async function checkIds({ inputs, hasOwnIds }: EmbedRequest, tokenizer: Tokenizer): Promise<void> {
  const lists = inputs.filter((input) => typeof input !== 'string');
  if (lists.length === 0) return;
  if (!hasOwnIds && !(await areFramed(lists, tokenizer))) throw foreignIds();
  // An id beyond the vocabulary has no bytes. Not every device would fail on such an id.
  const [bytes] = await tokenizer.bytesOf([greatest(lists.flat())]);
  if (bytes?.length) return;
  if (!hasOwnIds) throw foreignIds();
  const message = 'A token in "input_ids" is outside the vocabulary.';
  throw invalid(message, "Send text, or this model's own ids.", 'input_ids');
}

/**
 * Whether every list both opens and closes with the model's special tokens. OpenAI's clients send ids
 * of OpenAI's tokenizer, and many of those are valid here too, for other words. Checking one end would
 * not do: T5 closes with the id of OpenAI's quotation mark.
 */
async function areFramed(lists: readonly number[][], tokenizer: Tokenizer): Promise<boolean> {
  const frame = await tokenizer.encode('');
  const opening = commonLength(frame, await tokenizer.encode('a'));
  const closing = frame.slice(opening);
  const isFramed = (ids: readonly number[]): boolean =>
    commonLength(frame, ids) >= opening &&
    commonLength(closing, ids.slice(opening).slice(-closing.length)) === closing.length;
  return opening > 0 && closing.length > 0 && lists.every(isFramed);
}

/** How many tokens a prompt has, without the special token that closes it. */
async function lengthOf(prompt: string, most: number, tokenizer: Tokenizer): Promise<number> {
  const ids = await tokenizer.encode(prompt, most);
  // Both ways are compared, since a space alone may decode to nothing too.
  const [skipped] = await tokenizer.decode([ids.slice(-1)], { skipsSpecial: true });
  const [kept] = await tokenizer.decode([ids.slice(-1)], { skipsSpecial: false });
  return skipped === kept ? ids.length : ids.length - 1;
}

function promptOf({ name, manifest }: Encoder, wanted = manifest.embedding.default_prompt): string {
  const { prompts } = manifest.embedding;
  const prompt = prompts.find((candidate) => candidate.name === wanted);
  if (prompt || wanted === undefined) return prompt?.text ?? '';
  const names = prompts.map((candidate) => `"${candidate.name}"`).join(', ');
  const remedy = names ? `Its prompts are: ${names}.` : 'Leave it out.';
  throw invalid(`"${name}" has no prompt "${wanted}".`, remedy, 'prompt_name');
}

/** A request's `dimensions` cut the vector before it is normalised, as at OpenAI. The model's own cut it after. */
function finish(
  vector: Float32Array,
  embedding: Embedding,
  { dimensions, normalize = embedding.normalize }: EmbedRequest,
): Float32Array {
  if (dimensions !== undefined && dimensions > vector.length) {
    const message = `${dimensions} dimensions were asked for; the model gives ${vector.length}.`;
    throw invalid(message, 'Ask for fewer.', 'dimensions');
  }
  const kept = vector.slice(0, dimensions);
  const scaled = normalize ? normalized(kept) : kept;
  return scaled.slice(0, dimensions ?? embedding.dimensions);
}
