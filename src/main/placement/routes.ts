import type { StagecoachError } from '../../shared/errors.ts';
import { groupBy } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import type { RouteStatus } from '../../shared/status.ts';
import { Changes, ignore } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Adapter } from '../models/adapter.ts';
import { isEncoder, type Model } from '../models/manifest.ts';
import type { Compiles } from '../stages/compiles.ts';
import { unloaded } from '../stages/stage.ts';
import { Dispatcher } from './dispatcher.ts';
import { Entry, keyOf } from './entry.ts';
import { evictUntil, reservationsOf, type Holder, type Placer } from './placer.ts';
import { Replanner } from './replanner.ts';
import type { SpotChecks } from './spot-checks.ts';

export type { UseOptions } from './dispatcher.ts';

/** How long running requests get to finish before a route that must go is closed. */
const DRAIN_MS = 10_000;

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

/** The loaded models: it decides when each is loaded and evicted. Its `Dispatcher` gives each request a route. */
export class Routes {
  /** By `keyOf`, in the order of their last use. */
  private readonly entries = new Map<string, Entry>();
  private readonly closing = new Set<Promise<void>>();
  /** Notified when a request comes to a route, or leaves it. */
  private readonly traffic = new Changes();
  private readonly replanner: Replanner;
  private readonly dispatcher: Dispatcher;

  constructor(private readonly parts: RoutesParts) {
    this.replanner = new Replanner({
      placer: parts.placer,
      releasedWith: (entry) => this.releasedWith(entry),
      reload: (name) => this.reload(name),
    });
    this.dispatcher = new Dispatcher({
      ...parts,
      traffic: this.traffic,
      replanner: this.replanner,
      find: (model) => this.entries.get(keyOf(model)),
      outdatedFor: (model) => this.outdatedFor(model),
      entryFor: (...given) => this.entryFor(...given),
      drop: (entry) => this.drop(entry),
    });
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

  readonly use: Dispatcher['use'] = (...given) => this.dispatcher.use(...given);
  readonly spareLane: Dispatcher['spareLane'] = (...given) => this.dispatcher.spareLane(...given);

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

  /** The memory that a route in place of this entry's could have. */
  private releasedWith(entry: Entry): Reservation[] {
    return reservationsOf([this.holderOf(entry), this.parts.checks.holder(), ...this.evictable()]);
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
    const next = this.replanner.take(model, adapter);
    return new Entry(next.model, next.staysHere || staysHere, {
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
