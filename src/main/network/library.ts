import { LRUCache } from 'lru-cache';
import { StagecoachError } from '../../shared/errors.ts';
import { uniqueBy } from '../../shared/lists.ts';
import { ignore, settlesWithin, unlessAborted } from '../../shared/waiting.ts';
import { adapterRemoved, checkBase, isAdapterModel, type Adapter } from '../models/adapter.ts';
import {
  parseManifest,
  textFilesOf,
  type AdapterManifest,
  type Manifest,
  type Model,
} from '../models/manifest.ts';
import { filesOfPart } from '../models/part.ts';
import { checkPeerManifest } from '../models/peer-graph.ts';
import type { Entry, Store } from '../models/store.ts';
import { Fetcher } from './files/fetcher.ts';
import type { Supply } from './files/supply.ts';
import type { Network } from './network.ts';
import { holderOfName, offersOf, type Offer, type OnlinePeer } from './peers.ts';

const MANIFEST_TIMEOUT_MS = 30_000;
/** The most models of other members that a list shows, since each one's manifest is fetched. */
const MAX_LISTED = 64;
/** How long a list waits for manifests. A model whose manifest is late is in the next list. */
const LIST_WAIT_MS = 2_000;

interface FetchedManifest {
  readonly bytes: Buffer;
  readonly manifest: Manifest;
}

function borrowedEntry(name: string, id: string): Entry {
  const addedAt = new Date().toISOString();
  return { name, id, private: false, kept: false, added_at: addedAt, borrowed: true };
}

function onlyOffer(name: string, offers: readonly Offer[]): Offer {
  const [offer] = offers;
  if (offer && offers.length === 1) return offer;
  const ids = offers.map(({ id }) => id.slice(0, 12)).join(', ');
  throw new StagecoachError(
    'model_not_found',
    offer
      ? `Members share several other models as "${name}".`
      : `No member that is online shares such a model as "${name}".`,
    offer ? `Give --id one of: ${ids}.` : '"stagecoach network models" lists what they share.',
    'model',
  );
}

/** The models that can be used here by name: this host's own, and else the network's. */
export class Library {
  private readonly manifests = new LRUCache<string, Promise<FetchedManifest>>({ max: MAX_LISTED });
  /** The ids of the borrowed models about which `noteIfSuperseded` has told the owner. */
  private readonly superseded = new Set<string>();

  constructor(
    readonly store: Store,
    private readonly network: Network,
    readonly supply: Supply,
  ) {}

  /**
   * Gives a peer's model an entry here. From then on the name means that model, whatever members
   * share under it, until the owner removes it or takes another.
   */
  private async borrow(name: string, signal: AbortSignal): Promise<void> {
    const { store, network } = this;
    if (store.has(name)) {
      const entry = store.entry(name);
      await unlessAborted(this.mendManifest(entry), signal);
      this.noteIfSuperseded(entry);
      return;
    }
    const named = (peers: OnlinePeer[]): Offer | undefined =>
      offersOf(peers).find((offer) => offer.name === name || offer.id === name);
    let offer = named(network.online());
    if (!offer) {
      await unlessAborted(network.contacted(), signal);
      offer = named(await network.survey());
    }
    if (!offer) return;
    const { id, name: offered } = offer;
    await this.withManifest(offer, signal, () => {
      // Another request may have been quicker.
      if (store.has(name)) return;
      // A model that was asked for by its id must not take the name of a model that is here.
      const free = [offered, `${offered}-${id.slice(0, 8)}`].find((one) => !store.has(one));
      store.put(borrowedEntry(free ?? id, id));
    });
  }

  /** Gives a name to the model that members share under it now, in place of the one used so far. */
  async take(name: string, id: string | undefined, signal: AbortSignal): Promise<Entry> {
    const { store, network } = this;
    await unlessAborted(network.contacted(), signal);
    const named = offersOf(await network.survey()).filter(
      (offer) => offer.name === name && offer.id.startsWith(id ?? ''),
    );
    const others = named.filter((offer) => holderOfName(store, offer) !== null);
    const offer = onlyOffer(name, others.length > 0 ? others : named);
    return this.withManifest(offer, signal, () => {
      if (holderOfName(store, offer) === 'own') {
        const message = `"${name}" is a model that was added on this PC.`;
        const remedy = 'Rename or remove that one first.';
        throw new StagecoachError('invalid_request', message, remedy, 'model');
      }
      const old = store.has(name) ? store.entry(name) : undefined;
      if (old && old.id !== offer.id) store.checkUnadapted(old, 'replaced');
      if (old?.id !== offer.id)
        store.put({ ...borrowedEntry(name, offer.id), kept: old?.kept ?? false });
      return store.entry(name);
    });
  }

  /** Finds a model and fetches its tokenizer. A peer's weights are fetched only when it is placed. */
  async model(name: string, signal: AbortSignal): Promise<Model> {
    await this.borrow(name, signal);
    if (!this.store.has(name)) throw this.unknown(name);
    const model = await this.store.model(name);
    const texts = textFilesOf(model.manifest);
    if (model.isBorrowed) await this.supply.provide(model, texts, { signal });
    else await this.supply.mend(model, texts, { signal });
    return model;
  }

