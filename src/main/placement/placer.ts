import { Overdue, StagecoachError } from '../../shared/errors.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import { at, sum } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { Changes, ignore, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import { isDecoder, isDecoderModel, pipelineOf, type Model } from '../models/manifest.ts';
import { filesOfPart, type BlockRange, type Part } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import { deviceOffers } from '../network/adverts/advert.ts';
import { storedRanges } from '../network/files/holdings.ts';
import type { Supply } from '../network/files/supply.ts';
import { RemoteStage, type Requester } from '../network/loans/remote-stage.ts';
import type { Network } from '../network/network.ts';
import type { OnlinePeer } from '../network/peers.ts';
import { LocalStage } from '../stages/local-stage.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import type { Stage } from '../stages/stage.ts';
import { lendersFor, privacyRemedy } from './adapters.ts';
import { demandOf } from './demand.ts';
import { layersIn, type Capacity, type Placement, type Range } from './plan/capacity.ts';
import { forecastOf, type Forecast } from './plan/forecast.ts';
import { planGaps } from './plan/layers.ts';
import { capacitiesOf, withRuntimeKernels } from './plan/peer-capacity.ts';
import { checkStored, planRoute } from './plan/plan.ts';
import { Route } from './route.ts';

/** After a loss: how long to look for a stand-in for the lost stage, and how long for any route at all. */
const PATIENCE_MS = { standIn: 2_500, anyRoute: 6_000 };
/** No news tells that the reason for a peer's refusal has passed. It is asked again at doubling intervals. */
const FIRST_RETRY_MS = 250;

export interface PlacerParts {
  readonly store: Store;
  readonly stages: LocalStages;
  readonly network: Network;
  readonly supply: Supply;
  readonly settings: () => Settings;
}

/** Something that holds memory and can be evicted as a whole: a loan, a route or a spot check. */
export interface Holder {
  readonly reservations: readonly Reservation[];
  readonly unload: () => Promise<void>;
}

export function reservationsOf(holders: readonly Holder[]): Reservation[] {
  return holders.flatMap(({ reservations }) => reservations);
}

/** Evicts holders, the first ones first, until something `fits`. It evicts none if all would not be enough. */
export async function evictUntil(
  fits: (released: readonly Reservation[]) => boolean,
  evictable: () => Holder[],
): Promise<void> {
  while (evictable().length > 0 && !fits([]) && fits(reservationsOf(evictable())))
    await at(evictable(), 0).unload();
}

/** A model that needs a route. */
export interface RouteRequest extends Requester {
  readonly model: Model;
  /** Aborts when the route is no longer wanted. */
  readonly dropped: AbortSignal;
  /** Resolves when no memory is on its way back. */
  readonly settled: () => Promise<unknown>;
  readonly evictable: () => Holder[];
  /** Whether it must do without peers, as for a batch that is kept on this PC. */
  readonly staysHere?: boolean;
  /** Offers a stage on a better device. Resolves with whether it has taken the old one's place. */
  readonly move: (old: LocalStage, next: LocalStage, signal: AbortSignal) => Promise<boolean>;
  /** The latest route, broken or not. Whoever drops the request closes it. */
  route?: Route;
}

/** What a plan starts from. */
export interface Situation {
  readonly model: Model;
  readonly peers: readonly OnlinePeer[];
  /** The stages of a broken route that go on. Only the layers between them are placed. */
  readonly kept?: readonly Stage[];
  /** The ids of peers to place nothing on. */
  readonly excluded?: ReadonlySet<string>;
  /** The ids of peers on which to count with the runtime's kernels, whatever their adverts say. */
  readonly withoutKernels?: ReadonlySet<string>;
}

/** Builds and repairs routes: it asks `plan/` for a plan, reserves memory here, and gets leases from peers. */
export class Placer {
  /** Plans take turns, so that each sees what the one before it reserved. */
  private readonly plans = new SerialQueue();
  /** Whatever may let a failed plan succeed: freed memory, a new link, or a changed advert. */
  private readonly news = new Changes();
  private epoch = 0;

  constructor(readonly parts: PlacerParts) {
    parts.stages.onMemoryFreed = parts.network.onNews = () => this.news.notify();
  }

