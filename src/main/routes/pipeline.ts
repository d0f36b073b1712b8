import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import { TOKEN_MASK, type Step, type StepResult } from '../../shared/decoder/step.ts';
import { codeOf } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { findTensor } from '../../shared/tensor.ts';
import { ignore, onAbort, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { layoutOf } from '../models/part.ts';
import type { Stage } from '../stages/stage.ts';
import type { Leg } from './leg.ts';
import type { Hop } from './replay.ts';
import type { Route } from './route.ts';
import type { TensorLog } from './tensor-log.ts';

/** How long to wait for a slot that another requester holds, before asking again. */
const SLOT_RETRY_MS = 100;
/** Two requesters could each hold what the other waits for, so a sequence lets go in the end. */
const REJOIN_MS = 5_000;

/** What a step asks of the head. No other stage is told. */
export type HeadOrder = Pick<Step, 'sampling' | 'scoring' | 'hidden_state'> & {
  readonly mask?: Uint8Array;
};

/** A step, and where to log what goes to peers and comes from them. */
export interface Passage extends Pick<Step, 'sequence' | 'position' | 'length' | 'tensors'> {
  readonly order: HeadOrder | undefined;
  readonly log: TensorLog;
}

/** A language model's route: hands out slots, and carries steps from the embedding to the head. */
export class Pipeline {
  private static readonly ofRoute = new WeakMap<Route, Promise<Pipeline>>();

  private readonly claims = new SerialQueue();
  private readonly sequences = new Set<string>();
  private slotFreed: () => void = ignore;
  private readonly batches = new SerialQueue();
  private forming: { steps: Passage[]; results: Promise<StepResult[]> } | undefined;

  private constructor(
    readonly route: Route,
    readonly hops: readonly (Hop & { leg: Leg })[],
  ) {
    onAbort(route.broken, () => this.slotFreed());
  }

  static of(route: Route): Promise<Pipeline> {
    const build = async (): Promise<Pipeline> => {
      const hops: (Hop & { leg: Leg })[] = [];
      for (const [index, leg] of route.legs.entries()) {
        const layout = layoutOf(route.model.manifest, leg.part);
        if (layout) hops.push({ stage: await route.stage(index), layout, leg });
      }
      return new Pipeline(route, hops);
    };
    const pipeline = Pipeline.ofRoute.get(route) ?? build();
    Pipeline.ofRoute.set(route, pipeline);
    return pipeline;
  }

  get context(): number {
    return at(this.hops, 0).layout.context;
  }

  get slots(): number {
    return at(this.hops, 0).layout.slots;
  }

  /** Waits, in the order of arrival, for a slot on every stage. */
  claim(sequence: string, signal: AbortSignal): Promise<void> {
    const stages = this.hops.map(({ stage }) => stage);
    const claimed = this.claims.run(async () => {
      for (;;) {
        signal.throwIfAborted();
        this.route.broken.throwIfAborted();
        if (this.sequences.size >= this.slots)
          await unlessAborted(new Promise<void>((resolve) => (this.slotFreed = resolve)), signal);
        else if (await this.claimOn(stages, sequence)) return;
        else await pause(signal);
      }
    });
    return unlessAborted(claimed, signal).catch((error: unknown) => {
      claimed.then(() => this.release(sequence), ignore);
      throw error;
    });
  }

  /** For a sequence from the route before: claims the stages that are new, ahead of any that wait. */
  async rejoin(sequence: string, held: ReadonlySet<Stage>, signal: AbortSignal): Promise<boolean> {
    const stages = this.hops.map(({ stage }) => stage).filter((stage) => !held.has(stage));
    for (const untilMs = performance.now() + REJOIN_MS; performance.now() < untilMs;) {
      if (await this.claimOn(stages, sequence)) return true;
      await pause(signal);
    }
    await this.release(sequence);
    return false;
  }

  release(sequence: string): Promise<void> {
    return this.releaseOn(
      this.hops.map(({ stage }) => stage),
      sequence,
    );
  }

  /** Runs steps through every stage. Resolves with the last stage's result for each. */
  async pass(passages: readonly Passage[], signal?: AbortSignal): Promise<StepResult[]> {
    const known = passages.map(({ tensors }) => [...tensors]);
    let results: StepResult[] = [];
    for (const { stage, layout, leg } of this.hops) {
      const isOnlyHead = layout.logits !== null && layout.caches.length === 0;
      if (isOnlyHead && passages.every(({ order }) => !order)) break;
      // A stage is sent what its graph reads and no more: peers see no tokens, masks or settings.
      const steps = passages.map(({ sequence, position, length, order }, index) => {
        const tensors = layout.inputs.map((name) => findTensor(at(known, index), name));
        const step = { sequence, position, length, tensors };
        return layout.logits === null ? step : withOrder(step, order);
      });
      results = await stage.step(steps, this.route.epoch, signal);
      passages.forEach(({ position, log }, index) => {
        const outputs = layout.outputs.map((name) => findTensor(at(results, index).tensors, name));
        at(known, index).push(...outputs);
        if (leg.peer)
          for (const tensor of [...at(steps, index).tensors, ...outputs])
            log.write(position, tensor);
      });
    }
    return results;
  }

  /** Passes a one-token step, together with those of the other sequences that are ready. */
  async passInBatch(passage: Passage): Promise<StepResult> {
    if (!this.forming) {
      const steps: Passage[] = [];
      const results = this.batches.run(async () => {
        // Lets the sequences of the last batch come round again.
        if (this.sequences.size > 1) await setImmediate();
        this.forming = undefined;
        return this.pass(steps);
      });
      this.forming = { steps, results };
    }
    const { steps, results } = this.forming;
    const index = steps.push(passage) - 1;
    return at(await results, index);
  }

  private async claimOn(stages: readonly Stage[], sequence: string): Promise<boolean> {
    this.sequences.add(sequence);
    const answers = await Promise.allSettled(stages.map((stage) => stage.claim(sequence)));
    const errors = answers.flatMap((answer) =>
      answer.status === 'rejected' ? [answer.reason as Error] : [],
    );
    if (errors.length === 0) return true;
    await this.releaseOn(stages, sequence);
    const failure = errors.find((error) => codeOf(error) !== 'no_free_slot');
    if (failure) throw failure;
    return false;
  }

  private async releaseOn(stages: readonly Stage[], sequence: string): Promise<void> {
    await Promise.allSettled(stages.map((stage) => stage.release(sequence)));
    this.sequences.delete(sequence);
    this.slotFreed();
  }
}

function withOrder(step: Step, { mask, ...order }: HeadOrder = {}): Step {
  const masks = mask
    ? [{ name: TOKEN_MASK, dtype: 'uint8' as const, shape: [mask.length], data: mask }]
    : [];
  return { ...step, ...order, tensors: [...step.tensors, ...masks] };
}

/** At random, so that two requesters that each got a part don't collide again. */
function pause(signal: AbortSignal): Promise<void> {
  return sleep(SLOT_RETRY_MS * (0.5 + Math.random()), undefined, { signal });
}
