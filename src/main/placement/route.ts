import { setMaxListeners } from 'node:events';
import type { StagecoachError } from '../../shared/errors.ts';
import type { StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { onAbort, unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import type { Stage } from '../stages/stage.ts';

/** Looks at the results of a graph's stages, and resolves with those to use. */
export interface RunCheck {
  after(
    stage: Stage,
    inputs: readonly Tensor[],
    outputs: readonly Tensor[],
    signal: AbortSignal,
  ): Promise<readonly Tensor[]>;
}

/** Compares the state that a peer hands over with this host's own. */
export interface StateCheck {
  /** Whether to do that for a chunk of the next prompt. */
  isDue(): boolean;
  /** Throws if the peer was wrong. */
  compare(
    stage: Stage,
    claimed: readonly Tensor[],
    right: readonly Tensor[],
    signal: AbortSignal,
  ): Promise<void>;
}

/** A second route of a decoder, without the head, that reads prompts and hands their state over. */
export interface PrefillRoute {
  readonly route: Route;
  /** Whether it is to read so many tokens, if it lacks the state of `lacking` tokens before them. */
  readonly pays: (tokens: number, lacking: number) => boolean;
  /** Only if it has a peer. */
  readonly check: StateCheck | undefined;
}

/** The stages that together cover a model, in its order. The route breaks when any of them ends. */
export class Route {
  /** Once the route is broken: why. */
  cause: Promise<StagecoachError> | undefined;
  /** Whether it broke by losing a peer's stage, or the link between two. Its other stages can then go on. */
  isRepairable = false;
  check: RunCheck | undefined;
  /** Set while one is ready. Losing it doesn't break this route. */
  prefill: PrefillRoute | undefined;
  private readonly breaking = new AbortController();

  constructor(
    readonly model: Model,
    readonly stages: readonly Stage[],
    /** Higher than that of any earlier route of this host. */
    readonly epoch: number,
    readonly isReplica = false,
  ) {
    setMaxListeners(0, this.broken);
    for (const { ended, failure, peer } of stages) {
      const stopListening = onAbort(ended, () => void this.break(failure, peer !== null));
      onAbort(this.broken, stopListening);
    }
  }

  get broken(): AbortSignal {
    return this.breaking.signal;
  }

  get usesPeers(): boolean {
    return this.stages.some(({ peer }) => peer);
  }

  /** What its stages hold of this host's memory. */
  get reservations(): Reservation[] {
    return this.stages.flatMap(({ reservations }) => reservations);
  }

  /** Runs one stage of a graph, which is loaded first if it has waited for its inputs. */
  async run(
    stage: Stage,
    inputs: readonly Tensor[],
    signal: AbortSignal,
  ): Promise<readonly Tensor[]> {
    await unlessAborted(this.open(stage, inputs), signal);
    const outputs = await stage.run(inputs, signal);
    return this.check?.after(stage, inputs, outputs, signal) ?? outputs;
  }

  /** Loads the stages side by side. Unless `all`, it leaves out those that wait for a request's inputs. */
  async load(all: boolean): Promise<void> {
    const due = this.stages.filter(({ wantsInputs }) => all || !wantsInputs);
    await Promise.all(due.map((stage) => this.open(stage)));
  }

  /** The ids of the adapters that any of its stages has loaded. */
  get adapterIds(): string[] {
    return [...new Set(this.running().flatMap(({ adapters }) => adapters.ids))];
  }

  status(): StageStatus[] {
    const own = this.running().map((stage) => stage.status());
    return [...own, ...(this.prefill?.route.status() ?? [])];
  }

  async freshStatus(): Promise<StageStatus[]> {
    const stages = [...this.running(), ...(this.prefill?.route.running() ?? [])];
    await Promise.all(stages.map((stage) => stage.refresh()));
    return this.status();
  }

  async close(): Promise<void> {
    await Promise.all(this.stages.map((stage) => stage.close()));
  }

  break(cause: Promise<StagecoachError>, isRepairable = false): Promise<StagecoachError> {
    if (!this.cause) this.isRepairable = isRepairable;
    this.cause ??= cause;
    this.breaking.abort();
    return this.cause;
  }

  /** If the load fails, this throws the first cause of the route's end. */
  private open(stage: Stage, inputs?: readonly Tensor[]): Promise<Stage> {
    return stage.open(inputs).catch(async (error: unknown) => {
      throw (await this.cause) ?? error;
    });
  }

  private running(): Stage[] {
    return this.stages.filter(({ isLoaded, ended }) => isLoaded && !ended.aborted);
  }
}
