import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import type { ShardName } from '../../../shared/settings.ts';
import { tensorOf, valuesOf } from '../../../shared/tensor-values.ts';
import { bytesOf, type Tensor } from '../../../shared/tensor.ts';
import { SerialQueue, unlessAborted } from '../../../shared/waiting.ts';
import { Engine } from '../../engine/engine.ts';
import { GREEDY, Sampler } from '../../engine/sampler.ts';
import type { Sequence, Work } from '../../engine/sequence.ts';
import type { ActivationsInfo, LanguageManifest, Model } from '../../models/manifest.ts';
import type { Route } from '../../placement/route.ts';

/** Meshnet has no call that ends a session. */
export const SESSION_LIFETIME_MS = 10 * 60_000;
/** Stands for a token of which only the hidden state is known. */
const UNKNOWN_TOKEN = -1;

/** The hidden states of some tokens, row after row. */
export type Hidden = Float32Array;

/** A sequence that a client has named. Its calls take turns. */
interface Session {
  readonly sequence: Sequence;
  readonly turns: SerialQueue;
  /** How many tokens have passed the layers in calls that succeeded. */
  length: number;
}

/** A loaded range of a model's layers, which clients drive with hidden states. It turns their calls into the engine's work. */
export class Shard {
  readonly context: number;
  readonly slots: number;
  private readonly engine: Engine;
  /** By the client's address and the session's name. */
  private readonly sessions = new Map<string, Session>();
  /** The calls that run or wait. */
  private calls = 0;

  constructor(
    readonly model: Model<LanguageManifest>,
    readonly name: ShardName,
    private readonly route: Route,
    /** The tensor that its layers take. */
    private readonly input: ActivationsInfo,
    private readonly maxWaiting: () => number,
  ) {
    const { context, slots } = at(route.stages, 0).part;
    [this.context, this.slots] = [context, slots];
    this.engine = new Engine({
      // A shard's route is never repaired: its keeper loads a new one, without the sessions.
      routes: {
        use: (_model, _options, work) =>
          work(route, route.broken).catch(async (error: unknown) => {
            throw (await route.cause) ?? error;
          }),
      },
      // A call on a session needs no new slot, so the bound is on calls.
      limits: () => ({ slots, mostWaiting: Infinity }),
    });
  }

  get sessionCount(): number {
    return [...this.sessions.values()].filter(({ sequence }) => !sequence.hasEnded).length;
  }

  /** Whether a new load would lose nothing. */
  get isIdle(): boolean {
    return this.calls + this.sessionCount === 0;
  }

  /** Throws unless the context holds this many tokens. */
  checkLength(tokens: number): void {
    if (tokens <= this.context) return;
    const message = `The sequence would have ${tokens} tokens; the context holds ${this.context}.`;
    throw new StagecoachError('context_exceeded', message, 'Shorten it, or raise --context.');
  }

  /** Runs the layers on a session's first or next tokens. A call that fails adds nothing to it. */
  forward<Result>(
    { client, name, starts }: { client: string; name: string; starts: boolean },
    hidden: Hidden,
    encode: (result: Hidden) => Result,
    signal: AbortSignal,
  ): Promise<Result> {
    const key = `${client} ${name}`;
    const inTurn = (session: Session): Promise<Result> =>
      session.turns.run(async () => {
        const { sequence } = session;
        if (starts && sequence.hasEnded) return inTurn(this.newSession(key, client));
        try {
          // A client that left while its call waited must not reset the session.
          signal.throwIfAborted();
          // A session whose first chunk failed has nothing to go on from.
          if (sequence.hasEnded || (!starts && session.length === 0)) throw unknownSession(name);
          if (starts) session.length = 0;
          const work = this.workOf(hidden, session.length);
          const result = encode((await this.run(sequence, work, signal)).hidden);
          session.length = work.tokens.length;
          return result;
        } finally {
          if (sequence.isAligned) this.engine.park(sequence);
          else await this.engine.close(sequence);
        }
      });
    return this.counted(() => {
      const session = this.sessions.get(key) ?? (starts ? this.newSession(key, client) : undefined);
      if (!session) throw unknownSession(name);
      return unlessAborted(inTurn(session), signal);
    });
  }

