import { StagecoachError } from '../../shared/errors.ts';
import { at, sum } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import { filesOfPart, type Part } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import { deviceOffers } from '../network/adverts/advert.ts';
import { BorrowedBerth } from '../network/files/borrowed-berth.ts';
import { storedRanges } from '../network/files/holdings.ts';
import type { Supply } from '../network/files/supply.ts';
import { RemoteBerth, type Requester } from '../network/loans/remote-berth.ts';
import type { Network } from '../network/network.ts';
import type { OnlinePeer } from '../network/peers.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import type { Berth } from '../stages/stage.ts';
import { demandOf } from './demand.ts';
import { Leg } from './leg.ts';
import { layersIn, type Capacity, type Placement, type Range } from './plan/capacity.ts';
import { planGaps } from './plan/layers.ts';
import { capacitiesOf } from './plan/peer-capacity.ts';
import { checkStored, planRoute } from './plan/plan.ts';

export interface PlacerParts {
  readonly store: Store;
  readonly stages: LocalStages;
  readonly network: Network;
  readonly supply: Supply;
  readonly settings: () => Settings;
}

/** What a plan starts from. */
export interface Situation {
  readonly model: Model;
  readonly peers: readonly OnlinePeer[];
  /** The legs of a broken route that go on. Only the layers between them are placed. */
  readonly kept?: readonly Leg[];
  /** The ids of peers to place nothing on. */
  readonly shunned?: ReadonlySet<string>;
}

/** Turns a plan into legs: memory reserved here, and leases granted by peers. */
export class Placer {
  constructor(private readonly parts: PlacerParts) {}

  /** Throws if the model has gone since a request looked it up. Its files would seem damaged. */
  checkPresent({ id, name }: Model): void {
    if (this.parts.store.keeps(id)) return;
    const message = `"${name}" was removed or replaced while the request waited.`;
    throw new StagecoachError('stage_closed', message, 'Try again.');
  }

  /** Hashes this host's copy of a part, whatever its files' times say. */
  async isSound({ manifest }: Model, part: Part, signal: AbortSignal): Promise<boolean> {
    const { blobs } = this.parts.store;
    for (const { hash } of filesOfPart(manifest, part)) {
      await unlessAborted(blobs.recheck(hash), signal);
      if (blobs.isDamaged(hash)) return false;
    }
    return true;
  }

  /** Checks all of a model that was added here, since peers fetch their parts from this host. */
  async mend(model: Model, signal: AbortSignal): Promise<void> {
    const { store, supply } = this.parts;
    if (!model.isBorrowed) await supply.mend(model, store.filesOf(model.id), { signal });
  }

  /** Finds out what there is to plan with: this PC's devices, and the peers that it resolves with. */
  async survey(model: Model): Promise<OnlinePeer[]> {
    const { store, stages, network } = this.parts;
    await stages.prepareFor(model);
    // The owner may have made it private since a request that waits, or moves, looked it up.
    if (model.isPrivate || store.isPrivate(model.id)) return [];
    // A host that has just started waits for the others only if it needs them.
    if (model.isBorrowed || !this.canPlan({ model, peers: [] }, [])) await network.contacted();
    return network.survey();
  }

  /**
   * Shuns every peer if this host can do without them once the `released` are gone, unless the
   * owner wants the fastest route. A peer sees what it computes, and can claim any speed.
   */
  keptHere(situation: Situation, released: readonly Reservation[]): Situation {
    if (this.parts.settings().offload === 'when-faster') return situation;
    const alone = { ...situation, shunned: new Set(situation.peers.map(({ id }) => id)) };
    const { manifest } = situation.model;
    const { devices } = this.capacities(alone).here;
    const lacksDevice =
      manifest.kind === 'stage_graph' &&
      manifest.stages.some(
        (stage) => !devices.some(({ type }) => stage.devices?.includes(type) ?? true),
      );
    return !lacksDevice && this.canPlan(alone, released) ? alone : situation;
  }

