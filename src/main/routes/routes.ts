import { setTimeout as sleep } from 'node:timers/promises';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import type { Progress, RouteStatus } from '../../shared/status.ts';
import { ignore, onAbort, unlessAborted } from '../../shared/waiting.ts';
import type { Model } from '../models/manifest.ts';
import { Builder, reservationsOf, type Holder, type Site } from './builder.ts';
import type { Placer } from './placer.ts';
import type { Route } from './route.ts';
import { Spares } from './spares.ts';
import type { SpotChecks } from './spot-checks.ts';

/** A generation makes headway between losses. A graph, or a device, may fail the same way each time. */
const MAX_MOVES = { ofGeneration: 32, other: 3 };
/** How long running requests get to finish before a route that must go is closed. */
const DRAIN_MS = 10_000;
const DRAIN_POLL_MS = 50;

export interface UseOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
}

export interface RoutesParts {
  readonly placer: Placer;
  readonly checks: SpotChecks;
  readonly isKept: (name: string) => boolean;
  readonly loans: () => Holder[];
  readonly log: (line: string) => void;
}

interface Entry extends Site {
  readonly users: Set<UseOptions>;
  readonly dropping: AbortController;
  readonly spares: Spares;
  loaded?: Promise<Route>;
  /** Null while the route is ready. */
  progress: Progress | null;
  lastUsedMs: number;
}

/** The routes that are loaded or loading, one for each model's name. */
export class Routes {
  /** In the order of their last use. */
  private readonly entries = new Map<string, Entry>();
  private readonly closing = new Set<Promise<void>>();
  private readonly builder: Builder;

  constructor(private readonly parts: RoutesParts) {
    parts.checks.onDrop = (peerId, reason) => {
      for (const { route } of [...this.entries.values()])
        if (route?.legs.some(({ peer }) => peer?.id === peerId))
          void route.break(Promise.resolve(reason));
    };
    this.builder = new Builder(parts.placer, {
      clear: () => Promise.all([...this.closing, parts.checks.stop()]).then(ignore),
      yielding: () => this.yielding(),
    });
  }

  /**
   * Runs `work` on the model's route, which is loaded first if need be. If a device or a peer is
   * lost, `work` is called again with the route that takes its place.
   */
  async use<Result>(
    model: Model,
    options: UseOptions,
    work: (route: Route) => Promise<Result>,
  ): Promise<Result> {
    let loss: StagecoachError | undefined;
    for (let moves = 0; ; moves++) {
      const entry = this.entryFor(model);
      const user = { ...options };
      let route: Route | undefined;
      entry.users.add(user);
      try {
        if (entry.progress) user.onProgress?.(entry.progress);
        route = await unlessAborted((entry.loaded ??= this.load(entry)), options.signal);
        return await work(route);
      } catch (thrown) {
        if (options.signal.aborted) throw thrown;
        const error = asStagecoachError(thrown);
        if (loss && !route) {
          const message = `${loss.message} There is no other route. ${error.message}`;
          throw new StagecoachError(loss.code, message, error.remedy);
        }
        loss = await route?.cause;
        if (!route || !loss) throw thrown;
        if (moves < movesAllowed(route, loss)) continue;
        if (entry.users.size === 1 && !entry.isKept()) void this.drop(entry);
        throw ['stage_closed', 'cancelled'].includes(error.code) ? loss : thrown;
      } finally {
        entry.users.delete(user);
        entry.lastUsedMs = performance.now();
      }
    }
  }

  /** Resolves when the route's memory is back. Requests that still run on it then fail. */
  async unload(name: string, when: 'now' | 'if_idle' | 'drained' = 'now'): Promise<void> {
    const entry = this.entries.get(name);
    if (entry && (when !== 'if_idle' || entry.users.size === 0))
      await this.drop(entry, when === 'drained');
  }

  async unloadAll(when: 'now' | 'if_idle'): Promise<void> {
    await Promise.all([...this.entries.keys()].map((name) => this.unload(name, when)));
    await Promise.all(this.closing);
  }

  /** Unloads the routes that aren't kept, and that no request has used for so long. */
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
        placer.canPlan({ model, peers }, reservationsOf([checks.holder(), ...this.yielding()])),
      )
      .catch(() => false);
  }

  private entryFor(model: Model): Entry {
    if (this.entries.get(model.name)?.model.id !== model.id) void this.unload(model.name);
    const entry = this.entries.get(model.name) ?? this.newEntry(model);
    this.entries.delete(model.name);
    this.entries.set(model.name, entry);
    return entry;
  }

  private newEntry(model: Model): Entry {
    const dropping = new AbortController();
    const entry: Entry = {
      model,
      users: new Set(),
      dropping,
      dropped: dropping.signal,
      spares: new Spares(this.parts.placer),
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
      const route = await this.builder.build(entry);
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
    void route.cause?.then(({ message }) =>
      this.parts.log(`A stage of ${model.name} ended. ${message}`),
    );
    // Nothing is fetched and loaded for a model that nobody is waiting for.
    if (!route.isMendable || (users.size === 0 && !entry.isKept())) return void this.drop(entry);
    entry.progress = { text: `Finding another PC for ${model.name}` };
    entry.loaded = this.load(entry);
    entry.loaded.catch(ignore);
  }

  private yielding(): Holder[] {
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

  private async drop(entry: Entry, drains = false): Promise<void> {
    if (!entry.dropped.aborted) {
      const reason = new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.');
      entry.dropping.abort(reason);
      this.entries.delete(entry.model.name);
      const close = async (): Promise<void> => {
        if (drains) await drained(entry);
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

function movesAllowed({ model, isMendable }: Route, { code }: StagecoachError): number {
  if (isMendable && model.manifest.kind === 'language') return MAX_MOVES.ofGeneration;
  return code === 'device_lost' || (isMendable && code !== 'run_too_long') ? MAX_MOVES.other : 0;
}

async function drained({ users }: Entry): Promise<void> {
  for (let waitedMs = 0; users.size > 0 && waitedMs < DRAIN_MS; waitedMs += DRAIN_POLL_MS)
    await sleep(DRAIN_POLL_MS);
}
