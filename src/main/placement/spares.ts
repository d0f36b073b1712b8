import { codeOf } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import type { LanguageManifest, Model } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';
import type { Leg } from './leg.ts';
import type { Placer } from './placer.ts';
import { covers, largest, type Capacity, type Placement, type Range } from './plan/capacity.ts';
import { planGaps } from './plan/layers.ts';
import type { Route } from './route.ts';

const rangeOf = ({ part }: { part: Part }): Range => [part.start, part.end];

/** Second copies of a kept route's stages on peers, so that a loss costs no loading. */
export class Spares {
  private legs: Leg[] = [];
  private readonly turns = new SerialQueue();
  private isClosed = false;

  constructor(private readonly placer: Placer) {}

  /** Lets go of those that have failed or joined the route, and fills the gaps, the least covered first. */
  tend(route: Route): Promise<void> {
    return this.turns.run(async () => {
      const { model } = route;
      const { manifest } = model;
      const remote = route.legs.filter(({ peer }) => peer);
      const inRoute = remote.flatMap(({ peer }) => peer?.id ?? []);
      await this.closeAll(
        ({ peer, loss, part }) =>
          loss !== undefined ||
          inRoute.includes(peer?.id ?? '') ||
          !covers(remote.map(rangeOf), part.start),
      );
      if (remote.length === 0 || manifest.kind !== 'language') return;
      const peers = await this.placer.survey(model);
      await this.closeAll(({ peer }) =>
        peers.some(({ id, isDropped }) => isDropped && id === peer?.id),
      );
      const copies = ({ part }: Leg): number =>
        sum(
          peers.map(({ advert }) =>
            Number(
              covers(
                advert.loaded.filter((one) => one.model === model.id).map(rangeOf),
                part.start,
              ),
            ),
          ),
        );
      for (const { part } of remote.sort((a, b) => copies(a) - copies(b))) {
        if (this.isClosed || route.broken.aborted) return;
        const banned = peers.filter(({ isBanned }) => isBanned).map(({ id }) => id);
        const busy = this.legs.flatMap(({ peer }) => peer?.id ?? []);
        const situation = { model, peers, shunned: new Set([...inRoute, ...banned, ...busy]) };
        const capacities = this.placer.capacities(situation).peers;
        const placements = planCopy(
          { ...model, manifest },
          part,
          this.legs.map(rangeOf),
          capacities,
        );
        const legs = this.placer.legsFor(situation, placements, {
          report: ignore,
          isKept: () => true,
        });
        this.legs.push(...legs);
        for (const leg of legs) leg.open().catch(ignore);
      }
    });
  }

  close(): Promise<void> {
    this.isClosed = true;
    return this.turns.run(() => this.closeAll(() => true));
  }

  private async closeAll(isOver: (leg: Leg) => boolean): Promise<void> {
    const over = this.legs.filter(isOver);
    this.legs = this.legs.filter((leg) => !over.includes(leg));
    await Promise.all(over.map((leg) => leg.close()));
  }
}

/** A copy of as much of a part as there is room for, from its start. */
function planCopy(
  model: Model<LanguageManifest>,
  part: Part,
  copied: readonly Range[],
  capacities: readonly Capacity[],
): Placement[] {
  const { start, end, context, slots } = part;
  const plan = (count: number): Placement[] | undefined => {
    try {
      return planGaps(model, [...copied, [0, start], [start + count, Infinity]], capacities, {
        context,
        slots,
      });
    } catch (error) {
      if (codeOf(error) === 'no_route') return undefined;
      throw error;
    }
  };
  return plan(largest(end - start, (count) => plan(count) !== undefined)) ?? [];
}