  /** Runs all that the shard has on a whole sequence. With the head, that gives the next token. */
  infer(client: string, input: number[] | Hidden, signal: AbortSignal): Promise<Hidden | number> {
    return this.counted(async () => {
      const hasHead = this.route.stages.at(-1)?.part.end === this.model.manifest.blocks.length;
      const work = Array.isArray(input) ? { tokens: input, from: 0 } : this.workOf(input, 0);
      const sampler = hasHead ? new Sampler(GREEDY, []) : undefined;
      const sequence = this.engine.open({ model: this.model, client });
      try {
        const { hidden, token } = await this.run(sequence, { ...work, sampler }, signal);
        return token ?? hidden;
      } finally {
        await this.engine.close(sequence);
      }
    });
  }

  async expireSessions(): Promise<void> {
    const closing: Promise<void>[] = [];
    for (const [key, { sequence }] of this.sessions) {
      const unusedMs = performance.now() - (sequence.parkedAtMs ?? Infinity);
      if (unusedMs > SESSION_LIFETIME_MS) closing.push(this.engine.close(sequence));
      if (sequence.hasEnded) this.sessions.delete(key);
    }
    await Promise.all(closing);
  }

  private async counted<Result>(call: () => Promise<Result>): Promise<Result> {
    if (this.calls >= this.slots + this.maxWaiting()) {
      const message = `${this.calls} requests are using the shard or waiting for it.`;
      throw new StagecoachError('too_many_requests', message, 'Try again, or raise --max-queue.');
    }
    this.calls += 1;
    try {
      await this.expireSessions();
      return await call();
    } finally {
      this.calls -= 1;
    }
  }

  private newSession(key: string, client: string): Session {
    const sequence = this.engine.open({ model: this.model, client, isPreemptible: true });
    const session = { sequence, turns: new SerialQueue(), length: 0 };
    this.sessions.set(key, session);
    return session;
  }

  private workOf(hidden: Hidden, from: number): Work {
    const { name, dtype } = this.input;
    const width = this.model.manifest.hidden_size;
    const shape = [1, hidden.length / width, width];
    const length = from + hidden.length / width;
    this.checkLength(length);
    const activations: Tensor =
      dtype === 'float32'
        ? { name, dtype, shape, data: bytesOf(hidden) }
        : tensorOf(name, dtype, shape, hidden);
    return { tokens: new Array<number>(length).fill(UNKNOWN_TOKEN), from, activations };
  }

  private async run(
    sequence: Sequence,
    work: Work,
    signal: AbortSignal,
  ): Promise<{ hidden: Hidden; token: number | null }> {
    const { engine } = this;
    if (sequence.phase === 'arrived') {
      await engine.turn(sequence, signal);
      await engine.start(sequence, [], signal);
    }
    const { from = 0, tokens, sampler } = work;
    const width = this.model.manifest.hidden_size;
    const hidden = new Float32Array(sampler ? 0 : (tokens.length - from) * width);
    let token: number | null = null;
    // A model's shards must all rotate alike, and none can have a text's earlier tokens sent again.
    const textLength = this.context;
    for await (const output of engine.run(sequence, { ...work, textLength }, signal)) {
      ({ token } = output);
      if (!sampler)
        hidden.set(
          valuesOf(at(output.tensors, 0)) as Float32Array,
          (output.position - from) * width,
        );
    }
    return { hidden, token };
  }
}

function unknownSession(name: string): StagecoachError {
  return new StagecoachError(
    'unknown_sequence',
    `The session ${JSON.stringify(name)} is not here: it never started, expired, or made way for a newer one.`,
    'Send all its tokens again, as a prefill from chunk 0.',
  );
}