  /** Resolves with a loaded route. If the request has a broken one, its sound stages go on in the new one. */
  async build(request: RouteRequest): Promise<Route> {
    const { model, dropped } = request;
    const { store, supply } = this.parts;
    // Peers fetch their parts from here, and a damaged file may be what ended a worker of this host.
    if (!request.route?.isRepairable && !model.isBorrowed)
      await supply.mend(model, store.filesOf(model.id), { signal: dropped });
    let lostAtMs = request.route ? performance.now() : -Infinity;
    const [excluded, withoutKernels] = [new Set<string>(), new Set<string>()];
    let hasRestarted = false;
    let refusal: StagecoachError | undefined;
    let mayKeep = isDecoder(model.manifest);
    for (;;) {
      const kept = await closeLost(request.route?.stages ?? [], mayKeep);
      const newsCount = this.news.count;
      const plannedKernels = this.kernelsFor(model);
      let route: Route;
      try {
        route = await this.plans.run(() => this.place(request, { kept, excluded, withoutKernels }));
      } catch (error) {
        dropped.throwIfAborted();
        const waitedMs = performance.now() - lostAtMs;
        const leftMs = PATIENCE_MS[kept.length > 0 ? 'standIn' : 'anyRoute'] - waitedMs;
        const retryMs = Math.min(Math.max(waitedMs, FIRST_RETRY_MS), leftMs);
        if (leftMs > 0) await this.news.until(() => this.news.count > newsCount, retryMs, dropped);
        else if (kept.length > 0) mayKeep = false;
        else throw refusal ?? error;
        if (waitedMs <= PATIENCE_MS.anyRoute) excluded.clear();
        continue;
      }
      // Nothing loads here until every peer has agreed.
      const remote = route.stages.filter((stage) => stage instanceof RemoteStage);
      await Promise.allSettled(remote.map((stage) => stage.request()));
      if (!route.cause) await route.load(false).catch(ignore);
      if (!route.cause) return route;
      if (!route.isRepairable || dropped.aborted) {
        const cause = await route.cause;
        // The runtime's kernels need more memory than ours, and another plan may allow for that.
        const hasLostKernels = plannedKernels && !this.kernelsFor(model);
        if (hasLostKernels && cause.code === 'budget_exceeds_device' && !dropped.aborted) continue;
        // A load takes long, so a worker of this host that dies in it is replaced only once.
        const hasDied = cause.code === 'worker_failed' && !(cause instanceof Overdue);
        if (!hasDied || hasRestarted || dropped.aborted) throw cause;
        hasRestarted = true;
        continue;
      }
      mayKeep &&= route.stages.some(({ isLoaded }) => isLoaded);
      for (const { peer, ended, failure, mayLackKernels } of remote) {
        if (!peer || !ended.aborted) continue;
        const getsLess = mayLackKernels && !withoutKernels.has(peer.id);
        (getsLess ? withoutKernels : excluded).add(peer.id);
        const reason = await failure;
        refusal ??= reason;
        // A refusal of the first route is final, but a worker that died can be started again, and a
        // peer that is to get less may first have to give back what it reserved.
        const isPassing = reason.code === 'worker_failed' || getsLess;
        if (isPassing && lostAtMs === -Infinity) lostAtMs = performance.now();
      }
    }
  }

  /** Reserves a stage on this host for each range, with as many slots as fit. Nothing is loaded yet. */
  async placeHere(
    model: Model,
    ranges: readonly BlockRange[],
    evictable: () => Holder[],
  ): Promise<Route> {
    const { stages, settings } = this.parts;
    const { context, slots: choices } = demandOf(model, settings());
    const options = choices.map((slots) => ranges.map((range) => ({ ...range, context, slots })));
    const fitting = (released: readonly Reservation[]): Part[] | undefined =>
      options.find((parts) => !stages.shortfall(model, parts, released));
    await stages.prepareFor(model);
    await evictUntil((released) => fitting(released) !== undefined, evictable);
    // If none fits, the ledger's refusal of the smallest has the numbers.
    const reserved = stages.reserve(model, fitting([]) ?? at(options, options.length - 1));
    const own = reserved.map((stage) => this.supplied(stage));
    return new Route(model, own, this.epoch++);
  }

  /** The same route with another stage in place of one. */
  routeWith({ model, stages }: Route, old: Stage, next: LocalStage): Route {
    return new Route(model, stages.with(stages.indexOf(old), next), this.epoch++);
  }

  replicaOf(model: Model, stages: readonly Stage[]): Route {
    return new Route(model, stages, this.epoch++, true);
  }

