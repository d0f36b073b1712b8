// The embedding task: texts become tokens, an encoder runs on them, and its states become one vector each.
import { LRUCache } from 'lru-cache';
import { StagecoachError } from '../../shared/errors.ts';
import { commonLength, greatest, sum } from '../../shared/lists.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { findTensor, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import { runGraph } from '../engine/run-graph.ts';
import {
  NO_EMBEDDINGS,
  weightsOfSteps,
  type BlobRef,
  type Embedding,
  type Manifest,
  type Model,
  type PlainManifest,
} from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import type { Routes } from '../placement/routes.ts';
import { applyStep, normalized, pool } from './pooling.ts';
import type { TextProgram, Tokenizer } from './text/text-program.ts';

export interface Embeddings {
  readonly model: string;
  readonly vectors: readonly Float32Array[];
  readonly tokenCount: number;
  /** The indexes of the inputs that were cut to `maxTokens`. */
  readonly truncated: readonly number[];
  readonly maxTokens: number;
}

interface EmbedRequest {
  readonly model?: string;
  /** Texts, or lists of token ids, which get no prompt. */
  readonly inputs: readonly (string | number[])[];
  /** Whether the client says that its ids come from this model's tokenizer. */
  readonly hasOwnIds?: boolean;
  readonly promptName?: string;
  /** How many of each vector's first values to keep. */
  readonly dimensions?: number;
  /** If false, an input that is longer than the model reads is refused. */
  readonly truncate?: boolean;
}

/** One input, ready to run. */
interface Tokenized {
  readonly ids: number[];
  readonly isCut: boolean;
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

type Encoder = Model<PlainManifest & { embedding: Embedding }>;

export const EMBEDDING = {
  name: 'feature-extraction',
  supports: (manifest: Manifest) => manifest.kind === 'graph' && manifest.embedding !== undefined,
} as const;

const isEncoder = (model: Model): model is Encoder => EMBEDDING.supports(model.manifest);

/** Turns texts into vectors with an encoder model. */
export class Embedder {
  /** For each model's id, the weights of its modules by their hashes. */
  private readonly modules = new LRUCache<string, Map<string, Float32Array>>({ max: KEPT_MODELS });

  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly text: TextProgram,
  ) {}

  async embed(request: EmbedRequest, signal: AbortSignal): Promise<Embeddings> {
    const model = await this.encoderFor(request.model, signal);
    const { manifest } = model;
    const { embedding } = manifest;
    const inputs = await prepare(model, request, this.text.tokenizerOf(embedding, signal));
    const floatsOf = await this.weightsOf(model);
    const needed = manifest.inputs.filter(({ optional }) => !optional);
    const vectors: Float32Array[] = [];
    await this.routes.use(model, { signal }, async (route) => {
      // Each run takes one text: nothing is spent on padding, and a vector can't depend on its neighbours.
      for (const { ids, firstPooled } of inputs) {
        const feeds = needed.map((info) => feed(info, ids));
        const outputs = await runGraph(route, manifest, feeds, signal);
        const rows = { start: firstPooled, end: ids.length };
        let vector = pool(findTensor(outputs, embedding.output), embedding.pooling, rows);
        for (const step of embedding.steps) vector = applyStep(step, vector, floatsOf);
        vectors.push(finish(vector, embedding, request.dimensions));
      }
    });
    const tokenCount = sum(inputs.map(({ ids }) => ids.length));
    const truncated = inputs.flatMap(({ isCut }, index) => (isCut ? [index] : []));
    return { model: model.name, vectors, tokenCount, truncated, maxTokens: embedding.max_tokens };
  }

  private async weightsOf({ id, manifest }: Encoder): Promise<(blob: BlobRef) => Float32Array> {
    const weights = this.modules.get(id) ?? new Map<string, Float32Array>();
    this.modules.set(id, weights);
    for (const { hash } of weightsOfSteps(manifest.embedding.steps)) {
      if (weights.has(hash)) continue;
      const bytes = new Uint8Array(await this.library.store.blobs.read(hash));
      weights.set(hash, new Float32Array(bytes.buffer, 0, bytes.length >> 2));
    }
    return ({ hash }) => weights.get(hash) ?? new Float32Array();
  }

  private async encoderFor(name: string | undefined, signal: AbortSignal): Promise<Encoder> {
    const encoders = (await this.library.store.models()).filter(isEncoder);
    const chosen = name ?? (encoders.length === 1 ? encoders[0]?.name : undefined);
    const model = chosen !== undefined && (await this.library.model(chosen, signal));
    if (model && isEncoder(model)) return model;
    const names = encoders.map((encoder) => `"${encoder.name}"`).join(', ');
    const why = model && model.manifest.notes.find((note) => note.startsWith(NO_EMBEDDINGS));
    throw new StagecoachError(
      'wrong_model_kind',
      model
        ? `"${model.name}" ${why ? why.replace(/^It /, '') : 'is not a text encoder with a tokenizer.'}`
        : 'The request names no model.',
      names ? `Set "model" to one of: ${names}.` : 'Add one, such as Xenova/all-MiniLM-L6-v2.',
      'model',
    );
  }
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
  const tokenized: Tokenized[] = [];
  for (const [index, input] of request.inputs.entries()) {
    const isText = typeof input === 'string';
    // One token more than fits shows whether the text is too long.
    let ids = isText ? await tokenizer.encode(prompt + input, most + 1) : input;
    const isCut = ids.length > most;
    if (isCut && request.truncate === false) {
      const message = `Input ${index} is longer than the ${most} tokens that "${model.name}" reads.`;
      throw new StagecoachError('context_exceeded', message, 'Split it.', 'input');
    }
    if (isCut) ids = isText ? await tokenizer.encode(prompt + input, most) : ids.slice(0, most);
    const firstPooled = isText ? unpooled : 0;
    if (ids.length <= firstPooled) throw invalid(`Input ${index} has no tokens.`, 'Leave it out.');
    tokenized.push({ ids, isCut, firstPooled });
  }
  return tokenized;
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

/** One input of an encoder. A graph of a fixed length gets zeros after the tokens. */
function feed({ name, dtype, shape }: TensorInfo, ids: readonly number[]): Tensor {
  const values = new Array<number>(typeof shape?.[1] === 'number' ? shape[1] : ids.length).fill(0);
  ids.forEach((id, position) => {
    values[position] = { input_ids: id, attention_mask: 1, position_ids: position }[name] ?? 0;
  });
  return tensorOf(name, dtype ?? 'int64', [1, values.length], values);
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
function finish(vector: Float32Array, embedding: Embedding, dimensions?: number): Float32Array {
  if (dimensions !== undefined && dimensions > vector.length) {
    const message = `${dimensions} dimensions were asked for; the model gives ${vector.length}.`;
    throw invalid(message, 'Ask for fewer.', 'dimensions');
  }
  const kept = vector.slice(0, dimensions);
  const scaled = embedding.normalize ? normalized(kept) : kept;
  return scaled.slice(0, dimensions ?? embedding.dimensions);
}
