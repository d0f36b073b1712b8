import { randomUUID } from 'node:crypto';
import type { Scoring, Snapshot, StepResult } from '../../shared/decoder/step.ts';
import type { Progress } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { Changes } from '../../shared/waiting.ts';
import type { Adapter } from '../models/adapter.ts';
import type { LanguageManifest, Model } from '../models/manifest.ts';
import { ActivationLog } from '../placement/activation-log.ts';
import { lastStepEnd } from '../placement/picture-spans.ts';
import { Drafter } from './drafter.ts';
import type { Executor } from './executor.ts';
import { keysOf, type History, type PromptPicture } from './prefix-cache.ts';
import type { Sampler } from './sampler.ts';

/**
 * With the runtime's int4 kernels, one token alone gives other numbers than the last of several. So a prompt that
 * a slot holds already has this many of its tokens fed again, and gives the logits that it gave then.
 */
export const REFED_TOKENS = 2;

/** What a task asks of a sequence: to take in some tokens, and with a sampler to go on after them. */
export interface Work {
  /** From the start of the text. */
  readonly tokens: readonly number[];
  /** What the slot holds of the tokens before this position is reused. By default, all but the last few. */
  readonly from?: number;
  /** Hidden states that stand for the tokens from `from` on. They enter at the stage that reads them. */
  readonly activations?: Tensor;
  /** For a model with static state: what its encoder has given. No token is reused with another. */
  readonly encoded?: Tensor;
  /** How long the text counts as, if more of it may follow that this work doesn't know. */
  readonly textLength?: number;
  /** Asks for the log-probability of a target after each token. */
  readonly scoring?: Scoring;
  readonly sampler?: Sampler;
  readonly drafts?: boolean;
}

/** The result of one step. */
export interface Output extends StepResult {
  readonly position: number;
  /** How many draft tokens it tried. Its `earlier` tokens are then those that were accepted. */
  readonly drafted: number;
}

/** Work under way. */
export class Run {
  readonly from: number;
  /** The work's tokens, and those that have been sampled since. */
  readonly tokens: number[];
  readonly drafter: Drafter | undefined;
  /** The positions that a later prompt is likely to go on from. */
  readonly snapshots = new Map<number, Snapshot>();
  /** See `History`. */
  readonly questionLength: number;
  /** The outputs that the task has not finished reading, the oldest first. */
  readonly outputs: Output[] = [];
  /** Resolves when the sampler has its next mask, or has failed with `error`. */
  masking: Promise<void> | undefined;
  error: Error | undefined;

  constructor(
    readonly work: Work,
    endTokens: readonly number[],
    /** With LongRoPE, a text of more tokens than this is a long one. */
    private readonly longAfter = Infinity,
    pictures: readonly PromptPicture[] = [],
  ) {
    const { tokens, from = Math.max(tokens.length - REFED_TOKENS, 0) } = work;
    this.from = from;
    this.tokens = keysOf(tokens, pictures);
    this.drafter = work.drafts ? new Drafter(tokens) : undefined;
    // A chat template ends each turn with an end token. What follows the last turn may differ in the next prompt.
    const endsTurn = (token: number, index: number): boolean =>
      index < from && endTokens.includes(token);
    const [firstTurn, lastTurn] = [
      tokens.findIndex(endsTurn) + 1,
      tokens.findLastIndex(endsTurn) + 1,
    ];
    if (firstTurn > 0) this.snapshots.set(firstTurn, 'turn').set(lastTurn, 'turn');
    this.snapshots.set(from, 'prompt');
    this.questionLength = Math.max(lastTurn || from, tokens.length / 2);
  }

  /** How many more tokens its text can take and still be a short one. Negative for a long text. */
  get roomWhileShort(): number {
    const { textLength = 0, scoring } = this.work;
    // The last target belongs to the text too.
    return this.longAfter - Math.max(this.tokens.length + (scoring ? 1 : 0), textLength);
  }
}

export interface SequenceOptions {
  readonly model: Model<LanguageManifest>;
  readonly adapter?: Adapter;
  /** Clients take turns. */
  readonly client: string;
  /** With it, the sequence may start from a cached one of the same scope, and is cached itself. */
  readonly cacheScope?: string;
  /** Whether it gives up its slot while it is parked, if another needs one. */
  readonly isPreemptible?: boolean;
  readonly onProgress?: (progress: Progress) => void;
}

/** One request's place in the queue, and then its slot on every stage. It does one piece of work at a time. */
export class Sequence {
  /** It is `arrived` while its prompt is made, and `admitted` once it is its turn, until it is on a route. */
  phase: 'arrived' | 'waiting' | 'admitted' | 'running' = 'arrived';
  /** The tokens of its first work, by which a cached sequence is chosen. */
  prompt: readonly number[] = [];
  /** The pictures among the tokens of each of its works. */
  pictures: readonly PromptPicture[] = [];
  history: History;
  run: Run | undefined;
  /** The executor of its latest route. */
  executor: Executor | undefined;
  hasSlot = false;
  /** Whether no peer may see it, since it belongs to a batch that stays on this PC. */
  staysHere = false;
  /** Whether its route has been replaced, so that some stages lack its state. */
  hasMoved = false;
  /** Whether every stage is known to be able to go on from the end of `history`. */
  isAligned = false;
  /** Where its next step starts. That is past `history` while steps are in flight. */
  position = 0;
  /** How many of its steps and claims have no answer yet. */
  inFlight = 0;
  /** When it was parked, if it has had no work since. */
  parkedAtMs: number | undefined;
  /** Why its last step failed. On another route, it may go on. */
  stepError: Error | undefined;
  /** Aborts when it leaves its route. */
  leaving = new AbortController();
  /** Aborts with the reason why it can do no more: it has failed, or has been closed. */
  readonly ending = new AbortController();
  /** Resolves when it no longer uses a route. */
  served: Promise<void> | undefined;
  /** Resolves when it has been closed and its slot is free. */
  closed: Promise<void> | undefined;
  /** The engine notifies it whenever one of these fields may have changed. */
  readonly changes = new Changes();

  constructor(readonly options: SequenceOptions) {
    const { cacheScope, adapter } = options;
    // An adapter changes the keys and values of every token.
    const scope = cacheScope !== undefined && adapter ? `${adapter.id} ${cacheScope}` : cacheScope;
    this.history = { name: randomUUID(), tokens: [], log: new ActivationLog(), scope };
  }

  get hasEnded(): boolean {
    return this.ending.signal.aborted;
  }

  /** Whether it has work that still needs a step. */
  get hasWork(): boolean {
    const { run, history } = this;
    const sampler = run?.work.sampler;
    return !!run && (sampler ? !sampler.hasEnded : history.tokens.length < run.tokens.length);
  }

  /** LongRoPE rotates all tokens of a long text otherwise, so a text that changes its kind starts over. */
  chooseRotation(run: Run): void {
    const isLong = run.roomWhileShort < 0;
    if (isLong === this.history.log.isLong) return;
    this.truncate(0);
    this.history.log.isLong = isLong;
  }

  /** Every token's state depends on what it attends to, so a text with another recording starts over. */
  attendTo(encoded: Tensor | undefined): void {
    if (encoded === this.history.log.encoded) return;
    this.truncate(0);
    this.history.log.encoded = encoded;
  }

  /** Forgets every token from a position on. */
  truncate(position: number): void {
    const { tokens, log } = this.history;
    tokens.length = lastStepEnd(this.pictures, Math.min(tokens.length, position));
    log.truncate(tokens.length);
    this.position = tokens.length;
  }
}