  /** Whether there would be room, with the `released` gone. */
  canPlan(situation: Situation, released: readonly Reservation[]): boolean {
    try {
      this.plan(situation, released);
      return true;
    } catch (error) {
      if (error instanceof StagecoachError) return false;
      throw error;
    }
  }

  capacities(
    { model, peers, kept = [], shunned }: Situation,
    released: readonly Reservation[] = [],
  ): { here: Capacity; peers: Capacity[] } {
    const { store, stages } = this.parts;
    const settings = this.parts.settings();
    const heldLayers = sum(kept.map(({ part, peer }) => (peer ? 0 : layersIn(model, part))));
    const all: Range = [0, model.manifest.blocks.length];
    const usable = settings.worker === null ? stages.devicesFor(model) : [];
    const here = {
      freeBytes: stages.ledger.freeBytes,
      maxLayers: (settings.max_layers ?? Infinity) - heldLayers,
      devices: deviceOffers(stages, usable, []),
      networkBytesPerS: stages.speeds.of('network'),
      stored: model.isBorrowed ? storedRanges(store, model.manifest) : [all],
      shortfall: (parts: readonly Part[]) => stages.shortfall(model, parts, released),
    };
    return capacitiesOf(
      model,
      here,
      peers.filter(({ id, isDropped }) => !isDropped && !shunned?.has(id)),
    );
  }

  /** Reserves all that is placed here, or throws. Peers are not asked yet. */
  legsFor(
    { model, peers }: Situation,
    placements: readonly Placement[],
    requester: Requester,
  ): Leg[] {
    const ownParts = placements.filter(({ peer }) => peer === null).map(({ part }) => part);
    const ownBerths = this.parts.stages.reserve(model, ownParts);
    return placements.map(({ part, peer }) => {
      const lender = peers.find(({ id }) => id === peer);
      const { blobs } = this.parts.store;
      if (lender)
        return new Leg(part, new RemoteBerth(lender, model, part, { ...requester, blobs }), lender);
      return new Leg(
        part,
        this.supplied(at(ownBerths, ownParts.indexOf(part)), model, part, requester.report),
      );
    });
  }

  /** A berth here, which first fetches its part if the model is a peer's. */
  supplied(berth: Berth, model: Model, part: Part, report: Requester['report']): Berth {
    return model.isBorrowed
      ? new BorrowedBerth(berth, this.parts.supply, model, part, report)
      : berth;
  }

  /** A peer that is banned gets a part only if there is no route without it. */
  plan(situation: Situation, released: readonly Reservation[] = []): Placement[] {
    const { peers, shunned = [] } = situation;
    const banned = peers.filter(({ isBanned }) => isBanned).map(({ id }) => id);
    if (banned.length > 0) {
      try {
        return this.planWithAll(
          { ...situation, shunned: new Set([...shunned, ...banned]) },
          released,
        );
      } catch (error) {
        if (!(error instanceof StagecoachError)) throw error;
      }
    }
    return this.planWithAll(situation, released);
  }

  private planWithAll(situation: Situation, released: readonly Reservation[]): Placement[] {
    const { model, kept = [] } = situation;
    const { manifest } = model;
    const settings = this.parts.settings();
    const { here, peers } = this.capacities(situation, released);
    const held = kept.map(({ part }): Range => [part.start, part.end]);
    const holdings = situation.peers.flatMap(({ advert }) =>
      advert.models.filter(({ id }) => id === model.id),
    );
    checkStored(model, [...here.stored, ...held, ...holdings.flatMap(({ blocks }) => blocks)]);
    const [first] = kept;
    if (first && manifest.kind === 'language') {
      const { context, slots } = first.part;
      return planGaps({ ...model, manifest }, held, [here, ...peers], { context, slots });
    }
    try {
      return planRoute(model, demandOf(model, settings), here, peers);
    } catch (error) {
      if (!(error instanceof StagecoachError) || !model.isPrivate) throw error;
      if (!this.parts.store.has(model.name)) throw error;
      const remedy = `${error.remedy} It is private, so no other PC may run a part of it: "stagecoach share ${model.name}", or Shared on its page, allows that.`;
      throw new StagecoachError(error.code, error.message, remedy, error.param);
    }
  }
}
