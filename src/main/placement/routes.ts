import { once } from 'node:events';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { groupBy } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress, RouteStatus } from '../../shared/status.ts';
import { Changes, ignore, unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Adapter } from '../models/adapter.ts';
import { isDecoder, isEncoder, type AdapterNeeds, type Model } from '../models/manifest.ts';
import type { Compiles } from '../stages/compiles.ts';
import { unloaded } from '../stages/stage.ts';
import { AdapterRefused, holdAdapter, needsAfter, needsWith, ONLY_CPU } from './adapters.ts';
import { currentBatch } from './batch-context.ts';
import { Entry, MAX_MOVES, moveAfter } from './entry.ts';
import type { Job, Lane } from './lanes.ts';
import { takesPictures } from './picture-spans.ts';
import { evictUntil, reservationsOf, type Holder, type Placer } from './placer.ts';
import type { Route } from './route.ts';
import type { SpotChecks } from './spot-checks.ts';

/** How long running requests get to finish before a route that must go is closed. */
const DRAIN_MS = 10_000;
/** Inputs that end one replica may end them all, so their job then goes to the main route. */
const MOST_REPLICA_LOSSES = 2;

export interface UseOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
  /** An adapter of the model. The route's stages have it for as long as the work runs. */
  readonly adapter?: Adapter;
  /** Whether the sequence has pictures. Like adapters, they need the layers on the CPU. */
  readonly hasPictures?: boolean;
  /** A lane from `spareLane`; or 'main' for work that is about that route itself, such as loading it. */
  readonly lane?: Lane | 'main';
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

/** A model's encoder has its owner's name, and a route of its own. */
function keyOf({ name, manifest }: Model): string {
  return isEncoder(manifest) ? `${name}\0encoder` : name;
}

/** Decides when models are loaded and evicted, and gives each request a route. */
export class Routes {
  /** By `keyOf`, in the order of their last use. */
  private readonly entries = new Map<string, Entry>();
  private readonly closing = new Set<Promise<void>>();
  /** Notified when a request comes to a route, or leaves it. */
  private readonly traffic = new Changes();
  /** What a model's next plan must allow for, since its route has refused an adapter. */
  private readonly nextNeeds = new Map<string, AdapterNeeds>();
  /** The models whose next plan must do without peers, for a batch that stays here. */
  private readonly nextHere = new Set<string>();

  constructor(private readonly parts: RoutesParts) {
    parts.placer.parts.stages.makeWay = (fits) => this.makeWay(fits);
    this.compiles.events.on('done', () => {
      for (const { prefill } of this.all()) prefill.tend();
    });
    parts.checks.events.on('dropped', (peerId, reason) => {
      for (const route of this.all().flatMap(({ routes }) => routes))
        if (route.stages.some(({ peer }) => peer?.id === peerId))
          void route.break(Promise.resolve(reason));
    });
  }

