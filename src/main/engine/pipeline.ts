import { setTimeout as sleep } from 'node:timers/promises';
import type { StepResult } from '../../shared/decoder/step.ts';
import { codeOf } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { ignore, onAbort, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { layoutOf } from '../models/part.ts';
import type { Route } from '../placement/route.ts';
import type { Stage } from '../stages/stage.ts';
import { Batcher } from './batcher.ts';
import { chainsOf, type RouteHop } from './chains.ts';
import { GuessCost } from './guess-cost.ts';
import { Trip, type Passage } from './passage.ts';
import { PrefixCache, type CachedPrompt, type Trail } from './prefix-cache.ts';

/** How long to wait for a slot that another requester holds, before asking again. */
const SLOT_RETRY_MS = 100;
/** Two requesters could each hold what the other waits for, so a sequence lets go in the end. */
const REJOIN_MS = 5_000;

/** A slot on every stage, and how many of the trail's tokens all of them still have. */
export interface Claimed {
  readonly trail: Trail;
  readonly length: number;
}

/** A language model's route: hands out slots, and carries steps from the embedding to the head. */
export class Pipeline {
  private static readonly ofRoute = new WeakMap<Route, Promise<Pipeline>>();

  readonly hops: readonly RouteHop[];
  readonly guessCost = new GuessCost();
  readonly batcher: Batcher;
  /** How many devices compute its layers. */
  readonly lanes: number;
  private readonly prefixes: PrefixCache;
  private readonly claims = new SerialQueue();
  private readonly sequences = new Set<string>();
  private slotFreed: () => void = ignore;

  private constructor(
    readonly route: Route,
    private readonly chains: readonly (readonly RouteHop[])[],
  ) {
    this.hops = chains.flat();
    const devices = this.hops
      .filter(({ layout }) => layout.state.length > 0)
      .map(({ leg, stage }) => `${leg.peer?.id ?? ''}/${stage.status().device_name}`);
    this.lanes = Math.max(new Set(devices).size, 1);
    this.prefixes = new PrefixCache(this.slots);
    this.batcher = new Batcher(
      this.lanes,
      () => this.sequences.size,
      (passages) => this.pass(passages),
    );
    onAbort(route.broken, () => this.slotFreed());
  }

  static of(route: Route): Promise<Pipeline> {
    const build = async (): Promise<Pipeline> => {
      const hops: RouteHop[] = [];
      for (const [index, leg] of route.legs.entries()) {
        const layout = layoutOf(route.model.manifest, leg.part);
        if (layout) hops.push({ stage: await route.stage(index), layout, leg });
      }
      return new Pipeline(route, await chainsOf(route.model.manifest, hops));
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

  /** Whether each sequence has a run to itself. Otherwise guesses would break batches up. */
  get isSparse(): boolean {
    return this.sequences.size <= this.lanes;
  }

  /** Waits, in the order of arrival, for slots. With a prompt, a kept trail may take the place of `own`. */
  claim(own: Trail, prompt: CachedPrompt | undefined, signal: AbortSignal): Promise<Claimed> {
    const claimed = this.claims.run(async () => {
      for (;;) {
        signal.throwIfAborted();
        this.route.broken.throwIfAborted();
        if (this.sequences.size >= this.slots) {
          await unlessAborted(new Promise<void>((resolve) => (this.slotFreed = resolve)), signal);
          continue;
        }
        const kept = prompt && this.prefixes.take(prompt, this.sequences.size);
        const trail = kept ?? own;
        const length = await this.claimOn(this.hops, trail.name, kept !== undefined);
        if (length !== undefined) return { trail, length };
        if (kept) this.prefixes.keep(kept);
        await pause(signal);
      }
    });
    return unlessAborted(claimed, signal).catch((error: unknown) => {
      claimed.then(({ trail }) => this.release(trail, trail !== own), ignore);
      throw error;
    });
  }

  /** For a sequence from the route before: claims the stages that are new, ahead of any that wait. */
  async rejoin(trail: Trail, held: ReadonlySet<Stage>, signal: AbortSignal): Promise<boolean> {
    const hops = this.hops.filter(({ stage }) => !held.has(stage));
    for (const untilMs = performance.now() + REJOIN_MS; performance.now() < untilMs;) {
      if ((await this.claimOn(hops, trail.name, false)) !== undefined) return true;
      await pause(signal);
    }
    await this.release(trail, false);
    return false;
  }

  /** Each stage takes its calls in order, so the next claim need not wait for the answers. */
  release(trail: Trail, keeps: boolean): Promise<void> {
    const isKept = keeps && trail.tokens.length > 0;
    if (isKept) this.prefixes.keep(trail);
    return this.releaseOn(this.hops, trail.name, isKept);
  }

  /** Runs steps through every stage. Resolves with the last stage's result for each. */
  pass(passages: readonly Passage[], signal?: AbortSignal): Promise<StepResult[]> {
    return new Trip(this.route, passages, signal).through(this.chains);
  }

  /** Resolves with the fewest tokens that a cache has of the sequence; undefined if one has no slot. */
  private async claimOn(
    hops: readonly RouteHop[],
    sequence: string,
    isKept: boolean,
  ): Promise<number | undefined> {
    this.sequences.add(sequence);
    const errors: Error[] = [];
    const lengths = await Promise.all(
      hops.map(async ({ stage, layout }) => {
        const length = await stage
          .claim(sequence)
          .catch((error: unknown) => errors.push(error as Error));
        return layout.state.length > 0 ? length : Infinity;
      }),
    );
    if (errors.length === 0) return Math.min(...lengths);
    await this.releaseOn(hops, sequence, isKept);
    const failure = errors.find((error) => codeOf(error) !== 'no_free_slot');
    if (failure) throw failure;
    return undefined;
  }

  private async releaseOn(
    hops: readonly RouteHop[],
    sequence: string,
    keeps: boolean,
  ): Promise<void> {
    const released = Promise.allSettled(hops.map(({ stage }) => stage.release(sequence, keeps)));
    this.sequences.delete(sequence);
    this.slotFreed();
    await released;
  }
}

/** At random, so that two requesters that each got a part don't collide again. */
function pause(signal: AbortSignal): Promise<void> {
  return sleep(SLOT_RETRY_MS * (0.5 + Math.random()), undefined, { signal });
}
