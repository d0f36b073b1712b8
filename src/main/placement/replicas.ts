import { asStagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { StageStatus } from '../../shared/status.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import { isDecoder, type Model } from '../models/manifest.ts';
import { unloaded } from '../stages/stage.ts';
import { GraphCheck } from './graph-check.ts';
import { Lanes, Runner, type Job, type Lane } from './lanes.ts';
import type { Holder, Placer } from './placer.ts';
import type { Route } from './route.ts';
import { sitesBeside } from './sites.ts';
import type { SpotChecks } from './spot-checks.ts';

const TEND_INTERVAL_MS = 500;
/** Long enough for a client's next burst, or the owner's next batch. */
const IDLE_MS = 30_000;
const MOST_REPLICAS = 32;
/** Peers that fetch the model share this PC's link. Later ones also fetch from those that have it. */
const MOST_LOADING = 4;
/** A site is tried again at doubling intervals. */
const RETRY_MS = { first: 2_000, longest: 300_000 };
/** A replica is given up if a job takes this long, while a route that would do it sooner has nothing to do. */
const STRAGGLER = { leastMs: 2_000, factor: 4 };

export interface ReplicasParts {
  readonly placer: Placer;
  readonly checks: SpotChecks;
  readonly log: (line: string) => void;
}

interface Replica {
  readonly site: string;
  readonly route: Route;
  readonly runner: Runner;
}

/**
 * The further routes of one loaded model, each on one peer or on another device of this PC. They come
 * while there are more jobs than the main route takes, and go when they are idle or their memory is needed.
 * None is repaired: its jobs go to the other routes, and its site is tried again later.
 */
export class Replicas {
  private readonly lanes = new Lanes();
  private readonly replicas = new Set<Replica>();
  private readonly retries = new Map<string, { atMs: number; pauseMs: number }>();
  private readonly closing = new Set<Promise<void>>();
  /** The replicas that would have helped a batch since the last look. */
  private readonly wanted = new Set<Job['replicas']>();
  private timer: NodeJS.Timeout | undefined;
  private isClosed = false;

  constructor(
    private readonly model: Model,
    private readonly parts: ReplicasParts,
  ) {}

  /** How many jobs all routes take at once. */
  get width(): number {
    return this.isClosed ? 0 : sum([...this.lanes.runners].map(({ lanes }) => lanes));
  }

  /** Called with each main route, once it is loaded. No replica takes memory before that. */
  follow(main: Route): void {
    this.lanes.main.route = main;
    this.lanes.dispatch();
    if (this.wanted.size > 0) this.tend();
  }

  /** Waits for a free lane. Without one, the job is left to the main route's own queue. */
  async take(job: Job, signal: AbortSignal): Promise<Lane | undefined> {
    const { lanes } = this;
    if (!this.isClosed && (job.batch || job.replicas !== 'none')) {
      job.batch?.crews.add(this);
      const isCrowded = job.batch && lanes.main.busy.size > 0 && job.replicas !== 'none';
      if (isCrowded && !this.wanted.has(job.replicas)) {
        this.wanted.add(job.replicas);
        this.grow(job.replicas === 'all');
      }
      this.timer ??= setInterval(() => this.tend(), TEND_INTERVAL_MS).unref();
      const lane = await lanes.take(job, signal);
      if (lane) return lane;
    }
    return job.mayUseMain ? lanes.takeMain(job) : undefined;
  }

  /** Ends a replica that failed a job which the main route could do. */
  giveUp(route: Route): void {
    for (const replica of this.replicas) if (replica.route === route) void this.end(replica, true);
  }

  /** With those that are still loading. */
  routes(): Route[] {
    return [...this.replicas].map(({ route }) => route);
  }

  holders(): Holder[] {
    return [...this.replicas].flatMap((replica) => {
      const { reservations } = replica.route;
      return reservations.length > 0 ? { reservations, unload: () => this.end(replica) } : [];
    });
  }

  status(): StageStatus[][] {
    const ready = [...this.replicas].filter(({ runner }) => this.lanes.runners.has(runner));
    return ready.map(({ route }) => route.status());
  }

  /** All jobs go to the main route from now on. Resolves when the replicas' memory is back. */
  async close(): Promise<void> {
    this.isClosed = true;
    clearInterval(this.timer);
    for (const replica of this.replicas) void this.end(replica);
    this.lanes.dismiss();
    await Promise.all(this.closing);
  }

  private tend(): void {
    if (this.isClosed) return;
    const { lanes, wanted } = this;
    const busy = [...lanes.runners].flatMap((runner) => [...runner.busy]);
    const ofBatches = busy.filter(({ job }) => job.batch).map(({ job }) => job);
    for (const job of [...lanes.waiting, ...(ofBatches.length > 1 ? ofBatches : [])])
      wanted.add(job.replicas);
    wanted.delete('none');
    if (wanted.size > 0) this.grow(wanted.has('all'));
    for (const replica of this.replicas) {
      const { busy: jobs, lastUsedMs } = replica.runner;
      const isIdle = jobs.size === 0 && performance.now() - lastUsedMs > IDLE_MS;
      if (isIdle && wanted.size === 0) void this.end(replica);
      else if (this.straggles(replica.runner)) void this.end(replica, true);
    }
    if (wanted.size + this.replicas.size + busy.length === 0) {
      clearInterval(this.timer);
      this.timer = undefined;
    }
    wanted.clear();
    // How long a batch will still take changes without any event.
    lanes.dispatch();
  }

  private straggles(slow: Runner): boolean {
    const idle = [...this.lanes.runners].filter(({ busy }) => busy.size === 0);
    return [...slow.busy].some(({ job, startMs = Infinity }) => {
      const ageMs = performance.now() - startMs;
      const wouldBeSooner = (other: Runner): boolean =>
        other.allows(job) && ageMs > STRAGGLER.factor * (other.latencyMs ?? Infinity);
      return job.batch !== undefined && ageMs > STRAGGLER.leastMs && idle.some(wouldBeSooner);
    });
  }

  private grow(withPeers: boolean): void {
    const { replicas, lanes } = this;
    const { route: main } = lanes.main;
    if (!main || main.broken.aborted) return;
    for (const site of sitesBeside(main, this.parts.placer, withPeers)) {
      const loading = replicas.size - (lanes.runners.size - 1);
      if (replicas.size >= MOST_REPLICAS || loading >= MOST_LOADING) return;
      const isTaken = [...replicas].some((replica) => replica.site === site.id);
      if (isTaken || performance.now() < (this.retries.get(site.id)?.atMs ?? 0)) continue;
      const route = site.reserve();
      if (route) void this.open({ site: site.id, route, runner: new Runner(route, false) });
    }
  }

  private async open(replica: Replica): Promise<void> {
    const { route, runner } = replica;
    const { lanes } = this;
    this.replicas.add(replica);
    for (const reservation of route.reservations) reservation.recall = () => this.end(replica);
    onAbort(route.broken, () => void this.end(replica));
    if (route.usesPeers && !isDecoder(this.model.manifest))
      route.check = new GraphCheck(
        () => lanes.main.route,
        this.parts.checks,
        () => this.giveUp(route),
      );
    await route.load(false).catch((error: unknown) => {
      void route.break(Promise.resolve(asStagecoachError(error)));
    });
    if (route.broken.aborted) return;
    runner.lastUsedMs = performance.now();
    lanes.runners.add(runner);
    lanes.dispatch();
  }

  private async end(replica: Replica, isAtFault = false): Promise<void> {
    const { site, route, runner } = replica;
    if (this.replicas.delete(replica)) {
      this.lanes.runners.delete(runner);
      const hasServed = runner.latencyMs !== undefined && !isAtFault;
      const lastMs = hasServed ? 0 : (this.retries.get(site)?.pauseMs ?? 0);
      const pauseMs = Math.min(Math.max(2 * lastMs, RETRY_MS.first), RETRY_MS.longest);
      this.retries.set(site, { atMs: performance.now() + pauseMs, pauseMs });
      void route.cause?.then(({ code, message }) => {
        this.parts.log(`A replica of ${this.model.name} ended. ${message}`);
        if (code === 'file_damaged' && route.isRepairable)
          this.parts.checks.reportDamage(this.model);
      });
      void route.break(Promise.resolve(unloaded()));
      // A frozen peer answers nothing, so only this host's own stages are waited for.
      route.close().catch(ignore);
      const own = route.stages.filter(({ peer }) => !peer).map((stage) => stage.close());
      const closed: Promise<void> = Promise.allSettled(own).then(() => {
        this.closing.delete(closed);
      });
      this.closing.add(closed);
      this.lanes.dispatch();
    }
    await Promise.all(this.closing);
  }
}
