import { randomUUID } from 'node:crypto';
import type { Score, Scoring, StepResult } from '../../shared/decoder/step.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { ignore } from '../../shared/waiting.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Stage } from '../stages/stage.ts';
import type { HeadOrder, Passage, Pipeline } from './pipeline.ts';
import { chunkTokensOf, hopsToReplay, replay } from './replay.ts';
import type { SpotChecks } from './spot-checks.ts';
import { TensorLog } from './tensor-log.ts';

/** Each scored token has a row of logits. So many fit in what a reservation allows for garbage. */
const SCORED_CHUNK_TOKENS = 16;

export type Chosen = StepResult & { readonly token: number };

/** One generation's slots. It logs what its stages were fed, and so can move to another route. */
export class Sequence {
  private readonly name = randomUUID();
  private readonly log = new TensorLog();
  private readonly inFlight = new Set<Promise<unknown>>();
  /** How many tokens have passed every stage. */
  private length = 0;
  private pipeline: Pipeline | undefined;
  private hasMoved = false;
  /** The stages where it has a slot; and of those, the ones that have all its tokens. */
  private held = new Set<Stage>();
  private filled = new Set<Stage>();

  constructor(
    private readonly manifest: LanguageManifest,
    private readonly checks: SpotChecks,
    private readonly signal: AbortSignal,
  ) {}

  /** Takes slots on a route. Of the stages that are new to it, and only those, the state is rebuilt. */
  async enter(pipeline: Pipeline): Promise<void> {
    const { name, log, signal } = this;
    await Promise.allSettled(this.inFlight);
    const stages = pipeline.hops.map(({ stage }) => stage);
    this.hasMoved = this.length > 0;
    this.pipeline = pipeline;
    const hasSlots = stages.some((stage) => this.held.has(stage));
    if (!hasSlots || !(await pipeline.rejoin(name, this.held, signal))) {
      [this.held, this.filled] = [new Set(), new Set()];
      await pipeline.claim(name, signal);
    }
    this.held = new Set(stages);
    const { length, filled } = this;
    const hops = hopsToReplay(
      pipeline.hops,
      (stage) => filled.has(stage),
      (tensor) => log.has(tensor, length),
    );
    for (const { stage } of hops) filled.delete(stage);
    const chunkTokens = chunkTokensOf(this.manifest);
    await replay(hops, log, {
      sequence: name,
      length,
      chunkTokens,
      epoch: pipeline.route.epoch,
      signal,
    });
    this.filled = new Set(stages);
  }

  /** Forgets every token from a position on. */
  async rewind(position: number): Promise<void> {
    // A step that ended later would count its token again.
    await Promise.allSettled(this.inFlight);
    this.length = Math.max(0, Math.min(this.length, position));
    this.log.truncate(this.length);
  }

  /** Feeds those of `tokens` that it lacks, a chunk in flight for each stage, and chooses the next. */
  async prefill(tokens: readonly number[], order: HeadOrder): Promise<Chosen> {
    const { hops } = this.entered();
    const chunks: Promise<StepResult | undefined>[] = [];
    const chunkTokens = chunkTokensOf(this.manifest);
    await this.rewind(tokens.length - 1);
    for (let start = this.length; start < tokens.length; start += chunkTokens) {
      await chunks.at(-hops.length);
      const end = start + chunkTokens;
      chunks.push(
        this.pass(start, tokens.slice(start, end), end >= tokens.length ? order : undefined),
      );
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

  /** Appends one token, and chooses the next. */
  decode(token: number, order: HeadOrder): Promise<Chosen> {
    this.signal.throwIfAborted();
    const step = this.stepAt(this.length, [token], order);
    return this.track(step, this.entered().passInBatch(step).then(chosen));
  }

  async close(): Promise<void> {
    const { pipeline } = this;
    // A step that found its slot gone would fail the whole batch that it travels in.
    await Promise.allSettled(this.inFlight);
    await pipeline?.release(this.name);
    // After a move, a stage's logged inputs and outputs may be of different runs.
    if (pipeline && !this.hasMoved) this.checks.consider(pipeline, this.log, this.length);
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
    const step = this.stepAt(position, tokens, order);
    return this.track(
      step,
      this.entered()
        .pass([step], this.signal)
        .then(([result]) => result),
    );
  }

  private stepAt(
    position: number,
    tokens: readonly number[],
    order: HeadOrder | undefined,
  ): Passage {
    const { name, dtype } = this.manifest.token_input;
    const tensor = tensorOf(name, dtype, [1, tokens.length], tokens);
    this.log.write(position, tensor);
    return {
      sequence: this.name,
      position,
      length: tokens.length,
      order,
      tensors: [tensor],
      log: this.log,
    };
  }

  private track<Value>({ position, length }: Passage, passing: Promise<Value>): Promise<Value> {
    const step = passing.then((value) => {
      this.length = Math.max(this.length, position + length);
      return value;
    });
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
