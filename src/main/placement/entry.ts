import { setMaxListeners } from 'node:events';
import { Overdue, StagecoachError } from '../../shared/errors.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore, onAbort, type Changes } from '../../shared/waiting.ts';
import { isDecoder, isEncoder, type Model } from '../models/manifest.ts';
import type { LocalStage } from '../stages/local-stage.ts';
import type { Holder, RouteRequest } from './placer.ts';
import { Prefill } from './prefill.ts';
import { Replicas, type ReplicasParts } from './replicas.ts';
import type { Route } from './route.ts';
import { Spares } from './spares.ts';

/**
 * How often a request may move to a new route. A generation that loses peers gains tokens between the
 * losses, so it may move often. A graph, a device or a worker of this host may fail the same way each time.
 */
export const MAX_MOVES = { ofGeneration: 32, other: 3 };

export interface EntryParts extends ReplicasParts {
  readonly isKept: (name: string) => boolean;
  readonly settings: () => Settings;
  readonly settled: RouteRequest['settled'];
  readonly evictable: () => Holder[];
  readonly onLoaded: () => void;
  /** Notified when a request comes to a route, or leaves it. */
  readonly traffic: Changes;
  /** Called when the entry has no route, and is to get no other. */
  readonly drop: (entry: Entry) => Promise<void>;
}

/** A model's encoder has its owner's name, and a route of its own. */
export function keyOf({ name, manifest }: Model): string {
  return isEncoder(manifest) ? `${name}\0encoder` : name;
}

/** A request that uses an entry, or waits for it. */
interface User {
  readonly onProgress?: (progress: Progress) => void;
  readonly hasPictures?: boolean;
  readonly adapter?: unknown;
}

/** One loaded model: its main route, which is loaded again after a loss, and what stands beside that. */
export class Entry implements RouteRequest {
  readonly users = new Set<User>();
  readonly spares: Spares;
  readonly replicas: Replicas;
  readonly prefill: Prefill;
  /** The settings as they were when its first load began. */
  readonly settings: Settings;
  readonly settled: RouteRequest['settled'];
  readonly evictable: RouteRequest['evictable'];
  route?: Route;
  /** Null while the route is ready. */
  progress: Progress | null;
  lastUsedMs = performance.now();
  /** How long it may be unused, if a client has said so. */
  keepForMs?: number;
  private readonly dropping = new AbortController();
  private readonly outdating = new AbortController();
  private loading: Promise<Route> | undefined;
  /** The ends of the stages that better ones have replaced. */
  private readonly replaced: Promise<void>[] = [];

  constructor(
    readonly model: Model,
    readonly staysHere: boolean,
    private readonly parts: EntryParts,
  ) {
    setMaxListeners(0, this.dropped, this.outdated);
    this.spares = new Spares(parts.placer);
    this.replicas = new Replicas(model, parts);
    this.settings = parts.settings();
    this.prefill = new Prefill(model, this.settings, parts);
    this.settled = parts.settled;
    this.evictable = parts.evictable;
    this.progress = { text: `Loading ${model.name}` };
  }

  get dropped(): AbortSignal {
    return this.dropping.signal;
  }

  /** An outdated route takes no new requests, and is unloaded when its running ones have ended. */
  get outdated(): AbortSignal {
    return this.outdating.signal;
  }

  get isOutdated(): boolean {
    return this.outdated.aborted;
  }

  /** The main route, the one for prompts and the replicas. */
  get routes(): Route[] {
    return [...(this.route ? [this.route] : []), ...this.prefill.routes, ...this.replicas.routes()];
  }

  readonly isKept = (): boolean => this.parts.isKept(this.model.name);

  readonly report = (progress: Progress): void => {
    if (this.progress) this.progress = progress;
    for (const user of this.users) user.onProgress?.(progress);
  };

  outdate(): void {
    this.outdating.abort();
    // The model may have become private.
    this.prefill.keepHere();
  }

  /** Resolves with the main route. The first call loads it. */
  loaded(): Promise<Route> {
    return (this.loading ??= this.load());
  }