  /** What to run for a name: its model, or else its adapter on that one's base. */
  async withBase(name: string, signal: AbortSignal): Promise<{ model: Model; adapter?: Adapter }> {
    const named = await this.model(name, signal);
    if (!isAdapterModel(named)) return { model: named };
    const { base } = named.manifest;
    await this.borrow(base, signal);
    if (!this.store.has(base)) {
      throw new StagecoachError(
        'model_not_found',
        `"${name}" is an adapter for the model ${base.slice(0, 12)}, which is neither on this PC nor shared by a member that is online.`,
        'Add that model, have a member share it, or add the adapter again with another --base.',
        'model',
      );
    }
    const model = await this.model(base, signal);
    checkBase(named.manifest, model);
    return { model, adapter: this.adapterOf(named) };
  }

  private adapterOf(model: Model<AdapterManifest>): Adapter {
    const { store, supply } = this;
    const provide: Adapter['provide'] = async (range, listener) => {
      if (!store.has(model.id)) throw adapterRemoved();
      const files = filesOfPart(model.manifest, range);
      const watch = supply.reporting(model, files, listener);
      const unpin = await supply.pin(model, range);
      await supply[model.isBorrowed ? 'provide' : 'mend'](model, files, watch).catch(
        (error: unknown) => {
          unpin();
          throw error;
        },
      );
      return unpin;
    };
    // Once it is removed, the store no longer knows that it was private.
    const staysHere = (): boolean => !store.has(model.id) || store.isPrivate(model.id);
    return { ...model, staysHere, provide };
  }

  /** Makes `MODEL` or `MODEL.STAGE` known to the store, if a peer has it. */
  async borrowTarget(name: string, signal: AbortSignal): Promise<void> {
    const owner = name.slice(0, Math.max(name.lastIndexOf('.'), 0));
    if (!this.store.has(owner)) await this.borrow(name, signal);
    if (owner !== '' && !this.store.has(name)) await this.borrow(owner, signal);
  }

  /** All models that can be named: those in this host's store, and then those that members share. */
  async models(): Promise<Model[]> {
    const offered: Model[] = [];
    const arrivals = this.unlisted()
      .slice(0, MAX_LISTED)
      .map(async (offer) => {
        const { manifest } = await this.manifestOf(offer);
        const { id, name } = offer;
        offered.push({ id, name, manifest, isPrivate: false, isBorrowed: true });
      });
    await settlesWithin(Promise.allSettled(arrivals), LIST_WAIT_MS);
    const stored = await this.store.models();
    return [...stored, ...offered.toSorted((a, b) => a.name.localeCompare(b.name))];
  }

  /** Stores a peer's manifest, and keeps it from being deleted until `enter` has made its entry. */
  private async withManifest<Value>(
    offer: Offer,
    signal: AbortSignal,
    enter: () => Value,
  ): Promise<Value> {
    const { store } = this;
    const { bytes } = await unlessAborted(this.manifestOf(offer), signal);
    const unpin = await store.pin([offer.id]);
    try {
      await store.blobs.write([bytes]);
      store.noteFetched([offer.id]);
      return enter();
    } finally {
      unpin();
    }
  }

  /**
   * Tells the owner when members share another model under a borrowed model's name. Requests for
   * the old model may then fail because nobody has its blocks, and their error can't say why.
   */
  private noteIfSuperseded({ id, name, borrowed }: Entry): void {
    if (!borrowed || this.superseded.has(id)) return;
    const offers = offersOf(this.network.online());
    const hasRival = offers.some(
      (offer) => offer.name === name && holderOfName(this.store, offer) === 'borrowed',
    );
    if (!hasRival || offers.some((offer) => offer.id === id)) return;
    this.superseded.add(id);
    this.network.home.notices.add(
      `Members now share another model as "${name}", and none that is online shares the one that this PC uses under that name. To change over, take it under Network, or with "stagecoach network take".`,
    );
  }

  /** Replaces a damaged manifest with a member's copy. Without one, reading the model fails later. */
  private async mendManifest({ id }: Entry): Promise<void> {
    const { store, network } = this;
    const isReadable = (await store.manifest(id).catch(ignore)) !== undefined;
    if (isReadable || store.isPrivate(id)) return;
    await network.contacted();
    const peers = (await network.survey()).filter(({ advert }) =>
      advert.models.some((model) => model.id === id),
    );
    const fetched = await this.manifestOf({ id, peers }).catch(ignore);
    if (fetched) await store.blobs.write([fetched.bytes]);
  }

  private unlisted(): Offer[] {
    const offers = uniqueBy(offersOf(this.network.online()), ({ name }) => name);
    return offers.filter(({ name }) => !this.store.has(name));
  }

  private unknown(name: string): StagecoachError {
    const known = [...this.store.entries(), ...this.unlisted()].map((model) => `"${model.name}"`);
    return new StagecoachError(
      'model_not_found',
      `There is no model "${name}".`,
      known.length > 0 ? `The models are: ${known.join(', ')}.` : 'Add one with "stagecoach add".',
      'model',
    );
  }

  private manifestOf({ id, peers }: Pick<Offer, 'id' | 'peers'>): Promise<FetchedManifest> {
    const fetchFrom = async ([peer, ...others]: OnlinePeer[]): Promise<Buffer> => {
      const signal = AbortSignal.timeout(MANIFEST_TIMEOUT_MS);
      const fetched = peer?.link().then((link) => new Fetcher(link, id).manifest({ signal }));
      if (!fetched) throw this.unknown(id);
      return others.length > 0 ? fetched.catch(() => fetchFrom(others)) : fetched;
    };
    const known =
      this.manifests.get(id) ??
      fetchFrom(peers).then((bytes) => ({
        bytes,
        manifest: checkPeerManifest(parseManifest(id, bytes)),
      }));
    known.then(ignore, () => this.manifests.delete(id));
    this.manifests.set(id, known);
    return known;
  }
}
