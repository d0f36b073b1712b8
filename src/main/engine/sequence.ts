import { randomUUID } from 'node:crypto';
import type { Score, Scoring, StepResult } from '../../shared/decoder/step.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { commonLength } from '../../shared/lists.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import { TensorLog } from '../placement/activation-log.ts';
import { chunkTokensOf, hopsToReplay, replay } from '../placement/replay.ts';
import type { SpotChecks } from '../placement/spot-checks.ts';
import type { Stage } from '../stages/stage.ts';
import type { HeadOrder, Passage } from './passage.ts';
import type { Pipeline } from './pipeline.ts';
import type { CachedPrompt, Trail } from './prefix-cache.ts';

/** Each scored token has a row of logits. So many fit in what a reservation allows for garbage. */
const SCORED_CHUNK_TOKENS = 16;
/** Of a prompt that comes while others decode. Their streams stand still for each chunk. */
const CONSIDERATE_CHUNK_TOKENS = 64;

export type Chosen = StepResult & { readonly token: number };

/** One generation's slots. It logs what its stages were fed, and so can move to another route. */
export class Sequence {
  private trail: Trail;
  private readonly inFlight = new Set<Promise<unknown>>();
  private pipeline: Pipeline | undefined;
  private hasMoved = false;
  /** The stages where it has a slot; and of those, the ones that have all its tokens. */
  private held = new Set<Stage>();
  private filled = new Set<Stage>();

  /** With `cachedPrompt`, it starts from what the route has kept of that, and is kept itself. */
  constructor(
    private readonly manifest: LanguageManifest,
    private readonly checks: SpotChecks,
    private readonly signal: AbortSignal,
    private readonly cachedPrompt: CachedPrompt | undefined,
  ) {
    this.trail = {
      name: randomUUID(),
      tokens: [],
      log: new TensorLog(),
      scope: cachedPrompt?.scope,
    };
  }

  /** Takes slots on a route. Of the stages that are new to it, and only those, the state is rebuilt. */
  async enter(pipeline: Pipeline): Promise<void> {
    const { signal } = this;
    await Promise.allSettled(this.inFlight);
    const stages = pipeline.hops.map(({ stage }) => stage);
    this.hasMoved = this.trail.tokens.length > 0;
    this.pipeline = pipeline;
    const hasSlots = stages.some((stage) => this.held.has(stage));
    if (!hasSlots || !(await pipeline.rejoin(this.trail, this.held, signal))) {
      [this.held, this.filled] = [new Set(), new Set()];
      const prompt = this.hasMoved ? undefined : this.cachedPrompt;
      const { trail, length } = await pipeline.claim(this.trail, prompt, signal);
      this.trail = trail;
      if (!this.hasMoved) {
        this.filled = new Set(stages);
        await this.rewind(length);
      }
    }
    this.held = new Set(stages);
    const { filled } = this;
    const { name, tokens, log } = this.trail;
    const hops = hopsToReplay(
      pipeline.hops,
      (stage) => filled.has(stage),
      (tensor) => log.has(tensor, tokens.length),
    );
    for (const { stage } of hops) filled.delete(stage);
    await replay(hops, log, {
      sequence: name,
      length: tokens.length,
      chunkTokens: chunkTokensOf(this.manifest),
      epoch: pipeline.route.epoch,
      signal,
    });
    this.filled = new Set(stages);
  }

  /** Forgets all but what it has in common with the start of `tokens`. Resolves with how much that is. */
  async keepCommon(tokens: readonly number[]): Promise<number> {
    await Promise.allSettled(this.inFlight);
    await this.rewind(commonLength(this.trail.tokens, tokens));
    return this.trail.tokens.length;
  }

  /** Feeds those of `tokens` that it lacks, a chunk in flight for each stage, and chooses the next. */
  async prefill(tokens: readonly number[], order: HeadOrder): Promise<Chosen> {
    const { hops, lanes, batcher } = this.entered();
    const chunks: Promise<StepResult | undefined>[] = [];
    for (let start = await this.keepCommon(tokens.slice(0, -1)); start < tokens.length;) {
      await chunks.at(batcher.isBusy ? -lanes : -hops.length);
      const most = Math.min(
        chunkTokensOf(this.manifest),
        batcher.isBusy ? CONSIDERATE_CHUNK_TOKENS : Infinity,
      );
      // With int4 weights, a last token that ran alone would round otherwise than in any chunk.
      const end = start + (most > 1 && start + most === tokens.length - 1 ? most - 1 : most);
      chunks.push(
        this.pass(start, tokens.slice(start, end), end >= tokens.length ? order : undefined),
      );
      start = end;
    }
    return chosen((await Promise.all(chunks)).at(-1));
  }

