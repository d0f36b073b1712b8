import { StagecoachError } from '../../shared/errors.ts';
import type { SharedModel } from '../../shared/network.ts';
import { Recent } from '../../shared/recent.ts';
import { ignore, settlesWithin, unlessAborted } from '../../shared/waiting.ts';
import { parseManifest, textFilesOf, type Manifest, type Model } from '../models/manifest.ts';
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

type Offer = Omit<SharedModel, 'hosts' | 'approved'> & { readonly peers: OnlinePeer[] };

/** The models that members have added and share, those of the most members first. */
export function offersOf(peers: readonly OnlinePeer[]): Offer[] {
  const offers = new Map<string, Offer>();
  for (const peer of peers) {
    for (const { id, name, kind, bytes, dtype, quantization, is_added: isAdded } of peer.advert
      .models) {
      if (!isAdded) continue;
      const offer = offers.get(id + name) ?? {
        id,
        name,
        kind,
        bytes,
        dtype,
        quantization,
        peers: [],
      };
      offer.peers.push(peer);
      offers.set(id + name, offer);
    }
  }
  return [...offers.values()].sort(
    (a, b) => b.peers.length - a.peers.length || a.id.localeCompare(b.id),
  );
}

/** The models that can be used here by name: this host's own, and else the network's. */
export class Library {
  private readonly manifests = new Recent<Promise<{ bytes: Buffer; manifest: Manifest }>>(
    MAX_LISTED,
  );

  constructor(
    readonly store: Store,
    private readonly network: Network,
    readonly supply: Supply,
  ) {}

  /** Gives a peer's model an entry here, or moves that to the model which now has the name. */
  private async borrow(name: string, signal: AbortSignal): Promise<void> {
    const { store, network } = this;
    const entry = store.has(name) ? store.entry(name) : undefined;
    if (entry) await unlessAborted(this.mendManifest(entry), signal);
    if (entry && (!entry.borrowed || entry.from_shard)) return;
    const named = (peers: OnlinePeer[]): Offer[] =>
      offersOf(peers).filter((offer) => offer.name === name || offer.id === name);
    let offers = named(network.online());
    if (!entry && offers.length === 0) {
      await unlessAborted(network.contacted(), signal);
      offers = named(await network.survey());
    }
    const [offer] = offers;
    if (!offer || offers.some(({ id }) => id === entry?.id)) return;
    const { bytes } = await unlessAborted(this.manifestOf(offer), signal);
    const unpin = await store.pin([offer.id]);
    try {
      await store.blobs.write([bytes]);
      store.noteFetched([offer.id]);
      // Asked for by its id, it must not take the name of a model that is here.
      const isTaken = store.entries().some((one) => one.name === offer.name && !one.borrowed);
      store.put({
        name: isTaken ? offer.id : offer.name,
        id: offer.id,
        private: false,
        kept: entry?.kept ?? false,
        added_at: new Date().toISOString(),
        borrowed: true,
      });
    } finally {
      unpin();
    }
    if (entry) await store.sweep();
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
    return this.manifests.set(id, known);
  }
}
