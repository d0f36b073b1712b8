import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { Progress, RouteStatus } from '../../shared/status.ts';
import { ignore, onAbort, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { estimateBytes } from '../machine/estimate.ts';
import type { Model } from '../models/manifest.ts';
import { RemoteBerth } from '../network/remote-stage.ts';
import type { Placer } from './placer.ts';
import type { Route } from './route.ts';

export interface UseOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
}

interface Entry {
  readonly model: Model;
  readonly users: Set<UseOptions>;
  readonly dropped: AbortController;
  loaded?: Promise<Route>;
  route?: Route;
  /** Null once the route is ready. */
  progress: Progress | null;
}

/** The routes that are loaded or loading, one for each model's name. */
export class Routes {
  /** In the order of their last use. */
  private readonly entries = new Map<string, Entry>();
  private readonly closing = new Set<Promise<void>>();
  /** Plans take turns, so that each sees what the one before it reserved. */
  private readonly plans = new SerialQueue();

  constructor(
    private readonly placer: Placer,
    private readonly isKept: (name: string) => boolean,
    private readonly log: (line: string) => void,
  ) {}

  /** Runs `work` on the model's route, which is loaded first if need be. */
  async use<Result>(
    model: Model,
    options: UseOptions,
    work: (route: Route) => Promise<Result>,
  ): Promise<Result> {
    if (this.entries.get(model.name)?.model.id !== model.id) void this.unload(model.name);
    const entry = this.entries.get(model.name) ?? {
      model,
      users: new Set(),
      dropped: new AbortController(),
      progress: { text: `Loading ${model.name}` },
    };
    this.entries.delete(model.name);
    this.entries.set(model.name, entry);
    const user = { ...options };
    entry.users.add(user);
    try {
      if (entry.progress) user.onProgress?.(entry.progress);
      entry.loaded ??= this.load(entry);
      return await work(await unlessAborted(entry.loaded, options.signal));
    } catch (error) {
      throw (codeOf(error) === 'stage_closed' ? await entry.route?.cause : undefined) ?? error;
    } finally {
      entry.users.delete(user);
    }
  }

  /** Resolves when the route's memory is back. Requests that are running on it fail. */
  async unload(name: string, when: 'now' | 'if_idle' = 'now'): Promise<void> {
    const entry = this.entries.get(name);
    if (entry && (when === 'now' || entry.users.size === 0)) await this.drop(entry);
  }

  /** Unloads the routes that `select`s, the longest unused first, until `isEnough`. */
  async unloadSome(select: 'all' | 'idle', isEnough = (): boolean => false): Promise<void> {
    for (const entry of [...this.entries.values()].sort((a, b) => a.users.size - b.users.size)) {
      if (!isEnough() && (select === 'all' || entry.users.size === 0)) await this.drop(entry);
    }
    await Promise.all(this.closing);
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
    if (this.entries.get(model.name)?.route) return true;
    const lenders = await this.placer.lendersFor(model);
    return this.placer.canPlan(model, lenders, sum(this.spare().map(ownBytes)));
  }

  private async load(entry: Entry): Promise<Route> {
    const report = (progress: Progress): void => {
      if (entry.progress) entry.progress = progress;
      for (const user of entry.users) user.onProgress?.(progress);
    };
    try {
      const route = await this.plans.run(() => this.place(entry, report));
      onAbort(route.broken, () => {
        if (entry.dropped.signal.aborted) return;
        void route.cause?.then(({ message }) =>
          this.log(`A stage of ${entry.model.name} ended. ${message}`),
        );
        void this.drop(entry);
      });
      await route.load(false);
      entry.progress = null;
      return route;
    } catch (error) {
      await this.drop(entry);
      throw error;
    }
  }

  private async place(entry: Entry, report: (progress: Progress) => void): Promise<Route> {
    const { model, dropped } = entry;
    await Promise.all(this.closing);
    const lenders = await this.placer.lendersFor(model);
    const fitsWith = (extraBytes: number): boolean =>
      this.placer.canPlan(model, lenders, extraBytes);
    // Unused routes make way, but only if that is enough.
    if (fitsWith(sum(this.spare().map(ownBytes)))) {
      for (const spare of this.spare()) {
        if (!fitsWith(0) && spare.users.size === 0) await this.drop(spare);
      }
    }
    dropped.signal.throwIfAborted();
    const route = await this.placer.place(model, lenders, report);
    if (dropped.signal.aborted) await route.close();
    dropped.signal.throwIfAborted();
    entry.route = route;
    return route;
  }

  private spare(): Entry[] {
    return [...this.entries.values()].filter(
      ({ model, users, route }) => route && users.size === 0 && !this.isKept(model.name),
    );
  }

  private async drop(entry: Entry): Promise<void> {
    if (!entry.dropped.signal.aborted) {
      entry.dropped.abort(
        new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.'),
      );
      this.entries.delete(entry.model.name);
      const closed = entry.route?.close().finally(() => closed && this.closing.delete(closed));
      if (closed) this.closing.add(closed);
    }
    await Promise.all(this.closing).catch(ignore);
  }
}

function ownBytes({ model, route }: Entry): number {
  const own = route?.legs.filter(({ berth }) => !(berth instanceof RemoteBerth)) ?? [];
  return sum(own.map(({ part }) => estimateBytes(model.manifest, part)));
}