  /** Throws if the model has gone since a request looked it up. Otherwise its files would seem damaged. */
  checkPresent({ id, name }: Model): void {
    if (this.parts.store.keeps(id)) return;
    const message = `"${name}" was removed or replaced while the request waited.`;
    throw new StagecoachError('stage_closed', message, 'Try again.');
  }

  /** Hashes this host's copy of a part, even if the files' times say that they are unchanged. */
  async isSound({ manifest }: Model, part: Part, signal: AbortSignal): Promise<boolean> {
    const { blobs } = this.parts.store;
    for (const { hash } of filesOfPart(manifest, part)) {
      await unlessAborted(blobs.recheck(hash), signal);
      if (blobs.isDamaged(hash)) return false;
    }
    return true;
  }

  /** Looks for this PC's devices, and resolves with the peers that a plan for the model may use. */
  async survey(model: Model): Promise<OnlinePeer[]> {
    const { store, stages, network } = this.parts;
    await stages.prepareFor(model);
    // The owner may have made the model private since the request looked it up.
    if (model.isPrivate || store.isPrivate(model.id)) return [];
    // A host that has just started waits for the others only if it needs them.
    if (model.isBorrowed || !this.canPlan({ model, peers: [] })) await network.contacted();
    return network.survey();
  }

  /** Whether there would be a route, with the `released` gone. */
  canPlan(situation: Situation, released: readonly Reservation[] = []): boolean {
    return unlessRefused(() => this.plan(situation, released)) !== undefined;
  }

  /** How fast that route would be. Undefined if there would be none. */
  forecast(situation: Situation, released: readonly Reservation[]): Forecast | undefined {
    const placements = unlessRefused(() => this.plan(situation, released));
    if (!placements) return undefined;
    const { here, peers } = this.capacities(situation, released);
    return forecastOf(situation.model.manifest, placements, [here, ...peers]);
  }

