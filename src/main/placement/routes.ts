import { once, setMaxListeners } from 'node:events';
import { asStagecoachError, Overdue, StagecoachError } from '../../shared/errors.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress, RouteStatus } from '../../shared/status.ts';
import { Changes, ignore, onAbort, unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Adapter } from '../models/adapter.ts';
import { isDecoder, type AdapterNeeds, type Model } from '../models/manifest.ts';
import { unloaded } from '../stages/stage.ts';
import { AdapterRefused, holdAdapter, needsAfter, needsWith } from './adapters.ts';
import {
  evictUntil,
  reservationsOf,
  type Holder,
  type Placer,
  type RouteRequest,
} from './placer.ts';
import type { Route } from './route.ts';
import { Spares } from './spares.ts';
import type { SpotChecks } from './spot-checks.ts';

/**
 * How often a request may move to a new route. A generation that loses peers gains tokens between the
 * losses, so it may move often. A graph, a device or a worker of this host may fail the same way each time.
 */
const MAX_MOVES = { ofGeneration: 32, other: 3 };
/** How long running requests get to finish before a route that must go is closed. */
const DRAIN_MS = 10_000;

export interface UseOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
  /** An adapter of the model. The route's stages have it for as long as the work runs. */
  readonly adapter?: Adapter;
}

export interface RoutesParts {
  readonly placer: Placer;
  readonly checks: SpotChecks;
  readonly isKept: (name: string) => boolean;
  readonly isStored: (name: string) => boolean;
  readonly loans: () => Holder[];
  readonly settings: () => Settings;
  readonly log: (line: string) => void;
  /** Called when an outdated route is gone, if `reload` had to leave it to its requests. */
  readonly onReloaded: () => void;
}

interface Entry extends RouteRequest {
  readonly users: Set<UseOptions>;
  readonly dropping: AbortController;
  readonly spares: Spares;
  /** The settings as they were when its first load began. */
  readonly settings: Settings;
  /** An outdated route takes no new requests, and is unloaded when its running ones have ended. */
  isOutdated: boolean;
  loaded?: Promise<Route>;
  /** Null while the route is ready. */
  progress: Progress | null;
  lastUsedMs: number;
}

/** Decides when models are loaded, loaded again after a loss, and evicted. There is one route for each name. */
export class Routes {
  /** In the order of their last use. */
  private readonly entries = new Map<string, Entry>();
  private readonly closing = new Set<Promise<void>>();
  /** Notified when a request leaves a route. */
  private readonly departures = new Changes();
  /** By a model's name: what its next plan must allow for, since its route has refused an adapter. */
  private readonly nextNeeds = new Map<string, AdapterNeeds>();

  constructor(private readonly parts: RoutesParts) {
    parts.checks.onDrop = (peerId, reason) => {
      for (const { route } of [...this.entries.values()])
        if (route?.stages.some(({ peer }) => peer?.id === peerId))
          void route.break(Promise.resolve(reason));
    };
  }

