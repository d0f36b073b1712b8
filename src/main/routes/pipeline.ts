import { randomUUID } from 'node:crypto';
import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import type { Step } from '../../shared/decoder/step.ts';
import { codeOf } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { findTensor } from '../../shared/tensor.ts';
import { ignore, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { layoutOf } from '../models/part.ts';
import type { Stage } from '../stages/stage.ts';
import type { Route } from './route.ts';

/** How long to wait for a slot that another requester holds, before asking again. */
const SLOT_RETRY_MS = 100;

interface Hop {
  readonly stage: Stage;
  readonly layout: DecoderLayout;
}

/** A language model's route: hands out slots, and carries steps from the embedding to the head. */
export class Pipeline {
  private static readonly ofRoute = new WeakMap<Route, Promise<Pipeline>>();

  private readonly claims = new SerialQueue();
  private readonly sequences = new Set<string>();
  private slotFreed: () => void = ignore;
  private readonly batches = new SerialQueue();
  private forming: { steps: Step[]; tokens: Promise<(number | null)[]> } | undefined;

  private constructor(
    private readonly hops: readonly Hop[],
    private readonly epoch: number,
  ) {}

  static of(route: Route): Promise<Pipeline> {
    const build = async (): Promise<Pipeline> => {
      const hops: Hop[] = [];
      for (const [index, { part }] of route.legs.entries()) {
        const layout = layoutOf(route.model.manifest, part);
        if (layout) hops.push({ stage: await route.stage(index), layout });
      }
      return new Pipeline(hops, route.epoch);
    };
    const pipeline = Pipeline.ofRoute.get(route) ?? build();
    Pipeline.ofRoute.set(route, pipeline);
    return pipeline;
  }

  get length(): number {
    return this.hops.length;
  }

  get context(): number {
    return at(this.hops, 0).layout.context;
  }

  /** Waits, in the order of arrival, for a slot on every stage. Resolves with the sequence's name. */
  claim(signal: AbortSignal): Promise<string> {
    const sequence = randomUUID();
    const claimed = this.claims.run(async () => {
      for (;;) {
        signal.throwIfAborted();
        if (this.sequences.size >= at(this.hops, 0).layout.slots) {
          await unlessAborted(new Promise<void>((resolve) => (this.slotFreed = resolve)), signal);
        } else if (await this.claimEverywhere(sequence)) {
          return sequence;
        } else {
          // At random, so that two requesters that each got a part don't collide again.
          await sleep(SLOT_RETRY_MS * (0.5 + Math.random()), undefined, { signal });
        }
      }
    });
    return unlessAborted(claimed, signal).catch((error: unknown) => {
      claimed.then(() => this.release(sequence), ignore);
      throw error;
    });
  }

  async release(sequence: string): Promise<void> {
    await Promise.allSettled(this.hops.map(({ stage }) => stage.release(sequence)));
    this.sequences.delete(sequence);
    this.slotFreed();
  }

  /** Runs steps through every stage. Resolves with the token chosen for each, if it asked for one. */
  async pass(steps: readonly Step[], signal?: AbortSignal): Promise<(number | null)[]> {
    const known = steps.map(({ tensors }) => [...tensors]);
    let tokens: (number | null)[] = [];
    for (const { stage, layout } of this.hops) {
      const isOnlyHead = layout.logits !== null && layout.caches.length === 0;
      if (isOnlyHead && steps.every(({ sampling }) => !sampling)) break;
      const forStage = steps.map((step, index) => ({
        ...step,
        // A stage is sent what its graph reads and no more: peers see neither tokens nor settings.
        sampling: layout.logits === null ? undefined : step.sampling,
        tensors: layout.inputs.map((name) => findTensor(at(known, index), name)),
      }));
      const results = await stage.step(forStage, this.epoch, signal);
      results.forEach(({ tensors }, index) =>
        at(known, index).push(...layout.outputs.map((name) => findTensor(tensors, name))),
      );
      tokens = results.map(({ token }) => token);
    }
    return tokens;
  }

  /** Passes a one-token step, together with those of the other sequences that are ready. */
  async passInBatch(step: Step): Promise<number | null> {
    if (!this.forming) {
      const steps: Step[] = [];
      const tokens = this.batches.run(async () => {
        // Lets the sequences of the last batch come round again.
        if (this.sequences.size > 1) await setImmediate();
        this.forming = undefined;
        return this.pass(steps);
      });
      this.forming = { steps, tokens };
    }
    const { steps, tokens } = this.forming;
    const index = steps.push(step) - 1;
    return (await tokens)[index] ?? null;
  }

  private async claimEverywhere(sequence: string): Promise<boolean> {
    this.sequences.add(sequence);
    const answers = await Promise.allSettled(this.hops.map(({ stage }) => stage.claim(sequence)));
    const errors = answers.flatMap((answer) =>
      answer.status === 'rejected' ? [answer.reason as Error] : [],
    );
    if (errors.length === 0) return true;
    await this.release(sequence);
    const failure = errors.find((error) => codeOf(error) !== 'no_free_slot');
    if (failure) throw failure;
    return false;
  }
}
