import { LRUCache } from 'lru-cache';
import { StagecoachError } from '../../shared/errors.ts';
import type { SharedModel } from '../../shared/network.ts';
import { ignore, settlesWithin, unlessAborted } from '../../shared/waiting.ts';
import {
  hashSchema,
  parseManifest,
  textFilesOf,
  type Manifest,
  type Model,
} from '../models/manifest.ts';
import { checkPeerManifest } from '../models/peer-graph.ts';
import type { Entry, Store } from '../models/store.ts';
import { Fetcher } from './files/fetcher.ts';
import type { Supply } from './files/supply.ts';
import type { Network } from './network.ts';
import type { OnlinePeer } from './peers.ts';

const MANIFEST_TIMEOUT_MS = 30_000;
/** Of the network's models, how many a list names. Each costs its manifest. */
const MAX_LISTED = 64;
/** A manifest that takes longer goes on arriving, for the next list. */
const LIST_WAIT_MS = 2_000;

type Offer = Omit<SharedModel, 'hosts' | 'approved' | 'name_taken_by'> & {
  readonly peers: OnlinePeer[];
};

/** The models that members have added and share, those of the most members first. */
export function offersOf(peers: readonly OnlinePeer[]): Offer[] {
  const offers = new Map<string, Offer>();
  for (const peer of peers) {
    for (const { id, name, is_added: isAdded, ...facts } of peer.advert.models) {
      // Under another model's id as its name, it would answer in that one's place.
      if (!isAdded || (name !== id && hashSchema.safeParse(name).success)) continue;
      const { kind, tasks, bytes, dtype, quantization } = facts;
      const listed = { id, name, kind, tasks, bytes, dtype, quantization };
      const offer = offers.get(id + name) ?? { ...listed, peers: [] };
      offer.peers.push(peer);
      offers.set(id + name, offer);
    }
  }
  return [...offers.values()].sort(
    (a, b) => b.peers.length - a.peers.length || a.id.localeCompare(b.id),
  );
}

/** Whose model has an offer's name on this host, if that is another model. */
export function holderOfName(
  store: Store,
  { id, name }: Pick<Offer, 'id' | 'name'>,
): SharedModel['name_taken_by'] {
  const entry = store.entries().find((one) => one.name === name);
  if (!entry || entry.id === id) return null;
  return entry.borrowed && !entry.from_shard ? 'borrowed' : 'own';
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
  private readonly manifests = new LRUCache<string, Promise<{ bytes: Buffer; manifest: Manifest }>>(
    { max: MAX_LISTED },
  );
  /** The ids of the models of which the owner has been told that they are superseded. */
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
      // Asked for by its id, it must not take the name of a model that is here.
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
        throw new StagecoachError(
          'invalid_request',
          `"${name}" is a model that was added on this PC.`,
          'Rename or remove that one first.',
          'model',
        );
      }
      const old = store.has(name) ? store.entry(name) : undefined;
      if (old?.id !== offer.id)
        store.put({ ...borrowedEntry(name, offer.id), kept: old?.kept ?? false });
      return store.entry(name);
    });
  }

  /** A model with its tokenizer here. The rest of a peer's comes when it is placed. */
  async model(name: string, signal: AbortSignal): Promise<Model> {
    await this.borrow(name, signal);
    if (!this.store.has(name)) throw this.unknown(name);
    const model = await this.store.model(name);
    const texts = textFilesOf(model.manifest);
    if (model.isBorrowed) await this.supply.provide(model, texts, { signal });
    else await this.supply.mend(model, texts, { signal });
    return model;
  }

  /** Makes `MODEL` or `MODEL.STAGE` known to the store, if a peer has it. */
  async borrowTarget(name: string, signal: AbortSignal): Promise<void> {
    const owner = name.slice(0, Math.max(name.lastIndexOf('.'), 0));
    if (!this.store.has(owner)) await this.borrow(name, signal);
    if (owner !== '' && !this.store.has(name)) await this.borrow(owner, signal);
  }

  /** Those that have an entry here come first. */
  async models(): Promise<Model[]> {
    const offered: Model[] = [];
    const arrivals = this.unlisted()
      .slice(0, MAX_LISTED)
      .map(async (offer) => {
        const { manifest } = await this.manifestOf(offer);
        offered.push({
          id: offer.id,
          name: offer.name,
          manifest,
          isPrivate: false,
          isBorrowed: true,
        });
      });
    await settlesWithin(Promise.allSettled(arrivals), LIST_WAIT_MS);
    return [
      ...(await this.store.models()),
      ...offered.toSorted((a, b) => a.name.localeCompare(b.name)),
    ];
  }

  /** Stores a peer's manifest, which is safe from sweeps until `enter` has given it an entry. */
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

  /** A request for such a model may fail for want of its blocks, and that error can't say why. */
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

  /** Where no member has a damaged manifest, reading the model says what is wrong. */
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
    const offers = offersOf(this.network.online());
    return offers.filter(
      ({ name }, index) =>
        !this.store.has(name) && offers.findIndex((other) => other.name === name) === index,
    );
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

  private manifestOf({
    id,
    peers,
  }: Pick<Offer, 'id' | 'peers'>): Promise<{ bytes: Buffer; manifest: Manifest }> {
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