  /**
   * Runs `work` on the model's route, which is loaded first if need be. If a worker, a device or a
   * peer is lost, `work` is called again with the route that takes its place.
   */
  async use<Result>(
    model: Model,
    options: UseOptions,
    work: (route: Route) => Promise<Result>,
  ): Promise<Result> {
    const { adapter } = options;
    let waitsForOutdated = true;
    let mayLoadAgain = true;
    let loss: StagecoachError | undefined;
    const moves = { ofGeneration: 0, other: 0 };
    for (;;) {
      for (let old; waitsForOutdated && (old = this.outdatedFor(model));) {
        options.onProgress?.({ text: `Waiting for ${model.name} to finish, to apply a change` });
        await unlessAborted(once(old.dropped, 'abort'), options.signal);
      }
      waitsForOutdated = false;
      const entry = this.entryFor(model, adapter);
      const user = { ...options };
      let route: Route | undefined;
      let releaseAdapter: (() => void) | undefined;
      entry.users.add(user);
      try {
        if (entry.progress) user.onProgress?.(entry.progress);
        route = await unlessAborted((entry.loaded ??= this.load(entry)), options.signal);
        if (adapter) releaseAdapter = await holdAdapter(route.stages, adapter, options);
        return await work(route);
      } catch (thrown) {
        if (options.signal.aborted) throw thrown;
        const error = asStagecoachError(thrown);
        if (loss && !route) {
          const message = `${loss.message} There is no other route. ${error.message}`;
          throw new StagecoachError(loss.code, message, error.remedy);
        }
        // The plan that failed had to allow for another request's adapter.
        if (
          !route &&
          mayLoadAgain &&
          entry.model.forAdapters?.ids.some((id) => id !== adapter?.id)
        ) {
          mayLoadAgain = false;
          continue;
        }
        if (adapter && thrown instanceof AdapterRefused && !route?.cause) {
          await this.planAgain(entry, adapter, thrown);
          waitsForOutdated = true;
          continue;
        }
        loss = await route?.cause;
        if (!route || !loss) throw thrown;
        const move = moveAfter(route, loss);
        if (move && moves[move]++ < MAX_MOVES[move]) continue;
        if (entry.users.size === 1 && !entry.isKept()) void this.drop(entry);
        throw ['stage_closed', 'cancelled'].includes(error.code) ? loss : thrown;
      } finally {
        releaseAdapter?.();
        entry.users.delete(user);
        this.departures.notify();
        entry.lastUsedMs = performance.now();
        // A request that began before its model was renamed or removed must leave no route behind.
        if (!this.parts.isStored(model.name)) entry.isOutdated = true;
        if (entry.isOutdated && entry.users.size === 0)
          void this.drop(entry).then(this.parts.onReloaded);
      }
    }
  }

  /**
   * Has one model, or all, planned afresh. An unused route is unloaded now. A route in use is unloaded
   * when its requests have ended.
   */
  async reload(name?: string): Promise<void> {
    const entries = [...this.entries.values()].filter(
      ({ model }) => name === undefined || model.name === name,
    );
    for (const entry of entries) entry.isOutdated = true;
    const free = entries.filter(({ users }) => users.size === 0);
    await Promise.all(free.map((entry) => this.drop(entry)));
  }

  /** Takes these adapters off all stages, each as soon as no request uses it. */
  async dropAdapters(isMeant: (id: string) => boolean): Promise<void> {
    const stages = [...this.entries.values()].flatMap(({ route }) => route?.stages ?? []);
    await Promise.all(
      stages.flatMap(({ adapters }) => adapters.ids.filter(isMeant).map((id) => adapters.drop(id))),
    );
  }

  /** The settings under which each route was loaded. */
  settingsInUse(): Settings[] {
    return [...this.entries.values()].map(({ settings }) => settings);
  }

  /** Ends loans and unloads unused models until something `fits`, if that is enough. */
  makeWay(fits: (released: readonly Reservation[]) => boolean): Promise<void> {
    return evictUntil(fits, () => this.evictable());
  }

  /** Resolves when the route's memory is back. Requests that still run on it then fail. */
  async unload(
    name: string,
    when: 'now' | 'if_idle' | 'drained' = 'now',
    reason?: StagecoachError,
  ): Promise<void> {
    const entry = this.entries.get(name);
    if (entry && (when !== 'if_idle' || entry.users.size === 0))
      await this.drop(entry, when === 'drained', reason);
  }

  async unloadAll(when: 'now' | 'if_idle'): Promise<void> {
    await Promise.all([...this.entries.keys()].map((name) => this.unload(name, when)));
    await Promise.all(this.closing);
  }

