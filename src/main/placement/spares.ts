import { ignore, SerialQueue } from '../../shared/waiting.ts';
import { isDecoderModel } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';
import type { Stage } from '../stages/stage.ts';
import { unlessRefused, type Placer } from './placer.ts';
import { covers, largest, type Placement, type Range } from './plan/capacity.ts';
import { planGaps } from './plan/layers.ts';
import type { Route } from './route.ts';

const rangeOf = ({ part }: { part: Part }): Range => [part.start, part.end];
const peerIdsOf = (stages: readonly Stage[]): string[] =>
  stages.flatMap(({ peer }) => peer?.id ?? []);

/** Second copies, on other peers, of a kept route's remote stages. After a loss, the stand-in is loaded already. */
export class Spares {
  private stages: Stage[] = [];
  private readonly turns = new SerialQueue();
  private isClosed = false;

  constructor(private readonly placer: Placer) {}

  /** Closes the copies that are of no use any more, and makes new ones, first of the layers that have the fewest. */
  tend(route: Route): Promise<void> {
    return this.turns.run(async () => {
      const { model } = route;
      const remote = route.stages.filter(({ peer }) => peer);
      const inRoute = peerIdsOf(remote);
      await this.closeAll(
        ({ peer, ended, part }) =>
          ended.aborted ||
          inRoute.includes(peer?.id ?? '') ||
          !covers(remote.map(rangeOf), part.start),
      );
      if (remote.length === 0 || !isDecoderModel(model)) return;
      const peers = await this.placer.survey(model);
      await this.closeAll(({ peer }) =>
        peers.some(({ id, isDropped }) => isDropped && id === peer?.id),
      );
      const banned = peers.filter(({ isBanned }) => isBanned).map(({ id }) => id);
      const loaded = peers.map(({ advert }) =>
        advert.loaded.filter((loan) => loan.model === model.id).map(rangeOf),
      );
      const copies = ({ part }: Stage): number =>
        loaded.filter((ranges) => covers(ranges, part.start)).length;
      for (const { part } of remote.sort((a, b) => copies(a) - copies(b))) {
        if (this.isClosed || route.broken.aborted) return;
        const excluded = new Set([...inRoute, ...banned, ...peerIdsOf(this.stages)]);
        const situation = { model, peers, excluded };
        const capacities = this.placer.capacities(situation).peers;
        const { start, end, context, slots } = part;
        // Copies as much of the part as fits, from its start.
        const plan = (count: number): Placement[] | undefined => {
          const covered: Range[] = [
            ...this.stages.map(rangeOf),
            [0, start],
            [start + count, Infinity],
          ];
          return unlessRefused(() => planGaps(model, covered, capacities, { context, slots }));
        };
        const placements = plan(largest(end - start, (count) => plan(count) !== undefined)) ?? [];
        const requester = { report: ignore, isKept: () => true };
        for (const stage of this.placer.stagesFor(situation, placements, requester)) {
          this.stages.push(stage);
          stage.open().catch(ignore);
        }
      }
    });
  }

  close(): Promise<void> {
    this.isClosed = true;
    return this.turns.run(() => this.closeAll(() => true));
  }

  private async closeAll(isOver: (stage: Stage) => boolean): Promise<void> {
    const over = this.stages.filter(isOver);
    this.stages = this.stages.filter((stage) => !over.includes(stage));
    await Promise.all(over.map((stage) => stage.close()));
  }
}
