import { StagecoachError } from '../../shared/errors.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Adapter } from '../models/adapter.ts';
import type { AdapterNeeds, Model } from '../models/manifest.ts';
import { needsAfter, needsWith, ONLY_CPU, type AdapterRefused } from './adapters.ts';
import { keyOf, type Entry } from './entry.ts';
import type { Placer } from './placer.ts';

interface ReplannerParts {
  readonly placer: Placer;
  /** The memory that a route in place of this entry's could have. */
  readonly releasedWith: (entry: Entry) => Reservation[];
  readonly reload: (name: string) => Promise<void>;
}

/** Has a model planned afresh for a request that its route can't take, and remembers what that plan must allow for. */
export class Replanner {
  /** What a model's next plan must allow for, since its route has refused an adapter. */
  private readonly nextNeeds = new Map<string, AdapterNeeds>();
  /** The models whose next plan must do without peers, for a batch that stays here. */
  private readonly nextHere = new Set<string>();

  constructor(private readonly parts: ReplannerParts) {}

  /** What a model's new plan must allow for. It holds for that plan alone. */
  take(model: Model, adapter: Adapter | undefined): { model: Model; staysHere: boolean } {
    const key = keyOf(model);
    const needs = this.nextNeeds.get(key);
    this.nextNeeds.delete(key);
    const forAdapters = adapter ? needsWith(adapter, needs) : needs;
    return { model: { ...model, forAdapters }, staysHere: this.nextHere.delete(key) };
  }

  /** Has a route that uses peers make way for one that doesn't. If there is none, this throws. */
  planHere(entry: Entry): void {
    const { model } = entry;
    if (!this.parts.placer.canPlan({ model, peers: [] }, this.parts.releasedWith(entry))) {
      const message = `"${model.name}" runs only with other PCs, and the batch is to stay on this one.`;
      const remedy = 'Let the batch be shared, raise --memory, or take a smaller model.';
      throw new StagecoachError('no_route', message, remedy);
    }
    this.nextHere.add(keyOf(model));
    void this.parts.reload(model.name);
  }

  keepToCpu(model: Model): void {
    if (!this.nextNeeds.has(keyOf(model))) this.nextNeeds.set(keyOf(model), ONLY_CPU);
  }

  /** Has a route on an accelerator make way for one on CPUs. If there is none, this throws. */
  async planForPictures(entry: Entry): Promise<void> {
    const { placer } = this.parts;
    const model = { ...entry.model, forAdapters: ONLY_CPU };
    if (
      !placer.canPlan({ model, peers: await placer.survey(model) }, this.parts.releasedWith(entry))
    ) {
      const message = `Pictures need the layers of "${model.name}" on the CPU, where they don't fit.`;
      throw new StagecoachError('no_route', message, 'Raise --memory, or take a smaller model.');
    }
    this.keepToCpu(model);
    entry.outdate();
  }

  /**
   * Has a route that refused an adapter make way for one that takes it, once its running answers have
   * ended. If there is no such route, this throws the refusal, and the present one stays.
   */
  async planAgain(entry: Entry, adapter: Adapter, refusal: AdapterRefused): Promise<void> {
    const { placer } = this.parts;
    const earlier = entry.model.forAdapters;
    const needs = needsAfter(refusal, adapter, earlier);
    if (!needs) throw refusal;
    const model = { ...entry.model, forAdapters: needs };
    const released = this.parts.releasedWith(entry);
    // An advert doesn't say how much a peer would have free without this route's loan.
    const asksSamePeer = refusal.peerId !== undefined && !needs.refusedBy.includes(refusal.peerId);
    if (!asksSamePeer && !placer.canPlan({ model, peers: await placer.survey(model) }, released))
      throw refusal;
    this.nextNeeds.set(keyOf(model), needs);
    entry.outdate();
  }
}
