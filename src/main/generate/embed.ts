import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { tensorOf, valuesOf } from '../../shared/tensor-values.ts';
import { findTensor, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import type { Embedding, Model, PlainManifest } from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import type { Routes } from '../routes/routes.ts';
import { runGraph } from '../routes/run-graph.ts';
import type { TextProgram } from './text-program.ts';

export interface Embeddings {
  readonly model: string;
  readonly vectors: readonly Float32Array[];
  readonly tokenCount: number;
}

export interface EmbedRequest {
  readonly model?: string;
  /** Texts, or lists of token ids. */
  readonly inputs: readonly (string | number[])[];
  /** Keeps only the first so many values. */
  readonly dimensions?: number;
}

type Encoder = Model<PlainManifest & { embedding: Embedding }>;

const isEncoder = (model: Model): model is Encoder =>
  model.manifest.kind === 'graph' && model.manifest.embedding !== undefined;

/** Turns texts into vectors with an encoder model. */
export class Embedder {
  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly text: TextProgram,
  ) {}

  async embed(request: EmbedRequest, signal: AbortSignal): Promise<Embeddings> {
    const model = await this.encoderFor(request.model, signal);
    const { manifest } = model;
    const { embedding } = manifest;
    return this.routes.use(model, { signal }, async (route) => {
      const vectors: Float32Array[] = [];
      let tokenCount = 0;
      // One text to a run: nothing is spent on padding, and a vector can't depend on its neighbours.
      for (const input of request.inputs) {
        const ids =
          typeof input === 'string'
            ? await this.text.encode(embedding, input, signal, embedding.max_tokens)
            : input.slice(0, embedding.max_tokens);
        if (ids.length === 0)
          throw new StagecoachError(
            'invalid_request',
            'An input has no tokens.',
            'Leave it out.',
            'input',
          );
        const feeds = manifest.inputs
          .filter(({ optional }) => !optional)
          .map((info) => feed(info, ids));
        const outputs = await runGraph(route, manifest, feeds, signal).catch((error: unknown) => {
          // Only the graph knows the size of its vocabulary.
          if (typeof input === 'string' || !/out of data bounds/.test(messageOf(error)))
            throw error;
          const message = 'A token in "input" is outside the vocabulary.';
          throw new StagecoachError(
            'invalid_request',
            message,
            "Send text, or this model's own ids.",
            'input',
          );
        });
        const states = findTensor(outputs, embedding.output);
        vectors.push(
          finish(
            pool(states, ids.length, embedding.pooling),
            embedding.normalize,
            request.dimensions,
          ),
        );
        tokenCount += ids.length;
      }
      return { model: model.name, vectors, tokenCount };
    });
  }

  private async encoderFor(name: string | undefined, signal: AbortSignal): Promise<Encoder> {
    const encoders = (await this.library.store.models()).filter(isEncoder);
    const chosen = name ?? (encoders.length === 1 ? encoders[0]?.name : undefined);
    const model = chosen !== undefined && (await this.library.model(chosen, signal));
    if (model && isEncoder(model)) return model;
    const names = encoders.map((encoder) => `"${encoder.name}"`).join(', ');
    throw new StagecoachError(
      'wrong_model_kind',
      model
        ? `"${model.name}" is not a text encoder with a tokenizer.`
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

function pool(states: Tensor, tokens: number, pooling: Embedding['pooling']): Float32Array {
  const values = valuesOf(states);
  const size = states.shape.at(-1) ?? 0;
  const rows =
    pooling === 'first'
      ? [0]
      : pooling === 'last'
        ? [tokens - 1]
        : Array.from({ length: tokens }, (_, row) => row);
  return Float32Array.from({ length: size }, (_, column) => {
    let result = pooling === 'max' ? -Infinity : 0;
    for (const row of rows) {
      const value = Number(values[row * size + column]);
      result = pooling === 'max' ? Math.max(result, value) : result + value / rows.length;
    }
    return result;
  });
}

function finish(
  vector: Float32Array,
  normalize: boolean,
  dimensions = vector.length,
): Float32Array {
  if (dimensions > vector.length) {
    const message = `${dimensions} dimensions were asked for; the model gives ${vector.length}.`;
    throw new StagecoachError('invalid_request', message, 'Ask for fewer.', 'dimensions');
  }
  const kept = vector.slice(0, dimensions);
  const length = normalize ? Math.max(Math.hypot(...kept), 1e-12) : 1;
  return kept.map((value) => value / length);
}