  /** Feeds one chunk of `tokens` from a position that it has reached, and scores what follows each. */
  async score(
    tokens: readonly number[],
    position: number,
    scoring: Scoring,
  ): Promise<readonly Score[]> {
    const chunkTokens = Math.min(SCORED_CHUNK_TOKENS, chunkTokensOf(this.manifest));
    const targets = tokens.slice(position + 1, position + 1 + chunkTokens);
    const chunk = tokens.slice(position, position + targets.length);
    await this.rewind(position);
    const result = await this.pass(position, chunk, { scoring: { ...scoring, targets } });
    if (result?.scores?.length === targets.length) return result.scores;
    throw headFailed('gave no log-probabilities');
  }

  /** The time of a step with so many guesses, as a multiple of that without any. */
  costOf(guesses: number): number {
    const { isSparse, guessCost } = this.entered();
    return guesses === 0 || (isSparse && !this.manifest.takes_one_token)
      ? guessCost.of(guesses)
      : Infinity;
  }

  /** Whether one stage holds the whole model, and has no other sequence to serve. */
  get mayGoOnward(): boolean {
    const { hops, isSparse } = this.entered();
    return hops.length === 1 && isSparse;
  }

  /** Appends one token and the result's `earlier` ones, and chooses the next. */
  decode(token: number, order: HeadOrder): Promise<Chosen> {
    this.signal.throwIfAborted();
    const pipeline = this.entered();
    const guesses = order.draft?.map((guess) => guess.token) ?? [];
    const step = this.stepAt(this.trail.tokens.length, [token, ...guesses], order);
    const startMs = pipeline.isSparse ? performance.now() : undefined;
    return this.track(
      pipeline.batcher.add(step).then((result) => {
        const passed = [token, ...(result.earlier ?? [])];
        const runs = order.multiStep ? passed.length : 1;
        if (startMs && pipeline.isSparse)
          pipeline.guessCost.note(guesses.length, (performance.now() - startMs) / runs);
        if (runs > 1) this.logTokens(step.position, passed);
        this.notePassed(step.position, passed);
        this.trail.log.truncate(this.trail.tokens.length);
        return chosen(result);
      }),
    );
  }

  async close(): Promise<void> {
    const { pipeline } = this;
    // A step that found its slot gone would fail the whole batch that it travels in.
    await Promise.allSettled(this.inFlight);
    if (!pipeline) return;
    const { trail } = this;
    // After a move, a stage's logged inputs and outputs may be of different runs.
    const isSound = !this.hasMoved && pipeline.hops.every(({ stage }) => this.filled.has(stage));
    if (isSound) this.checks.consider(pipeline, trail.log, trail.tokens.length);
    await pipeline.release(trail, isSound && this.cachedPrompt !== undefined);
  }

  /** Forgets every token from a position on. */
  private async rewind(position: number): Promise<void> {
    // A step that ended later would count its token again.
    await Promise.allSettled(this.inFlight);
    const { tokens, log } = this.trail;
    tokens.length = Math.min(tokens.length, position);
    log.truncate(tokens.length);
  }

  private entered(): Pipeline {
    if (!this.pipeline) throw new RangeError('The sequence is on no route');
    return this.pipeline;
  }

  private pass(
    position: number,
    tokens: readonly number[],
    order: HeadOrder | undefined,
  ): Promise<StepResult | undefined> {
    const passing = this.entered().pass([this.stepAt(position, tokens, order)], this.signal);
    return this.track(
      passing.then(([result]) => {
        this.notePassed(position, tokens);
        return result;
      }),
    );
  }

  private stepAt(
    position: number,
    tokens: readonly number[],
    order: HeadOrder | undefined,
  ): Passage {
    const { name: sequence, log } = this.trail;
    const tensors = [this.logTokens(position, tokens)];
    return { sequence, position, length: tokens.length, order, tensors, log };
  }

  private logTokens(position: number, tokens: readonly number[]): Tensor {
    const { name, dtype } = this.manifest.token_input;
    const tensor = tensorOf(name, dtype, [1, tokens.length], tokens);
    this.trail.log.write(position, tensor);
    return tensor;
  }

  /** A chunk that follows a failed one doesn't count. */
  private notePassed(position: number, tokens: readonly number[]): void {
    if (position === this.trail.tokens.length) this.trail.tokens.push(...tokens);
  }

  private track<Value>(step: Promise<Value>): Promise<Value> {
    this.inFlight.add(step);
    step.finally(() => this.inFlight.delete(step)).catch(ignore);
    return step;
  }
}

function chosen(result: StepResult | undefined): Chosen {
  if (typeof result?.token === 'number') return { ...result, token: result.token };
  throw headFailed('chose no token');
}

function headFailed(how: string): StagecoachError {
  return new StagecoachError('runtime_error', `The head ${how}.`, 'Add the model again.');
}