  /** Unloads the routes that aren't kept, and that no request has used for `forMs`. */
  async unloadUnused(forMs: number): Promise<void> {
    const unused = this.unneeded().filter(
      ({ lastUsedMs }) => performance.now() - lastUsedMs >= forMs,
    );
    await Promise.all(unused.map((entry) => this.drop(entry)));
  }

  /** Has idle peers load second copies for the routes that are kept. */
  async tendSpares(): Promise<void> {
    for (const { route, spares, progress, isKept } of [...this.entries.values()])
      if (route && !progress && isKept()) await spares.tend(route).catch(ignore);
  }

  /** The routes with their memory, in the order in which to give them up: busy and kept ones last. */
  holders(): Holder[] {
    const worth = ({ users, isKept }: Entry): number =>
      2 * Math.sign(users.size) + Number(isKept());
    const entries = [...this.entries.values()].sort((a, b) => worth(a) - worth(b));
    return [this.parts.checks.holder(), ...entries.map((entry) => this.holderOf(entry))];
  }

  /** Resolves when no route is on its way out. */
  async settled(): Promise<void> {
    await Promise.all(this.closing).catch(ignore);
  }

  has(name: string): boolean {
    return this.entries.has(name);
  }

  status(): RouteStatus[] {
    return [...this.entries.values()]
      .map(({ model, route, progress }) => ({
        model: model.name,
        state: progress ? ('loading' as const) : ('ready' as const),
        progress,
        stages: route?.status() ?? [],
        adapters: route?.adapterIds ?? [],
      }))
      .sort((a, b) => a.model.localeCompare(b.model));
  }

  /** Whether the model is loaded, or could be now. */
  async canServe(model: Model): Promise<boolean> {
    if (this.entries.get(model.name)?.route?.broken.aborted === false) return true;
    const { placer, checks } = this.parts;
    return placer
      .survey(model)
      .then((peers) =>
        placer.canPlan({ model, peers }, reservationsOf([checks.holder(), ...this.evictable()])),
      )
      .catch(() => false);
  }

  /**
   * Has a route that refused an adapter make way for one that takes it, once its running answers have
   * ended. If there is no such route, this throws the refusal, and the present one stays.
   */
  private async planAgain(entry: Entry, adapter: Adapter, refusal: AdapterRefused): Promise<void> {
    const { placer, checks } = this.parts;
    const earlier = entry.model.forAdapters;
    const needs = needsAfter(refusal, adapter, earlier);
    if (!needs) throw refusal;
    const model = { ...entry.model, forAdapters: needs };
    const released = reservationsOf([this.holderOf(entry), checks.holder(), ...this.evictable()]);
    // An advert doesn't say how much a peer would have free without this route's loan.
    const asksSamePeer = refusal.peerId !== undefined && !needs.refusedBy.includes(refusal.peerId);
    if (!asksSamePeer && !placer.canPlan({ model, peers: await placer.survey(model) }, released))
      throw refusal;
    this.nextNeeds.set(model.name, needs);
    entry.isOutdated = true;
  }

  /** The route that has to go before the model's next request can begin. */
  private outdatedFor(model: Model): Entry | undefined {
    const { name, id } = model;
    this.parts.placer.checkPresent(model);
    // The name may now stand for another model than the loaded one. The loaded one finishes its answers first.
    if (this.entries.get(name)?.model.id !== id) void this.reload(name);
    const entry = this.entries.get(name);
    return entry?.isOutdated ? entry : undefined;
  }

  private entryFor(model: Model, adapter: Adapter | undefined): Entry {
    if (this.entries.get(model.name)?.model.id !== model.id) void this.unload(model.name);
    const entry = this.entries.get(model.name) ?? this.newEntry(this.withNeeds(model, adapter));
    this.entries.delete(model.name);
    this.entries.set(model.name, entry);
    return entry;
  }

  private withNeeds(model: Model, adapter: Adapter | undefined): Model {
    const needs = this.nextNeeds.get(model.name);
    this.nextNeeds.delete(model.name);
    return { ...model, forAdapters: adapter ? needsWith(adapter, needs) : needs };
  }