  /** Stops any load. Once `drained` has resolved, the routes close under the requests that are left. */
  async close(reason: StagecoachError, drained?: Promise<unknown>): Promise<void> {
    this.dropping.abort(reason);
    this.prefill.keepHere();
    if (drained) await drained;
    const { route, spares, replicas, model } = this;
    void route?.break(Promise.resolve(reason));
    await Promise.all([
      route?.close(),
      this.prefill.close(),
      replicas.close(),
      spares.close(),
      ...this.replaced,
      this.parts.checks.stop(model),
    ]);
  }

  /**
   * Puts a stage that was compiled in the background in place of another, once the requests that run
   * now have ended. A request that has begun since then pauses, and goes on as it would after a repair.
   */
  async move(old: LocalStage, next: LocalStage, signal: AbortSignal): Promise<boolean> {
    const { placer, traffic, log } = this.parts;
    const running = new Set(this.users);
    const holdsUp = (user: User): boolean =>
      running.has(user) || !!user.hasPictures || !!user.adapter;
    await traffic.until(() => !this.progress && ![...this.users].some(holdsUp), Infinity, signal);
    const { route } = this;
    // Adapters run only on the CPU.
    if (!route?.stages.includes(old) || route.broken.aborted || route.adapterIds.length > 0)
      return false;
    await placer.supplied(next, this.report).open();
    if (next.ended.aborted || this.dropped.aborted) return false;
    const moved = placer.routeWith(route, old, next);
    this.loading = Promise.resolve(moved);
    this.takeUp(moved);
    const message = `${this.model.name} has moved to ${next.running.device.name}.`;
    void route.break(
      Promise.resolve(new StagecoachError('stage_closed', message, 'Try again.')),
      true,
    );
    this.replaced.push(old.close());
    log(message);
    return true;
  }

  private async load(): Promise<Route> {
    try {
      const isFirst = !this.route;
      if (isFirst) await this.prefill.reserveAhead(this);
      const route = await this.parts.placer.build(this);
      if (isFirst) await this.prefill.start(route, this);
      this.takeUp(route);
      return route;
    } catch (error) {
      await this.parts.drop(this);
      throw error;
    }
  }

  /** Makes a loaded route the main one. */
  private takeUp(route: Route): void {
    this.route = route;
    this.progress = null;
    this.replicas.follow(route);
    this.prefill.follow(route);
    onAbort(route.broken, () => this.afterBreak(route));
    this.parts.traffic.notify();
    this.parts.onLoaded();
  }

  private afterBreak(route: Route): void {
    const { model, users, dropped, parts } = this;
    if (dropped.aborted || route !== this.route) return;
    void route.cause?.then(({ code, message }) => {
      parts.log(`A stage of ${model.name} ended. ${message}`);
      if (code === 'file_damaged' && route.isRepairable) parts.checks.reportDamage(model);
    });
    // Nothing is fetched and loaded for a model that nobody is waiting for.
    const isAwaited = users.size > 0 || (route.isRepairable && this.isKept());
    const hasLostWorker = route.stages.some(({ peer, ended }) => !peer && ended.aborted);
    if (!isAwaited || !(route.isRepairable || hasLostWorker)) return void parts.drop(this);
    const doing = route.isRepairable ? 'Finding another PC for' : 'Starting a new worker for';
    this.progress = { text: `${doing} ${model.name}` };
    this.loading = this.load();
    this.loading.catch(ignore);
    // The cause is known only later, and may rule a new worker out: the old one outgrew the memory, say.
    void route.cause?.then((cause) => {
      if (!route.isRepairable && !moveAfter(route, cause)) void parts.drop(this);
    });
  }
}

/** Whether a stage of this host ended in a way that a new worker can make good. */
function isOwnLoss(error: StagecoachError): boolean {
  return ['device_lost', 'worker_failed'].includes(error.code) && !(error instanceof Overdue);
}

/** Which of `MAX_MOVES` a loss counts against. Undefined if the request is to end. */
export function moveAfter(
  { model, isRepairable }: Route,
  loss: StagecoachError,
): keyof typeof MAX_MOVES | undefined {
  const { code } = loss;
  // The answer so far, and the states from which it would go on, may be wrong.
  if (code === 'file_damaged') return undefined;
  if (isRepairable && isDecoder(model.manifest)) return 'ofGeneration';
  const mayPass = isRepairable ? code !== 'run_too_long' : isOwnLoss(loss);
  return mayPass ? 'other' : undefined;
}
