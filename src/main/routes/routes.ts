import { setTimeout as sleep } from 'node:timers/promises';
import { asStagecoachError, codeOf, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { Progress, RouteStatus } from '../../shared/status.ts';
import { ignore, onAbort, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import type { Placer } from './placer.ts';
import type { Route } from './route.ts';

/** Losses that say nothing against the model or the request, so that another route may do. */
const MOVABLE_CODES = ['device_lost', 'lease_refused'];
const MAX_MOVES = 3;
/** How long running requests get to finish before a route that must go is closed. */
const DRAIN_MS = 10_000;
const DRAIN_POLL_MS = 50;

export interface UseOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
}

/** A loan or a route, which goes whole or not at all. */
export interface Holder {
  readonly reservations: readonly Reservation[];
  readonly unload: () => Promise<void>;
}

interface Entry {
  readonly model: Model;
  readonly users: Set<UseOptions>;
  readonly dropped: AbortController;
  loaded?: Promise<Route>;
  route?: Route;
  /** Null once the route is ready. */
  progress: Progress | null;
  lastUsedMs: number;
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
    private readonly loans: () => Holder[],
    private readonly log: (line: string) => void,
  ) {}

  /**
   * Runs `work` on the model's route, which is loaded first if need be. If a device is lost or a
   * lender takes its stage back, `work` is called again with a new route.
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
        const error =
          (codeOf(thrown) === 'stage_closed' ? await entry.route?.cause : undefined) ?? thrown;
        if (options.signal.aborted) throw error;
        if (loss && !route) {
          const { message, remedy } = asStagecoachError(error);
          throw new StagecoachError(
            loss.code,
            `${loss.message} There is no other route. ${message}`,
            remedy,
          );
        }
        if (!route || moves >= MAX_MOVES || !MOVABLE_CODES.includes(String(codeOf(error))))
          throw error;
        loss = asStagecoachError(error);
        void route.break(Promise.resolve(loss));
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
    const unused = this.spare().filter(({ lastUsedMs }) => performance.now() - lastUsedMs >= forMs);
    await Promise.all(unused.map((entry) => this.drop(entry)));
  }

  /** The routes with their memory, in the order in which to give them up: busy and kept ones last. */
  holders(): Holder[] {
    const worth = ({ users, model }: Entry): number =>
      2 * Math.sign(users.size) + Number(this.isKept(model.name));
    return [...this.entries.values()]
      .sort((a, b) => worth(a) - worth(b))
      .map((entry) => this.holderOf(entry));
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
    if (this.entries.get(model.name)?.route) return true;
    const lenders = await this.placer.survey(model);
    return this.placer.canPlan(model, lenders, this.yielding().flatMap(reservationsOf));
  }

  private entryFor(model: Model): Entry {
    if (this.entries.get(model.name)?.model.id !== model.id) void this.unload(model.name);
    const entry = this.entries.get(model.name) ?? {
      model,
      users: new Set(),
      dropped: new AbortController(),
      progress: { text: `Loading ${model.name}` },
      lastUsedMs: performance.now(),
    };
    this.entries.delete(model.name);
    this.entries.set(model.name, entry);
    return entry;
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
    const lenders = await this.placer.survey(model);
    const fitsWith = (released: Reservation[]): boolean =>
      this.placer.canPlan(model, lenders, released);
    // They make way only if that is enough.
    while (!fitsWith([]) && fitsWith(this.yielding().flatMap(reservationsOf)))
      await at(this.yielding(), 0).unload();
    dropped.signal.throwIfAborted();
    const route = await this.placer.place(model, lenders, report);
    if (dropped.signal.aborted) await route.close();
    dropped.signal.throwIfAborted();
    entry.route = route;
    return route;
  }

  /** What makes way for the owner's next model, in that order. */
  private yielding(): Holder[] {
    return [...this.loans(), ...this.spare().map((entry) => this.holderOf(entry))];
  }

  private holderOf(entry: Entry): Holder {
    return { reservations: entry.route?.reservations ?? [], unload: () => this.drop(entry, true) };
  }

  private spare(): Entry[] {
    return [...this.entries.values()].filter(
      ({ model, users, route }) => route && users.size === 0 && !this.isKept(model.name),
    );
  }

  private async drop(entry: Entry, drains = false): Promise<void> {
    if (!entry.dropped.signal.aborted) {
      entry.dropped.abort(
        new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.'),
      );
      this.entries.delete(entry.model.name);
      const closed: Promise<void> = (drains ? drained(entry) : Promise.resolve())
        .then(() => entry.route?.close())
        .finally(() => this.closing.delete(closed));
      this.closing.add(closed);
    }
    await this.settled();
  }
}

function reservationsOf({ reservations }: Holder): readonly Reservation[] {
  return reservations;
}

async function drained({ users }: Entry): Promise<void> {
  for (let waitedMs = 0; users.size > 0 && waitedMs < DRAIN_MS; waitedMs += DRAIN_POLL_MS)
    await sleep(DRAIN_POLL_MS);
}