  private newEntry(model: Model): Entry {
    const dropping = new AbortController();
    setMaxListeners(0, dropping.signal);
    const entry: Entry = {
      model,
      users: new Set(),
      dropping,
      dropped: dropping.signal,
      settled: () => Promise.all([...this.closing, this.parts.checks.stop()]),
      evictable: () => this.evictable(),
      spares: new Spares(this.parts.placer),
      settings: this.parts.settings(),
      isOutdated: false,
      progress: { text: `Loading ${model.name}` },
      lastUsedMs: performance.now(),
      isKept: () => this.parts.isKept(model.name),
      report(progress) {
        if (entry.progress) entry.progress = progress;
        for (const user of entry.users) user.onProgress?.(progress);
      },
    };
    return entry;
  }

  private async load(entry: Entry): Promise<Route> {
    try {
      const route = await this.parts.placer.build(entry);
      entry.progress = null;
      onAbort(route.broken, () => this.afterBreak(entry, route));
      void this.tendSpares();
      return route;
    } catch (error) {
      await this.drop(entry);
      throw error;
    }
  }

  private afterBreak(entry: Entry, route: Route): void {
    const { model, users, dropped } = entry;
    if (dropped.aborted) return;
    void route.cause?.then(({ code, message }) => {
      this.parts.log(`A stage of ${model.name} ended. ${message}`);
      if (code === 'file_damaged' && route.isRepairable) this.parts.checks.reportDamage(model);
    });
    // Nothing is fetched and loaded for a model that nobody is waiting for.
    const isAwaited = users.size > 0 || (route.isRepairable && entry.isKept());
    const hasLostWorker = route.stages.some(({ peer, ended }) => !peer && ended.aborted);
    if (!isAwaited || !(route.isRepairable || hasLostWorker)) return void this.drop(entry);
    const doing = route.isRepairable ? 'Finding another PC for' : 'Starting a new worker for';
    entry.progress = { text: `${doing} ${model.name}` };
    entry.loaded = this.load(entry);
    entry.loaded.catch(ignore);
    // The cause is known only later, and may rule a new worker out: the old one outgrew the memory, say.
    void route.cause?.then((cause) => {
      if (!route.isRepairable && !moveAfter(route, cause)) void this.drop(entry);
    });
  }

  /** What makes way for the owner's next model, in that order. */
  private evictable(): Holder[] {
    return [...this.parts.loans(), ...this.unneeded().map((entry) => this.holderOf(entry))];
  }

  private holderOf(entry: Entry): Holder {
    return { reservations: entry.route?.reservations ?? [], unload: () => this.drop(entry, true) };
  }

  private unneeded(): Entry[] {
    return [...this.entries.values()].filter(
      ({ users, route, progress, isKept }) => route && !progress && users.size === 0 && !isKept(),
    );
  }

  private async drop(entry: Entry, drains = false, reason = unloaded()): Promise<void> {
    if (!entry.dropped.aborted) {
      entry.dropping.abort(reason);
      this.entries.delete(entry.model.name);
      const close = async (): Promise<void> => {
        if (drains) await this.departures.until(() => entry.users.size === 0, DRAIN_MS);
        const { route, spares, model } = entry;
        void route?.break(Promise.resolve(reason));
        await Promise.all([route?.close(), spares.close(), this.parts.checks.stop(model)]);
      };
      const closed: Promise<void> = close().finally(() => this.closing.delete(closed));
      this.closing.add(closed);
    }
    await this.settled();
  }
}

/** Whether a stage of this host ended in a way that a new worker can make good. */
function isOwnLoss(error: StagecoachError): boolean {
  return ['device_lost', 'worker_failed'].includes(error.code) && !(error instanceof Overdue);
}

/** Which of `MAX_MOVES` a loss counts against. Undefined if the request is to end. */
function moveAfter(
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
