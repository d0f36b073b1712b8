import { randomInt, randomUUID } from 'node:crypto';
import { setMaxListeners } from 'node:events';
import type { StateRange } from '../../shared/decoder/hand-over.ts';
import { isWindowed } from '../../shared/decoder/state.ts';
import type { StepResult } from '../../shared/decoder/step.ts';
import { asStagecoachError, codeOf } from '../../shared/errors.ts';
import { raiseHeapLimit } from '../../shared/heap-limit.ts';
import { at, commonLength } from '../../shared/lists.ts';
import { findTensor, type Tensor } from '../../shared/tensor.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import type { PrefillRoute, Route } from '../placement/route.ts';
import { takesSteps, type DecoderStage } from '../stages/stage.ts';
import { copyState, piecesOf, readPiece, withState, writePiece } from '../stages/state-transfer.ts';
import type { Executor } from './executor.ts';
import type { History } from './prefix-cache.ts';
import type { ScheduledStep } from './scheduler.ts';
import type { Run, Sequence } from './sequence.ts';

/** The text that the prefill stages hold. A conversation's next turn goes on from it. */
interface Held {
  readonly history: History;
  readonly tokens: readonly number[];
  readonly isLong: boolean;
}

/** A prompt that is being read. */
interface Reading {
  readonly run: Run;
  /** Resolves when the prefill stages hold all before its first chunk. */
  readonly begun: Promise<void>;
  /** The chunk with this position in it is computed on the main route too, to check a peer. */
  readonly checkedAt: number | undefined;
  /** Where its next chunk starts. */
  end: number;
  /** Resolves when the chunks so far have been handed over. */
  handed: Promise<void>;
  /** Until this is called, the slot is given up if the sequence leaves between two chunks. */
  readonly stopListening: () => void;
}

/** A piece of a chunk's state, on its way from the prefill stages. */
interface Arriving {
  readonly piece: StateRange;
  readonly shares: Promise<readonly Tensor[]>[];
}

/**
 * Reads chunks of prompts on a prefill route, and hands each chunk's state to the main route, which is then
 * as if it had computed that chunk. So nothing is lost with the prefill route but the chunks under way.
 */
export class Prefiller {
  private readonly stages: readonly DecoderStage[];
  private readonly mainStages: readonly DecoderStage[];
  /** The prefill stages read one prompt at a time, so every prompt has this name there. */
  private readonly name = randomUUID();
  /** The prompts for which a stage had no slot, as a lender's may that others share. */
  private readonly declined = new WeakSet<Run>();
  private held: Held | undefined;
  private reading: Reading | undefined;

  constructor(
    readonly prefill: PrefillRoute,
    private readonly main: Route,
  ) {
    this.stages = prefill.route.stages.filter(takesSteps);
    this.mainStages = main.stages.filter(takesSteps);
  }

  /** Whether the rest of a sequence's prompt is to be read here. */
  takes(sequence: Sequence, run: Run): boolean {
    const { route, pays } = this.prefill;
    const { position, options, pictures, staysHere } = sequence;
    // Only the main route has adapters, pictures' embeddings and the head.
    const isPlain = !options.adapter && pictures.length === 0 && !run.work.scoring;
    if (!isPlain || run.work.activations || this.declined.has(run)) return false;
    if (route.broken.aborted || (staysHere && route.usesPeers)) return false;
    const { reading } = this;
    if (reading?.run === run && reading.end === position) return true;
    return pays(run.from - position, position - this.reusable(sequence.history, position));
  }

  /** Resolves with no results unless the main route has the chunk now. The scheduler then has it computed again. */
  async execute(step: ScheduledStep, executor: Executor): Promise<StepResult[] | undefined> {
    const { run, position, length, history } = step;
    const { signal } = step.sequence.leaving;
    const isNext = this.reading?.run === run && this.reading.end === position;
    const reading = (this.reading = (isNext && this.reading) || this.begin(step, signal));
    const end = (reading.end = position + length);
    const before = reading.handed;
    const lowerHeapLimit = raiseHeapLimit();
    const handOver = async (): Promise<void> => {
      await reading.begun;
      const arriving = await this.compute(step, executor.tensorOf(step.input), signal);
      await before;
      const { checkedAt = -1 } = reading;
      if (position <= checkedAt && checkedAt < end)
        await this.check(arriving, () => executor.execute([step], signal), signal);
      else
        for (const { piece, shares } of arriving)
          await writePiece(this.mainStages, piece, (await Promise.all(shares)).flat());
    };
    try {
      await (reading.handed = handOver());
      if (end === run.from && this.finish(reading))
        this.held = { history, tokens: run.tokens.slice(0, end), isLong: history.log.isLong };
      return [{ token: null, tensors: [] }];
    } catch (error) {
      await before.catch(ignore);
      this.finish(reading);
      if (codeOf(error) === 'no_free_slot') this.declined.add(run);
      else if (!signal.aborted && !this.main.broken.aborted)
        void this.prefill.route.break(Promise.resolve(asStagecoachError(error)));
      return undefined;
    } finally {
      lowerHeapLimit();
    }
  }

