import { setTimeout as sleep } from 'node:timers/promises';
import { Overdue, type StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import type { Requester } from '../network/loans/remote-berth.ts';
import type { Leg } from './leg.ts';
import type { Placer } from './placer.ts';
import { Route } from './route.ts';

/** After a loss, how long to look for a stand-in for the lost stage, and then for any route at all. */
const PATIENCE_MS = { mending: 2_500, anyRoute: 6_000 };
const RETRY_MS = 250;

/** A loan or a route, which goes whole or not at all. */
export interface Holder {
  readonly reservations: readonly Reservation[];
  readonly unload: () => Promise<void>;
}

export interface Site extends Requester {
  readonly model: Model;
  readonly dropped: AbortSignal;
  /** The route so far, broken or not. Whoever drops the site closes it. */
  route?: Route;
}

export interface Surroundings {
  /** Resolves when no memory is on its way back. */
  readonly clear: () => Promise<void>;
  /** What makes way for the owner's next model, in that order. */
  readonly yielding: () => Holder[];
}

export function reservationsOf(holders: readonly Holder[]): Reservation[] {
  return holders.flatMap(({ reservations }) => reservations);
}

/** Builds routes and mends them, going round the peers that refuse or fail on the way. */
export class Builder {
  /** Plans take turns, so that each sees what the one before it reserved. */
  private readonly plans = new SerialQueue();
  private epoch = 0;

  constructor(
    private readonly placer: Placer,
    private readonly surroundings: Surroundings,
  ) {}

  /** Resolves with a loaded route. Of a broken one that the site has, the sound stages go on. */
  async build(site: Site): Promise<Route> {
    // A damaged file may be what ended a worker of this host.
    if (!site.route?.isMendable) await this.placer.mend(site.model, site.dropped);
    let lostAtMs = site.route ? performance.now() : -Infinity;
    const shunned = new Set<string>();
    let hasRestarted = false;
    let refusal: StagecoachError | undefined;
    let mayKeep = site.model.manifest.kind === 'language';
    for (;;) {
      const kept = await this.clearAway(site, mayKeep);
      let route: Route;
      try {
        route = await this.plans.run(() => this.place(site, kept, shunned));
      } catch (error) {
        site.dropped.throwIfAborted();
        const waitedMs = performance.now() - lostAtMs;
        if (kept.length > 0 && waitedMs > PATIENCE_MS.mending) mayKeep = false;
        else if (waitedMs > PATIENCE_MS.anyRoute) throw refusal ?? error;
        else await sleep(RETRY_MS, undefined, { signal: site.dropped });
        // What made a peer refuse may have passed by now.
        if (waitedMs <= PATIENCE_MS.anyRoute) shunned.clear();
        continue;
      }
      // Nothing loads here until every peer has agreed.
      await Promise.all(route.legs.map((leg) => leg.secure()));
      if (!route.cause) await route.load(false).catch(ignore);
      if (!route.cause) return route;
      if (!route.isMendable || site.dropped.aborted) {
        const cause = await route.cause;
        // A worker of this host that dies in its load gets one successor: a load takes long.
        const hasDied = cause.code === 'worker_failed' && !(cause instanceof Overdue);
        if (!hasDied || hasRestarted || site.dropped.aborted) throw cause;
        hasRestarted = true;
        continue;
      }
      mayKeep &&= route.legs.some(({ stage }) => stage !== undefined);
      for (const { peer, loss } of route.legs) {
        if (!peer || !loss) continue;
        shunned.add(peer.id);
        const reason = await loss;
        refusal ??= reason;
        // A refusal of the first route is final, but a worker that died can be started again.
        if (reason.code === 'worker_failed' && lostAtMs === -Infinity) lostAtMs = performance.now();
      }
    }
  }

  /** Has what yields make way until something `fits`, but only if that is enough. */
  async makeWay(fits: (released: readonly Reservation[]) => boolean): Promise<void> {
    const { yielding } = this.surroundings;
    while (yielding().length > 0 && !fits([]) && fits(reservationsOf(yielding())))
      await at(yielding(), 0).unload();
  }

  /** Closes what can't go on, and returns the rest. */
  private async clearAway({ route }: Site, mayKeep: boolean): Promise<Leg[]> {
    const legs = route?.legs ?? [];
    const keeps = mayKeep && legs.every(({ peer, loss }) => peer ?? !loss);
    const kept = keeps ? legs.filter(({ loss }) => !loss) : [];
    await Promise.all(legs.filter((leg) => !kept.includes(leg)).map((leg) => leg.close()));
    return kept;
  }

  private async place(
    site: Site,
    kept: readonly Leg[],
    shunned: ReadonlySet<string>,
  ): Promise<Route> {
    const { placer, surroundings } = this;
    const { model, dropped } = site;
    await surroundings.clear();
    const situation = placer.keptHere(
      { model, peers: await placer.survey(model), kept, shunned },
      reservationsOf(surroundings.yielding()),
    );
    await this.makeWay((released) => placer.canPlan(situation, released));
    dropped.throwIfAborted();
    const legs = [...kept, ...placer.legsFor(situation, placer.plan(situation), site)];
    site.route = new Route(
      model,
      legs.sort((a, b) => a.part.start - b.part.start),
      this.epoch++,
    );
    return site.route;
  }
}
