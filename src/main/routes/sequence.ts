import { randomUUID } from 'node:crypto';
import type { Sampling, StepResult } from '../../shared/decoder/step.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { ignore } from '../../shared/waiting.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Stage } from '../stages/stage.ts';
import type { Passage, Pipeline } from './pipeline.ts';
import { chunkTokensOf, hopsToReplay, replay } from './replay.ts';
import type { SpotChecks } from './spot-checks.ts';
import { TensorLog } from './tensor-log.ts';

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

  /** Feeds those of `tokens` that it lacks, a chunk in flight for each stage, and chooses the next. */
  async prefill(tokens: readonly number[], sampling: Sampling): Promise<number> {
    const pipeline = this.entered();
    const chunks: Promise<StepResult | undefined>[] = [];
    const chunkTokens = chunkTokensOf(this.manifest);
    this.length = Math.min(this.length, tokens.length - 1);
    this.log.truncate(this.length);
    for (let start = this.length; start < tokens.length; start += chunkTokens) {
      await chunks.at(-pipeline.hops.length);
      const end = start + chunkTokens;
      const step = this.stepAt(
        start,
        tokens.slice(start, end),
        end >= tokens.length ? sampling : undefined,
      );
      chunks.push(
        this.track(
          step,
          pipeline.pass([step], this.signal).then(([result]) => result),
        ),
      );
    }
    return chosen((await Promise.all(chunks)).at(-1));
  }

  /** Appends one token, and chooses the next. */
  decode(token: number, sampling: Sampling): Promise<number> {
    this.signal.throwIfAborted();
    const step = this.stepAt(this.length, [token], sampling);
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

  private stepAt(
    position: number,
    tokens: readonly number[],
    sampling: Sampling | undefined,
  ): Passage {
    const { name, dtype } = this.manifest.token_input;
    const tensor = tensorOf(name, dtype, [1, tokens.length], tokens);
    this.log.write(position, tensor);
    return {
      sequence: this.name,
      position,
      length: tokens.length,
      sampling,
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

function chosen(result: StepResult | undefined): number {
  if (typeof result?.token === 'number') return result.token;
  throw new StagecoachError('runtime_error', 'The head chose no token.', 'Add the model again.');
}