  /** How many of a text's tokens before `position` need not be copied to the prefill stages. */
  private reusable(history: History, position: number): number {
    const { held } = this;
    if (held?.history !== history || held.isLong !== history.log.isLong) return 0;
    const common = Math.min(commonLength(held.tokens, history.tokens), position);
    if (common === held.tokens.length) return common;
    // A window may have moved on. Recurrent state has, and is copied along with at least one token.
    const hasWindows = this.stages.some(({ layout }) => layout.state.some(isWindowed));
    return hasWindows ? 0 : Math.max(Math.min(common, position - 1), 0);
  }

  private begin({ run, history, position }: ScheduledStep, signal: AbortSignal): Reading {
    const [reusable, heldLength] = [this.reusable(history, position), this.held?.tokens.length];
    this.held = undefined;
    // Each piece of each stage's state listens.
    setMaxListeners(0, signal);
    this.reading?.stopListening();
    const catchUp = async (): Promise<void> => {
      // A lender may have given the slot to someone else meanwhile.
      const isKept = await Promise.all(
        this.stages.map(async (stage) => {
          const length = await stage.claim(this.name);
          return length === heldLength || stage.layout.state.length === 0;
        }),
      );
      const start = isKept.every(Boolean) ? reusable : 0;
      const lacking = { sequence: history.name, position: start, length: position - start };
      await copyState(this.mainStages, lacking, this.stages, this.name, signal);
    };
    const checkedAt = this.prefill.check?.isDue() ? randomInt(position, run.from) : undefined;
    const reading: Reading = {
      ...{ run, begun: catchUp(), checkedAt, end: position, handed: Promise.resolve() },
      stopListening: onAbort(signal, () => {
        void reading.handed.catch(ignore).then(() => this.finish(reading));
      }),
    };
    return reading;
  }

  /** Gives the slot up. False if that has been done. */
  private finish(reading: Reading): boolean {
    if (this.reading !== reading) return false;
    reading.stopListening();
    this.reading = undefined;
    for (const stage of this.stages) stage.release(this.name, true).catch(ignore);
    return true;
  }

  /** Each stage is asked for the state along with the step, so that it answers before it starts the next chunk. */
  private async compute(
    { history, position, length, snapshot }: ScheduledStep,
    tokens: Tensor,
    signal: AbortSignal,
  ): Promise<Arriving[]> {
    const pieces = piecesOf(this.stages, { sequence: history.name, position, length, snapshot });
    const arriving = pieces.map((piece): Arriving => ({ piece, shares: [] }));
    const known = [tokens];
    const long = history.log.isLong || undefined;
    for (const stage of this.stages) {
      const tensors = stage.layout.inputs.map((name) => findTensor(known, name));
      const step = { sequence: this.name, position, length, long, tensors };
      const stepping = stage.step([step], this.prefill.route.epoch, signal);
      for (const { piece, shares } of withState([stage]).length > 0 ? arriving : []) {
        const share = stage.readState({ ...piece, sequence: this.name }, signal);
        share.catch(ignore);
        shares.push(share);
      }
      known.push(...at(await stepping, 0).tensors);
    }
    return arriving;
  }

  /** The main route computes the chunk itself, and a peer's state for it must agree with that. */
  private async check(
    arriving: readonly Arriving[],
    onMain: () => Promise<unknown>,
    signal: AbortSignal,
  ): Promise<void> {
    const claimed = await Promise.all(arriving.map(({ shares }) => Promise.all(shares)));
    await onMain();
    for (const [index, { piece }] of arriving.entries()) {
      const right = await readPiece(this.mainStages, piece, signal);
      for (const [place, stage] of withState(this.stages).entries())
        await this.prefill.check?.compare(stage, at(at(claimed, index), place), right, signal);
    }
  }
}