  capacities(
    { model, peers, kept = [], excluded, withoutKernels }: Situation,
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
      devices: deviceOffers(stages, usable, [], this.kernelsFor(model)),
      networkBytesPerS: stages.speeds.of('network'),
      stored: model.isBorrowed ? storedRanges(store, model.manifest) : [all],
      shortfall: (parts: readonly Part[]) => stages.shortfall(model, parts, released),
    };
    const allowed = peers.filter(({ id, isDropped }) => !isDropped && !excluded?.has(id));
    const lenders = allowed.map((peer) =>
      withoutKernels?.has(peer.id) ? withRuntimeKernels(peer) : peer,
    );
    return capacitiesOf(model, here, lendersFor(model.forAdapters, lenders));
  }

  /** Reserves all that is placed here, or throws. Peers are not asked yet. */
  stagesFor(
    { model, peers }: Situation,
    placements: readonly Placement[],
    { report, isKept }: Requester,
  ): Stage[] {
    const { stages, store } = this.parts;
    const ownParts = placements.filter(({ peer }) => peer === null).map(({ part }) => part);
    const own = stages.reserve(model, ownParts);
    return placements.map(({ part, peer }) => {
      const lender = peers.find(({ id }) => id === peer);
      return lender
        ? new RemoteStage(lender, model, part, { report, isKept, blobs: store.blobs })
        : this.supplied(at(own, ownParts.indexOf(part)), report);
    });
  }

  /** Has a stage of this host report its load and, if the model is a peer's, fetch its files first. */
  supplied(stage: LocalStage, report: Requester['report'] = ignore): LocalStage {
    const { model, part } = stage;
    const { supply } = this.parts;
    stage.onProgress = report;
    if (!model.isBorrowed) return stage;
    const pinned = supply.pin(model, part);
    const fetch = (signal: AbortSignal): Promise<void> => {
      const files = filesOfPart(model.manifest, part);
      return supply.providePart(
        model,
        part,
        supply.reporting(model, files, { signal, onProgress: report }),
      );
    };
    stage.files = { fetch, release: async () => (await pinned)() };
    return stage;
  }

  /** The set of our kernels that a plan for the model counts on here. */
  private kernelsFor(model: Model): InstructionSet | undefined {
    const { kernels } = this.parts.stages.hardware;
    return kernels.misjudged.has(model.id)
      ? undefined
      : kernels.choose(this.parts.settings(), model);
  }

  private async place(
    request: RouteRequest,
    { kept, excluded, withoutKernels }: Required<Omit<Situation, 'model' | 'peers'>>,
  ): Promise<Route> {
    const { model, dropped, evictable } = request;
    await request.settled();
    const peers = await this.survey(model);
    const alone = { model, peers, kept, excluded: new Set(peers.map(({ id }) => id)) };
    const situation =
      request.staysHere === true || this.staysHere(alone, evictable())
        ? alone
        : { ...alone, excluded, withoutKernels };
    await evictUntil((released) => this.canPlan(situation, released), evictable);
    dropped.throwIfAborted();
    const stages = [...kept, ...this.stagesFor(situation, this.plan(situation, []), request)];
    stages.sort((a, b) => a.part.start - b.part.start);
    for (const stage of stages)
      if (stage instanceof LocalStage)
        stage.onSuccessor = (next, signal) => request.move(stage, next, signal);
    return (request.route = new Route(model, stages, this.epoch++));
  }

  /**
   * Whether to do without peers. A peer sees what it computes, and can claim any speed. So a model that
   * fits here, after evictions if need be, runs here, unless the owner wants the fastest route.
   */
  private staysHere(alone: Situation, evictable: readonly Holder[]): boolean {
    if (this.parts.settings().offload === 'when-faster') return false;
    const { manifest } = alone.model;
    const { devices } = this.capacities(alone).here;
    const hasEveryDevice = ('stages' in manifest ? manifest.stages : []).every((stage) =>
      devices.some(({ type }) => stage.devices?.includes(type) ?? true),
    );
    return hasEveryDevice && this.canPlan(alone, reservationsOf(evictable));
  }

  /** A peer that is banned gets a part only if there is no route without it. */
  private plan(situation: Situation, released: readonly Reservation[]): Placement[] {
    const banned = situation.peers.filter(({ isBanned }) => isBanned).map(({ id }) => id);
    const excluded = new Set([...(situation.excluded ?? []), ...banned]);
    const withoutBanned =
      banned.length > 0 &&
      unlessRefused(() => this.planWithAll({ ...situation, excluded }, released));
    return withoutBanned || this.planWithAll(situation, released);
  }

  private planWithAll(situation: Situation, released: readonly Reservation[]): Placement[] {
    const { model, kept = [] } = situation;
    const { here, peers } = this.capacities(situation, released);
    const held = kept.map(({ part }): Range => [part.start, part.end]);
    const holdings = situation.peers.flatMap(({ advert }) =>
      advert.models.filter(({ id }) => id === model.id),
    );
    checkStored(model, [...here.stored, ...held, ...holdings.flatMap(({ blocks }) => blocks)]);
    if (kept[0] && isDecoderModel(model)) {
      const { context, slots } = kept[0].part;
      return planGaps(model, held, [here, ...peers], { context, slots });
    }
    try {
      return planRoute(model, demandOf(model, this.parts.settings()), here, peers);
    } catch (error) {
      if (!(error instanceof StagecoachError)) throw error;
      const adapter = model.forAdapters?.privateName;
      if (adapter !== undefined && !model.isPrivate) {
        const remedy = `${error.remedy} ${privacyRemedy(adapter)}`;
        throw new StagecoachError(error.code, error.message, remedy, error.param);
      }
      if (!model.isPrivate || pipelineOf(model.manifest)) throw error;
      if (!this.parts.store.has(model.name)) throw error;
      const remedy = `${error.remedy} It is private, so no other PC may run a part of it: "stagecoach share ${model.name}", or Shared on its page, allows that.`;
      throw new StagecoachError(error.code, error.message, remedy, error.param);
    }
  }
}

/** Closes the stages that can't go on, and returns the rest. After a loss on this host, none goes on. */
async function closeLost(stages: readonly Stage[], mayKeep: boolean): Promise<Stage[]> {
  const keeps = mayKeep && stages.every(({ peer, ended }) => peer ?? !ended.aborted);
  const kept = keeps ? stages.filter(({ ended }) => !ended.aborted) : [];
  await Promise.all(stages.filter((stage) => !kept.includes(stage)).map((stage) => stage.close()));
  return kept;
}

/** Undefined if the planner finds no place for the model. */
export function unlessRefused(plan: () => Placement[]): Placement[] | undefined {
  try {
    return plan();
  } catch (error) {
    if (error instanceof StagecoachError) return undefined;
    throw error;
  }
}
