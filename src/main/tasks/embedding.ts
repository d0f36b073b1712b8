import { LRUCache } from 'lru-cache';
import { StagecoachError } from '../../shared/errors.ts';
import { commonLength } from '../../shared/lists.ts';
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
import type { TextProgram } from './text/text-program.ts';

export interface Embeddings {
  readonly model: string;
  readonly vectors: readonly Float32Array[];
  readonly tokenCount: number;
  /** The indexes of the inputs that were cut to `maxTokens`. */
  readonly truncated: readonly number[];
  readonly maxTokens: number;
}

export interface EmbedRequest {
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

const KEPT_MODULES = 2;
const WITHOUT_SPECIAL = {
  skipsSpecial: true,
  spacesSpecial: false,
  shown: [],
  keepsThoughts: false,
};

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
  /** By the model's id: its modules' weights, by hash. */
  private readonly modules = new LRUCache<string, Map<string, Float32Array>>({ max: KEPT_MODULES });

  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly text: TextProgram,
  ) {}

  async embed(request: EmbedRequest, signal: AbortSignal): Promise<Embeddings> {
    const model = await this.encoderFor(request.model, signal);
    const { manifest } = model;
    const { embedding } = manifest;
    if (!request.hasOwnIds) await this.refuseForeignIds(embedding, request.inputs, signal);
    await this.refuseUnknownIds(embedding, request, signal);
    const prompt = promptOf(model, request.promptName);
    const promptTokens = await this.unpooledTokens(embedding, prompt, signal);
    const floatsOf = await this.weightsOf(model);
    return this.routes.use(model, { signal }, async (route) => {
      const vectors: Float32Array[] = [];
      const truncated: number[] = [];
      const maxTokens = embedding.max_tokens;
      let tokenCount = 0;
      // One text to a run: nothing is spent on padding, and a vector can't depend on its neighbours.
      for (const [index, input] of request.inputs.entries()) {
        const isText = typeof input === 'string';
        const { ids, isCut } = await this.tokensOf(
          embedding,
          isText ? prompt + input : input,
          signal,
        );
        if (isCut && request.truncate === false) {
          const message = `Input ${index} is longer than the ${maxTokens} tokens that "${model.name}" reads.`;
          throw new StagecoachError('context_exceeded', message, 'Split it.', 'input');
        }
        if (isCut) truncated.push(index);
        const rows = { start: isText ? promptTokens : 0, end: ids.length };
        if (rows.end <= rows.start) throw invalid(`Input ${index} has no tokens.`, 'Leave it out.');
        const feeds = manifest.inputs
          .filter(({ optional }) => !optional)
          .map((info) => feed(info, ids));
        const outputs = await runGraph(route, manifest, feeds, signal);
        let vector = pool(findTensor(outputs, embedding.output), embedding.pooling, rows);
        for (const step of embedding.steps) vector = applyStep(step, vector, floatsOf);
        vectors.push(finish(vector, embedding, request.dimensions));
        tokenCount += ids.length;
      }
      return { model: model.name, vectors, tokenCount, truncated, maxTokens };
    });
  }

  /**
   * In OpenAI's protocol, ids are those of its own tokenizer, and many of them are ids of this model
   * too, for other words. So only a list that both opens and closes with the model's special tokens
   * is taken for its own. One end would not do: T5 closes with the id of OpenAI's quotation mark.
   */
  private async refuseForeignIds(
    embedding: Embedding,
    inputs: EmbedRequest['inputs'],
    signal: AbortSignal,
  ): Promise<void> {
    const lists = inputs.filter((input) => typeof input !== 'string');
    if (lists.length === 0) return;
    const frame = await this.text.encode(embedding, '', signal);
    const opening = commonLength(frame, await this.text.encode(embedding, 'a', signal));
    const closing = frame.slice(opening);
    const isFramed = (ids: readonly number[]): boolean =>
      commonLength(frame, ids) >= opening &&
      commonLength(closing, ids.slice(opening).slice(-closing.length)) === closing.length;
    if (opening === 0 || closing.length === 0 || !lists.every(isFramed)) throw foreignIds();
  }

  /** An id beyond the vocabulary has no bytes. Not every device would fail on such an id. */
  private async refuseUnknownIds(
    embedding: Embedding,
    { inputs, hasOwnIds }: EmbedRequest,
    signal: AbortSignal,
  ): Promise<void> {
    const ids = inputs.flatMap((input) => (typeof input === 'string' ? [] : input));
    if (ids.length === 0) return;
    const [bytes] = await this.text.bytesOf(
      embedding,
      [ids.reduce((a, b) => Math.max(a, b))],
      signal,
    );
    if (bytes?.length) return;
    if (!hasOwnIds) throw foreignIds();
    const message = 'A token in "input_ids" is outside the vocabulary.';
    throw invalid(message, "Send text, or this model's own ids.", 'input_ids');
  }

  private async tokensOf(
    embedding: Embedding,
    input: string | number[],
    signal: AbortSignal,
  ): Promise<{ ids: number[]; isCut: boolean }> {
    const most = embedding.max_tokens;
    if (typeof input !== 'string') return { ids: input.slice(0, most), isCut: input.length > most };
    const ids = await this.text.encode(embedding, input, signal, most + 1);
    return ids.length > most
      ? { ids: await this.text.encode(embedding, input, signal, most), isCut: true }
      : { ids, isCut: false };
  }

  /** How many tokens at the start the pooling leaves out: those of the prompt, without its closing special token. */
  private async unpooledTokens(
    embedding: Embedding,
    prompt: string,
    signal: AbortSignal,
  ): Promise<number> {
    if (embedding.pools_prompt || prompt === '') return 0;
    const ids = await this.text.encode(embedding, prompt, signal, embedding.max_tokens);
    const last = [ids.slice(-1)];
    const [plain] = await this.text.decode(embedding, last, WITHOUT_SPECIAL, signal);
    // A space alone may decode to nothing too.
    const [any] = await this.text.decode(
      embedding,
      last,
      { ...WITHOUT_SPECIAL, skipsSpecial: false },
      signal,
    );
    return plain === any ? ids.length : ids.length - 1;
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

/** A request's `dimensions` are normalised again, as OpenAI's are. The model's own are not. */
function finish(vector: Float32Array, embedding: Embedding, dimensions?: number): Float32Array {
  if (dimensions !== undefined && dimensions > vector.length) {
    const message = `${dimensions} dimensions were asked for; the model gives ${vector.length}.`;
    throw invalid(message, 'Ask for fewer.', 'dimensions');
  }
  const kept = vector.slice(0, dimensions);
  return (embedding.normalize ? normalized(kept) : kept).slice(
    0,
    dimensions ?? embedding.dimensions,
  );
}
