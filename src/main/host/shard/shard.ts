import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import type { Sampling, StepResult } from '../../../shared/decoder/step.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import type { ShardName } from '../../../shared/settings.ts';
import { tensorOf, valuesOf } from '../../../shared/tensor-values.ts';
import { bytesOf, findTensor, type Dtype, type Tensor } from '../../../shared/tensor.ts';
import { SerialQueue, unlessAborted } from '../../../shared/waiting.ts';
import type { LanguageManifest, Model } from '../../models/manifest.ts';
import { chunkTokensOf } from '../../placement/replay.ts';
import type { Stage } from '../../stages/stage.ts';
import { Sessions, type Session } from './sessions.ts';

const GREEDY: Sampling = {
  temperature: 0,
  top_k: 0,
  top_p: 1,
  min_p: 0,
  repetition_penalty: 1,
  seen: [],
  bias: [],
  draw: 0,
};

export interface Piece {
  readonly stage: Stage;
  readonly layout: DecoderLayout;
  /** Of the one tensor that it takes. */
  readonly dtype: Dtype;
}

/** A worker each, because /forward runs the layers without the other two. */
export interface Pieces {
  readonly embedding: Piece | undefined;
  readonly layers: Piece;
  readonly head: Piece | undefined;
}

/** The hidden states of some tokens, row after row. */
export type Hidden = Float32Array;

/** A loaded range of a model's layers, which clients drive with hidden states. */
export class Shard {
  readonly sessions: Sessions;
  /** The calls that run or wait. */
  calls = 0;
  /** The workers run one step at a time anyway; and so no session makes way while it is in use. */
  private readonly turns = new SerialQueue();

  constructor(
    readonly model: Model<LanguageManifest>,
    readonly name: ShardName,
    readonly pieces: Pieces,
    private readonly maxWaiting: () => number,
  ) {
    const { embedding, layers, head } = pieces;
    const stages = [embedding, layers, head].flatMap((piece) => piece?.stage ?? []);
    this.sessions = new Sessions(stages, layers.layout.slots);
  }

  get context(): number {
    return this.pieces.layers.layout.context;
  }

  /** Throws unless a sequence has room for so many tokens. */
  checkLength(tokens: number): void {
    if (tokens <= this.context) return;
    const message = `The sequence would have ${tokens} tokens; the context holds ${this.context}.`;
    throw new StagecoachError('context_exceeded', message, 'Shorten it, or raise --context.');
  }

  /** Runs the layers on a session's first or next tokens. A call that fails adds nothing to it. */
  forward<Result>(
    name: string,
    starts: boolean,
    hidden: Hidden,
    encode: (result: Hidden) => Result,
    signal: AbortSignal,
  ): Promise<Result> {
    return this.inTurn(signal, async () => {
      const session = starts ? await this.sessions.start(name) : this.sessions.resume(name);
      const length = session.length + hidden.length / this.model.manifest.hidden_size;
      this.checkLength(length);
      const result = encode(await this.pass(this.pieces.layers, session, hidden, signal));
      session.length = length;
      return result;
    });
  }

  /** Runs all that the shard has on a whole sequence. With the head, that gives the next token. */
  infer(input: readonly number[] | Hidden, signal: AbortSignal): Promise<Hidden | number> {
    const { embedding, layers, head } = this.pieces;
    const width = this.model.manifest.hidden_size;
    return this.inTurn(signal, async () => {
      const name = Symbol();
      try {
        const session = await this.sessions.start(name);
        const before = embedding ? await this.pass(embedding, session, input, signal) : input;
        const after = await this.pass(layers, session, before, signal);
        if (!head) return after;
        const position = after.length / width - 1;
        const step = { sequence: session.sequence, position, length: 1, sampling: GREEDY };
        const tensors = [inputOf(head, [1, 1, width], after.subarray(-width))];
        return tokenOf(await head.stage.step([{ ...step, tensors }], 0, signal));
      } finally {
        await this.sessions.end(name);
      }
    });
  }

  expireSessions(): Promise<void> {
    return this.turns.run(() => this.sessions.expire());
  }

  private async inTurn<Result>(signal: AbortSignal, work: () => Promise<Result>): Promise<Result> {
    if (this.calls >= this.pieces.layers.layout.slots + this.maxWaiting()) {
      const message = `${this.calls} requests are using the shard or waiting for it.`;
      throw new StagecoachError('too_many_requests', message, 'Try again, or raise --max-queue.');
    }
    this.calls += 1;
    try {
      const turn = this.turns.run(async () => {
        signal.throwIfAborted();
        await this.sessions.expire();
        return work();
      });
      return await unlessAborted(turn, signal);
    } finally {
      this.calls -= 1;
    }
  }

  /** Feeds tokens or hidden states in chunks, which is what a stage's memory is reserved for. */
  private async pass(
    piece: Piece,
    { sequence, length: offset }: Session,
    values: readonly number[] | Hidden,
    signal: AbortSignal,
  ): Promise<Hidden> {
    const { manifest } = this.model;
    const row = piece === this.pieces.embedding ? [] : [manifest.hidden_size];
    const [width = 1] = row;
    const tokens = values.length / width;
    const chunkTokens = chunkTokensOf(manifest);
    const hidden = new Float32Array(tokens * manifest.hidden_size);
    for (let start = 0; start < tokens; start += chunkTokens) {
      const length = Math.min(chunkTokens, tokens - start);
      const chunk = values.slice(start * width, (start + length) * width);
      const tensors = [inputOf(piece, [1, length, ...row], chunk)];
      const step = { sequence, position: offset + start, length, tensors };
      const result = at(await piece.stage.step([step], 0, signal), 0);
      const output = findTensor(result.tensors, at(piece.layout.outputs, 0));
      hidden.set(valuesOf(output) as Float32Array, start * manifest.hidden_size);
    }
    return hidden;
  }
}

function inputOf(
  { layout, dtype }: Piece,
  shape: readonly number[],
  values: readonly number[] | Hidden,
): Tensor {
  const name = at(layout.inputs, 0);
  return dtype === 'float32' && values instanceof Float32Array
    ? { name, dtype, shape, data: bytesOf(values) }
    : tensorOf(name, dtype, shape, values);
}

function tokenOf([result]: readonly StepResult[]): number {
  if (typeof result?.token === 'number') return result.token;
  throw new StagecoachError('runtime_error', 'The head chose no token.', 'Add the model again.');
}
