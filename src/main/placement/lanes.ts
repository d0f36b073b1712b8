// Decides which of a model's routes gets the next job. Nothing is dealt out ahead: a job waits until some
// route has a free lane, so each route does as many as its speed allows.
import { least, sum } from '../../shared/lists.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { BatchContext } from './batch-context.ts';
import type { Route } from './route.ts';

/** A graph's worker finds its next inputs waiting. A peer's are longer on their way. */
const GRAPH_LANES = { here: 2, onPeer: 3 };
/** A route that takes no more than this many times as long as the fastest is never passed over. */
const NEARLY_AS_FAST = 1.5;

/** One run of a graph, or one sequence of a language model. */
export interface Job {
  readonly batch?: BatchContext;
  readonly mayUseMain: boolean;
  /** The replicas that may take it. */
  readonly replicas: 'none' | 'here' | 'all';
}

/** A job's right to use a route. */
export interface Lane {
  readonly job: Job;
  /** Undefined for the main route. */
  readonly replica: Route | undefined;
  /** When the job began, which is after any load. */
  startMs?: number;
  /** Further calls do nothing. */
  release(hasSucceeded?: boolean): void;
}

/** A route, with its jobs and its speed. */
export class Runner {
  readonly busy = new Set<Lane>();
  /** How long its recent jobs took. */
  latencyMs: number | undefined;
  lastUsedMs = performance.now();

  /** The main route is unknown until it has been planned, and changes after a loss. */
  constructor(
    public route: Route | undefined,
    readonly isMain: boolean,
  ) {}

  get lanes(): number {
    const { route } = this;
    if (!route) return 1;
    const slots = route.stages[0]?.part.slots ?? 0;
    if (slots > 0) return slots;
    // An untried replica may be slow or wrong.
    if (!this.isMain && this.latencyMs === undefined) return 1;
    return GRAPH_LANES[route.usesPeers ? 'onPeer' : 'here'];
  }

  allows({ mayUseMain, replicas }: Job): boolean {
    if (this.isMain) return mayUseMain;
    if (this.route?.broken.aborted !== false) return false;
    return replicas === 'all' || (replicas === 'here' && !this.route.usesPeers);
  }

  hasRoomFor({ batch }: Job): boolean {
    // A batch leaves one slot free, since a sequence can take minutes. A graph's run is soon over.
    const leavesOne = batch && this.isMain && (this.route?.stages[0]?.part.slots ?? 0) > 1;
    return this.busy.size < this.lanes - (leavesOne ? 1 : 0);
  }

  /** A first run pages the weights in, so a shorter time counts for more than a longer one. */
  note(elapsedMs: number): void {
    const lastMs = this.latencyMs ?? elapsedMs;
    this.latencyMs = lastMs + (elapsedMs - lastMs) * (elapsedMs < lastMs ? 0.5 : 0.2);
  }
}

interface Waiter {
  readonly job: Job;
  readonly resolve: (lane: Lane | undefined) => void;
}

export class Lanes {
  readonly main = new Runner(undefined, true);
  readonly runners = new Set([this.main]);
  /** In the order of their arrival. */
  private readonly waiters = new Set<Waiter>();

  get waiting(): Job[] {
    return [...this.waiters].map(({ job }) => job);
  }

  /** For a job that doesn't wait here. It still counts, so that batches make way for it. */
  takeMain(job: Job): Lane {
    return this.laneOn(this.main, job);
  }

  /** Resolves with undefined if the job is `dismiss`ed. */
  take(job: Job, signal: AbortSignal): Promise<Lane | undefined> {
    return new Promise((resolve, reject) => {
      const waiter: Waiter = {
        job,
        resolve(lane) {
          stopListening();
          resolve(lane);
        },
      };
      this.waiters.add(waiter);
      const stopListening = onAbort(signal, () => {
        this.waiters.delete(waiter);
        reject(signal.reason as Error);
      });
      this.dispatch();
    });
  }

  dismiss(): void {
    for (const { resolve } of this.waiters) resolve(undefined);
    this.waiters.clear();
  }

  /** Gives free lanes to the jobs that wait: first to requests, then to batches. */
  dispatch(): void {
    const waiters = [...this.waiters].sort((a, b) => Number(!!a.job.batch) - Number(!!b.job.batch));
    for (const waiter of waiters) {
      if ([...this.runners].every(({ busy, lanes }) => busy.size >= lanes)) return;
      const runner = this.runnerFor(waiter.job);
      if (!runner) continue;
      this.waiters.delete(waiter);
      waiter.resolve(this.laneOn(runner, waiter.job));
    }
  }

  /** A slow route gets a job only if the faster ones have work for as long as that job would take it. */
  private runnerFor(job: Job): Runner | undefined {
    const allowed = [...this.runners].filter((runner) => runner.allows(job));
    const free = allowed.filter((runner) => runner.hasRoomFor(job));
    if (free.length === 0 || (!job.batch && free.includes(this.main))) return free[0];
    // The main route is always busy while a request waits for a replica.
    const rivals = job.batch ? allowed : [...this.runners];
    const jobsPerMs = sum(rivals.map(({ lanes, latencyMs = Infinity }) => lanes / latencyMs));
    const backlogMs = job.batch?.msLeft() ?? this.waiters.size / jobsPerMs;
    const fastestMs = least(rivals.map(({ latencyMs = Infinity }) => latencyMs));
    return free
      .filter(({ latencyMs = 0 }) => latencyMs <= backlogMs + NEARLY_AS_FAST * fastestMs)
      .sort((a, b) => a.busy.size - b.busy.size || (a.latencyMs ?? 0) - (b.latencyMs ?? 0))[0];
  }

  private laneOn(runner: Runner, job: Job): Lane {
    const lane: Lane = {
      job,
      replica: runner.isMain ? undefined : runner.route,
      release: (hasSucceeded) => {
        if (!runner.busy.delete(lane)) return;
        runner.lastUsedMs = performance.now();
        if (hasSucceeded && lane.startMs !== undefined)
          runner.note(runner.lastUsedMs - lane.startMs);
        if (this.waiters.size > 0) this.dispatch();
      },
    };
    runner.busy.add(lane);
    return lane;
  }
}