  /**
   * Runs `work` on one of the model's routes, which is loaded first if need be. If a worker, a device or
   * a peer is lost, or a replica fails, `work` is called again with another route. Work that has not begun may
   * throw the reason of `outdated`, and is then called again once the model has been planned afresh.
   */
  async use<Result>(
    model: Model,
    options: UseOptions,
    work: (route: Route, outdated: AbortSignal) => Promise<Result>,
  ): Promise<Result> {
    const { adapter, signal } = options;
    let job = this.jobOf(model, options);
    let given = options.lane === 'main' ? undefined : options.lane;
    let waitsForOutdated = true;
    let mayLoadAgain = true;
    let loss: StagecoachError | undefined;
    let suspect: Route | undefined;
    const moves = { ofGeneration: 0, other: 0, ofReplicas: 0 };
    for (;;) {
      for (let old; waitsForOutdated && (old = this.outdatedFor(model));) {
        options.onProgress?.({ text: `Waiting for ${model.name} to finish, to apply a change` });
        await unlessAborted(once(old.dropped, 'abort'), signal);
      }
      waitsForOutdated = false;
      const staysHere = job.batch?.isShared === false;
      if (options.hasPictures && !this.entries.has(keyOf(model))) this.keepToCpu(model);
      const entry = this.entryFor(model, adapter, staysHere);
      const user = { ...options };
      let [lane, route]: [Lane?, Route?] = [given];
      let releaseAdapter: (() => void) | undefined;
      given = undefined;
      entry.users.add(user);
      this.traffic.notify();
      try {
        if (entry.progress) user.onProgress?.(entry.progress);
        entry.loaded().catch(ignore);
        lane ??= await entry.replicas.take(job, signal);
        route = lane?.replica ?? (await unlessAborted(entry.loaded(), signal));
        if (staysHere && route.usesPeers) {
          this.planHere(entry);
          waitsForOutdated = true;
          continue;
        }
        if (options.hasPictures && !entry.model.forAdapters && !takesPictures(route.stages)) {
          await this.planForPictures(entry);
          waitsForOutdated = true;
          continue;
        }
        if (adapter) releaseAdapter = await holdAdapter(route.stages, adapter, options);
        entry.prefill.tend();
        if (lane) lane.startMs = performance.now();
        job.batch?.onRoute(route);
        const result = await work(route, entry.outdated);
        lane?.release(true);
        if (suspect) entry.replicas.giveUp(suspect);
        return result;
      } catch (thrown) {
        if (signal.aborted) throw thrown;
        if (entry.isOutdated && thrown === entry.outdated.reason) {
          waitsForOutdated = true;
          continue;
        }
        if (lane?.replica) {
          // The inputs may be at fault, or the replica. The main route tells which.
          if (!lane.replica.cause) suspect = lane.replica;
          if (suspect || ++moves.ofReplicas >= MOST_REPLICA_LOSSES)
            job = { ...job, replicas: 'none' };
          if (entry.dropped.aborted) throw entry.dropped.reason;
          continue;
        }
        const error = asStagecoachError(thrown);
        if (loss && !route) {
          const message = `${loss.message} There is no other route. ${error.message}`;
          throw new StagecoachError(loss.code, message, error.remedy);
        }
        // The plan that failed had to allow for another request's adapter, or for a batch that stays here.
        const wasForOthers =
          entry.model.forAdapters?.ids.some((id) => id !== adapter?.id) === true ||
          (entry.staysHere && !staysHere);
        if (!route && mayLoadAgain && wasForOthers) {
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
        lane?.release();
        entry.users.delete(user);
        this.traffic.notify();
        entry.lastUsedMs = performance.now();
        // A request that began before its model was renamed or removed must leave no route behind.
        if (!this.parts.isStored(model.name)) entry.outdate();
        if (entry.isOutdated && entry.users.size === 0)
          void this.drop(entry).then(this.parts.onReloaded);
      }
    }
  }

  /**
   * For a sequence that waits for a slot of the main route: resolves when a replica has one. Undefined if
   * the owner lets no request spill over.
   */
  spareLane(model: Model, { signal, adapter }: UseOptions): Promise<Lane> | undefined {
    if (this.parts.settings().offload !== 'when-faster') return undefined;
    const job = { mayUseMain: false, replicas: adapter?.staysHere() ? 'here' : 'all' } as const;
    const current = (): Entry | undefined => {
      const entry = this.entries.get(keyOf(model));
      return entry?.model.id === model.id && !entry.isOutdated ? entry : undefined;
    };
    const wait = async (): Promise<Lane> => {
      for (let tried: Entry | undefined; ;) {
        await this.traffic.until(() => ![undefined, tried].includes(current()), Infinity, signal);
        tried = current();
        const lane = await tried?.replicas.take(job, signal);
        if (lane) return lane;
      }
    };
    return wait();
  }

  /**
   * Has one model, or all, planned afresh. An unused route is unloaded now. A route in use is unloaded
   * when its requests have ended. Replicas end at once, since the model may have become private.
   */
  async reload(name?: string): Promise<void> {
    const entries = this.all(name);
    for (const entry of entries) entry.outdate();
    await Promise.all([
      this.compiles.cancel(name),
      ...entries.map((entry) =>
        entry.users.size === 0 ? this.drop(entry) : entry.replicas.close(),
      ),
    ]);
  }

  /** Takes these adapters off all stages, each as soon as no request uses it. */
  async dropAdapters(isMeant: (id: string) => boolean): Promise<void> {
    const stages = this.all().flatMap(({ routes }) => routes.flatMap((route) => route.stages));
    await Promise.all(
      stages.flatMap(({ adapters }) => adapters.ids.filter(isMeant).map((id) => adapters.drop(id))),
    );
  }

  /** The settings under which each route was loaded. */
  settingsInUse(): Settings[] {
    return this.all().map(({ settings }) => settings);
  }

  /** Ends replicas and loans, and unloads unused models, until something `fits`, if that is enough. */
  async makeWay(fits: (released: readonly Reservation[]) => boolean): Promise<void> {
    // Memory that is on its way back is neither free nor evictable.
    await this.settled();
    await evictUntil(fits, () => this.evictable());
    await this.settled();
  }

  /** Resolves when the model's memory is back. Requests that still run on it then fail. */
  async unload(
    name: string,
    when: 'now' | 'if_idle' | 'drained' = 'now',
    reason?: StagecoachError,
  ): Promise<void> {
    const due = this.all(name).filter(({ users }) => when !== 'if_idle' || users.size === 0);
    await Promise.all([
      due.length === this.all(name).length && this.compiles.cancel(name),
      ...due.map((entry) => this.drop(entry, when === 'drained', reason)),
    ]);
  }

  async unloadAll(when: 'now' | 'if_idle'): Promise<void> {
    await Promise.all([
      when === 'now' && this.compiles.cancel(),
      ...this.all().map(({ model }) => this.unload(model.name, when)),
    ]);
    await Promise.all(this.closing);
  }

  /** Unloads the routes that aren't kept, and that no request has used for their own time, or else for `forMs`. */
  async unloadUnused(forMs = this.idleLimitMs): Promise<void> {
    const unused = this.unneeded().filter(
      ({ lastUsedMs, keepForMs = forMs }) => performance.now() - lastUsedMs >= keepForMs,
    );
    await Promise.all(unused.map((entry) => this.drop(entry)));
  }

  /** Gives a loaded model a time of its own in place of the setting `unload_after`, or takes that back. */
  async keepFor(name: string, forMs: number | undefined): Promise<void> {
    for (const entry of this.all(name)) entry.keepForMs = forMs;
    if (forMs === 0) await this.unloadUnused();
  }

  /** How long a model stays loaded if no further request comes, and nothing needs its memory. */
  msUntilUnloaded(name: string): number {
    const left = ({ isKept, users, lastUsedMs, keepForMs = this.idleLimitMs }: Entry): number =>
      isKept() ? Infinity : keepForMs - (users.size > 0 ? 0 : performance.now() - lastUsedMs);
    return Math.max(0, ...this.all(name).map(left));
  }

  /** Has idle peers load second copies for the routes that are kept. */
  async tendSpares(): Promise<void> {
    for (const { route, spares, progress, isKept } of this.all())
      if (route && !progress && isKept()) await spares.tend(route).catch(ignore);
  }

  /** The routes with their memory, in the order in which to give them up: busy and kept ones last. */
  holders(): Holder[] {
    const worth = ({ users, isKept }: Entry): number =>
      2 * Math.sign(users.size) + Number(isKept());
    const entries = this.all().sort((a, b) => worth(a) - worth(b));
    return [
      this.parts.checks.holder(),
      ...this.compiles.holders(),
      ...entries.flatMap(({ replicas }) => replicas.holders()),
      ...entries.flatMap(({ prefill }) => prefill.holders()),
      ...entries.map((entry) => this.holderOf(entry)),
    ];
  }

  /** Resolves when no route is on its way out. */
  async settled(): Promise<void> {
    await Promise.all(this.closing).catch(ignore);
  }

  has(name: string): boolean {
    return this.all(name).length > 0;
  }

  status(): RouteStatus[] {
    const isFirst = ({ model }: Entry): number => Number(isEncoder(model.manifest));
    const entries = this.all().sort((a, b) => isFirst(b) - isFirst(a));
    return [...groupBy(entries, ({ model }) => model.name)]
      .map(([model, own]) => {
        const progress = own.find((entry) => entry.progress)?.progress ?? null;
        const replicas = own.flatMap((entry) => entry.replicas.status());
        return {
          model,
          state: progress ? ('loading' as const) : ('ready' as const),
          progress,
          stages: own.flatMap(({ route }) => route?.status() ?? []),
          adapters: own.flatMap(({ route }) => route?.adapterIds ?? []),
          ...(replicas.length > 0 && { replicas }),
        };
      })
      .sort((a, b) => a.model.localeCompare(b.model));
  }

  /** Whether the model is loaded, or could be now. */
  async canServe(model: Model): Promise<boolean> {
    if (this.entries.get(keyOf(model))?.route?.broken.aborted === false) return true;
    const { placer, checks } = this.parts;
    return placer
      .survey(model)
      .then((peers) =>
        placer.canPlan({ model, peers }, reservationsOf([checks.holder(), ...this.evictable()])),
      )
      .catch(() => false);
  }

  private get idleLimitMs(): number {
    return this.parts.settings().unload_after * 60_000 || Infinity;
  }

  private get compiles(): Compiles {
    return this.parts.placer.parts.stages.compiles;
  }

  private all(name?: string): Entry[] {
    return [...this.entries.values()].filter(({ model }) => model.name === (name ?? model.name));
  }

  /** A request's sequence has had its turn on the main route already, unless it brings a lane. */
  private jobOf({ manifest }: Model, { lane, adapter }: UseOptions): Job {
    const batch = lane ? undefined : currentBatch();
    const spills = !lane && !isDecoder(manifest) && this.parts.settings().offload === 'when-faster';
    if (!(batch?.usesReplicas ?? spills)) return { batch, mayUseMain: true, replicas: 'none' };
    const staysHere = batch?.isShared === false || adapter?.staysHere();
    return { batch, mayUseMain: true, replicas: staysHere ? 'here' : 'all' };
  }

  /** Has a route that uses peers make way for one that doesn't. If there is none, this throws. */
  private planHere(entry: Entry): void {
    const { model } = entry;
    if (!this.parts.placer.canPlan({ model, peers: [] }, this.releasedWith(entry))) {
      const message = `"${model.name}" runs only with other PCs, and the batch is to stay on this one.`;
      const remedy = 'Let the batch be shared, raise --memory, or take a smaller model.';
      throw new StagecoachError('no_route', message, remedy);
    }
    this.nextHere.add(keyOf(model));
    void this.reload(model.name);
  }

  private keepToCpu(model: Model): void {
    if (!this.nextNeeds.has(keyOf(model))) this.nextNeeds.set(keyOf(model), ONLY_CPU);
  }

  /** Has a route on an accelerator make way for one on CPUs. If there is none, this throws. */
  private async planForPictures(entry: Entry): Promise<void> {
    const { placer } = this.parts;
    const model = { ...entry.model, forAdapters: ONLY_CPU };
    if (!placer.canPlan({ model, peers: await placer.survey(model) }, this.releasedWith(entry))) {
      const message = `Pictures need the layers of "${model.name}" on the CPU, where they don't fit.`;
      throw new StagecoachError('no_route', message, 'Raise --memory, or take a smaller model.');
    }
    this.keepToCpu(model);
    entry.outdate();
  }

  /** The memory that a route in place of this entry's could have. */
  private releasedWith(entry: Entry): Reservation[] {
    return reservationsOf([this.holderOf(entry), this.parts.checks.holder(), ...this.evictable()]);
  }

  /**
   * Has a route that refused an adapter make way for one that takes it, once its running answers have
   * ended. If there is no such route, this throws the refusal, and the present one stays.
   */
  private async planAgain(entry: Entry, adapter: Adapter, refusal: AdapterRefused): Promise<void> {
    const { placer } = this.parts;
    const earlier = entry.model.forAdapters;
    const needs = needsAfter(refusal, adapter, earlier);
    if (!needs) throw refusal;
    const model = { ...entry.model, forAdapters: needs };
    const released = this.releasedWith(entry);
    // An advert doesn't say how much a peer would have free without this route's loan.
    const asksSamePeer = refusal.peerId !== undefined && !needs.refusedBy.includes(refusal.peerId);
    if (!asksSamePeer && !placer.canPlan({ model, peers: await placer.survey(model) }, released))
      throw refusal;
    this.nextNeeds.set(keyOf(model), needs);
    entry.outdate();
  }

  /** The route that has to go before the model's next request can begin. */
  private outdatedFor(model: Model): Entry | undefined {
    const key = keyOf(model);
    this.parts.placer.checkPresent(model);
    // The name may now stand for another model than the loaded one. The loaded one finishes its answers first.
    if ((this.entries.get(key)?.model.id ?? model.id) !== model.id) void this.reload(model.name);
    const entry = this.entries.get(key);
    return entry?.isOutdated ? entry : undefined;
  }

  private entryFor(model: Model, adapter: Adapter | undefined, staysHere: boolean): Entry {
    const key = keyOf(model);
    if ((this.entries.get(key)?.model.id ?? model.id) !== model.id) void this.unload(model.name);
    const entry = this.entries.get(key) ?? this.newEntry(model, adapter, staysHere);
    this.entries.delete(key);
    this.entries.set(key, entry);
    return entry;
  }

  private newEntry(model: Model, adapter: Adapter | undefined, staysHere: boolean): Entry {
    const key = keyOf(model);
    const needs = this.nextNeeds.get(key);
    this.nextNeeds.delete(key);
    const forAdapters = adapter ? needsWith(adapter, needs) : needs;
    return new Entry({ ...model, forAdapters }, this.nextHere.delete(key) || staysHere, {
      ...this.parts,
      settled: () => Promise.all([...this.closing, this.parts.checks.stop()]),
      evictable: () => this.evictable(),
      onLoaded: () => void this.tendSpares(),
      traffic: this.traffic,
      drop: (entry) => this.drop(entry),
    });
  }

  /** What makes way for the owner's next model, in that order. */
  private evictable(): Holder[] {
    return [
      ...this.compiles.holders(),
      ...this.all().flatMap(({ replicas }) => replicas.holders()),
      ...this.parts.loans(),
      ...this.all().flatMap(({ prefill }) => prefill.holders()),
      ...this.unneeded().map((entry) => this.holderOf(entry)),
    ];
  }

  private holderOf(entry: Entry): Holder {
    const routes = [...(entry.route ? [entry.route] : []), ...entry.prefill.routes];
    return {
      reservations: routes.flatMap((route) => route.reservations),
      unload: () => this.drop(entry, true),
    };
  }

  private unneeded(): Entry[] {
    return this.all().filter(
      ({ users, route, progress, isKept }) => route && !progress && users.size === 0 && !isKept(),
    );
  }

  private async drop(entry: Entry, drains = false, reason = unloaded()): Promise<void> {
    if (!entry.dropped.aborted) {
      this.entries.delete(keyOf(entry.model));
      const drained = drains && this.traffic.until(() => entry.users.size === 0, DRAIN_MS);
      const closed: Promise<void> = entry
        .close(reason, drained || undefined)
        .finally(() => this.closing.delete(closed));
      this.closing.add(closed);
    }
    await this.settled();
  }
}
