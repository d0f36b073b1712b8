import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import type { OnlinePeer } from '../network/peers.ts';
import { RemoteBerth } from '../network/loans/remote-stage.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import { planRoute, type Wishes } from './plan.ts';
import { roomOf, type Placement, type Room } from './room.ts';
import { Route, type Leg } from './route.ts';

const DEFAULT_CONTEXT = 8192;
const DEFAULT_SLOTS = [4, 3, 2, 1];

export interface PlacerParts {
  readonly stages: LocalStages;
  readonly settings: () => Settings;
  readonly lenders: () => Promise<OnlinePeer[]>;
}

/** The most tokens that a sequence of this model may have. */
export function contextOf({ manifest }: Model, settings: Settings): number {
  return manifest.kind === 'language'
    ? Math.min(settings.context ?? DEFAULT_CONTEXT, manifest.context_limit)
    : 0;
}

/** Turns a plan into a route: memory reserved here, and leases granted by peers. */
export class Placer {
  private epoch = 0;

  constructor(private readonly parts: PlacerParts) {}

  /** Finds out what there is to plan with: this PC's devices, and the peers that it resolves with. */
  async survey(model: Model): Promise<OnlinePeer[]> {
    await this.parts.stages.prepareFor(model);
    return model.isPrivate ? [] : this.parts.lenders();
  }

  /** Whether there would be room, with the `released` gone. */
  canPlan(model: Model, lenders: readonly OnlinePeer[], released: readonly Reservation[]): boolean {
    try {
      this.plan(model, lenders, released);
      return true;
    } catch (error) {
      if (error instanceof StagecoachError) return false;
      throw error;
    }
  }

  private plan(
    model: Model,
    lenders: readonly OnlinePeer[],
    released: readonly Reservation[] = [],
  ): Placement[] {
    const settings = this.parts.settings();
    const wishes: Wishes = {
      context: contextOf(model, settings),
      slots: settings.parallel === null ? DEFAULT_SLOTS : [settings.parallel],
      stages: settings.worker === null ? settings.stages : 1,
    };
    const { stages } = this.parts;
    const here: Room = {
      peer: null,
      freeBytes: stages.ledger.freeBytes,
      maxLayers: settings.max_layers,
      rttMs: 0,
      shortfall: (parts) => stages.shortfall(model, parts, released),
    };
    return planRoute(
      model,
      wishes,
      here,
      lenders.map((lender) => roomOf(lender, model)),
    );
  }

  /** Gets all of a route's room or none. A peer that refuses is left out of the next plan. */
  async place(
    model: Model,
    lenders: readonly OnlinePeer[],
    report: (progress: Progress) => void,
  ): Promise<Route> {
    const placements = this.plan(model, lenders);
    const ownParts = placements.filter(({ peer }) => peer === null).map(({ part }) => part);
    const ownBerths = this.parts.stages.reserve(model, ownParts);
    const legs = placements.map(({ part, peer }): Leg => {
      const lender = lenders.find(({ id }) => id === peer);
      if (!lender) return { part, berth: at(ownBerths, ownParts.indexOf(part)) };
      return { part, berth: new RemoteBerth(lender, model, part, report) };
    });
    const route = new Route(model, legs, this.epoch++);
    const answers = await Promise.allSettled(
      legs.map(({ berth }) => (berth instanceof RemoteBerth ? berth.request() : Promise.resolve())),
    );
    const refused = answers.findIndex(({ status }) => status === 'rejected');
    const answer = answers[refused];
    if (answer?.status !== 'rejected') return route;
    await route.close();
    const others = lenders.filter(({ id }) => id !== at(placements, refused).peer);
    return this.place(model, others, report).catch(() =>
      Promise.reject(asStagecoachError(answer.reason)),
    );
  }
}
