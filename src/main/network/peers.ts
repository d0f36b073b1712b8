import type { StagecoachError } from '../../shared/errors.ts';
import type { Work } from '../../shared/lending.ts';
import type { PeerStatus, SharedModel } from '../../shared/network.ts';
import { onAbort } from '../../shared/waiting.ts';
import { hashSchema } from '../models/manifest.ts';
import type { Store } from '../models/store.ts';
import type { AdvertBook } from './adverts/advert-book.ts';
import { estimatePingMs, gistOf, shortId, type Advert } from './adverts/advert.ts';
import type { Link } from './links/links.ts';
import type { WorkBook } from './loans/work-book.ts';
import type { Membership } from './members/membership.ts';
import type { Standing } from './members/standing.ts';
import { peerFailed } from './peer-errors.ts';

const UNKNOWN_PING_MS = 50;
/** A link that has been silent for this long counts as dead: keep-alives come far more often. */
const HEARD_MS = 2_000;

/** A member that runs now, and that this host can reach as far as it knows. */
export interface OnlinePeer {
  readonly id: string;
  readonly advert: Advert;
  readonly rttMs: number;
  readonly isRelayed: boolean;
  readonly isBanned: boolean;
  readonly isDropped: boolean;
  /** The link to the peer. It is dialled now if there is none. */
  readonly link: () => Promise<Link>;
  /** Records work that the peer has done for this host. */
  readonly countUsed: (work: Work) => void;
  readonly blame: (fault: StagecoachError) => void;
}

export interface PeersParts {
  readonly ownId: string;
  readonly membership: Membership;
  readonly book: AdvertBook;
  readonly standing: Standing;
  readonly work: WorkBook;
  readonly dial: (id: string) => Promise<Link>;
  readonly isUnreachable: (id: string) => boolean;
  readonly isRelayed: (link: Link) => boolean;
  readonly onNews: () => void;
  readonly log: (line: string) => void;
}

/** What this host knows of the other members: their links, their adverts and their pings. */
export class Peers {
  /** The oldest link comes first. Two hosts that dial each other have two links for a while. */
  readonly links = new Set<Link>();
  /** The last advert of each linked member. Unlike a gossiped one, it lasts as long as the link. */
  private readonly heard = new Map<string, Advert>();
  private readonly pingsMs = new Map<string, number>();

  constructor(private readonly parts: PeersParts) {}

  add(link: Link): void {
    this.links.add(link);
    // A peer that dials again has given up its silent link. Closing it frees its leases' memory.
    for (const { peerId, control } of this.links)
      if (peerId === link.peerId && control.silentMs >= HEARD_MS) control.close();
    onAbort(link.control.ended, () => {
      const name = this.heard.get(link.peerId)?.name;
      if (!this.forget(link) || this.linkTo(link.peerId)) return;
      this.parts.book.doubt(link.peerId);
      if (name !== undefined) this.parts.log(`Peer ${name} is offline.`);
    });
  }

  /** Call this before closing a link that isn't needed, so that its peer still counts as online. */
  forget(link: Link): boolean {
    const wasKnown = this.links.delete(link);
    if (!this.linkTo(link.peerId)) this.heard.delete(link.peerId);
    return wasKnown;
  }

  /** If there are two links, both hosts use the one that the lower id dialled, and the other idles. */
  linkTo(id: string): Link | undefined {
    const links = [...this.links].filter(({ peerId }) => peerId === id);
    const isPreferred = ({ control }: Link): boolean =>
      control.stream.isInitiator === this.parts.ownId < id && control.silentMs < HEARD_MS;
    return links.findLast(isPreferred) ?? links.at(-1);
  }

  /** A member's link, which is made now if there is none. */
  async reach(id: string): Promise<Link> {
    const link = this.linkTo(id);
    if (link) return link;
    if (this.parts.membership.member(id)) return this.parts.dial(id);
    throw peerFailed('That host is no member, as far as this one knows.');
  }

  hear(id: string, advert: Advert): void {
    const known = this.heard.get(id);
    if (!known || gistOf(known) !== gistOf(advert)) this.parts.onNews();
    if (!this.linkTo(id)) return;
    if (!this.heard.has(id)) this.parts.log(`Peer ${advert.name} is online.`);
    this.heard.set(id, advert);
  }

  /** Delays only ever lengthen a ping, so a lower one counts at once and a higher one gradually. */
  notePing(id: string, pingMs: number): void {
    const lastMs = this.pingsMs.get(id) ?? pingMs;
    this.pingsMs.set(id, Math.min(pingMs, 0.8 * lastMs + 0.2 * pingMs));
  }

  /** The pings of the linked members, in milliseconds, by short id. */
  pings(): Map<string, number> {
    const linked = [...this.pingsMs].filter(([id]) => this.heard.has(id));
    return new Map(linked.map(([id, pingMs]) => [shortId(id), Math.round(pingMs * 100) / 100]));
  }

  /** The advert of every member that is believed to run. */
  adverts(): Map<string, Advert> {
    const all = [...new Map([...this.parts.book.live(), ...this.heard])];
    return new Map(all.filter(([, { state }]) => state !== 'offline'));
  }

  online(): OnlinePeer[] {
    const { ownId, standing, work, isUnreachable, isRelayed } = this.parts;
    const pings = this.pings();
    return [...this.adverts()].flatMap(([id, advert]) => {
      const link = this.linkTo(id);
      const ban = standing.banOf(id);
      if (!link && isUnreachable(id)) return [];
      return {
        id,
        advert,
        rttMs: this.pingsMs.get(id) ?? estimatePingMs(advert, ownId, pings) ?? UNKNOWN_PING_MS,
        isRelayed: link ? isRelayed(link) : advert.is_relayed,
        isBanned: ban !== undefined,
        isDropped: ban?.isDrop ?? false,
        link: () => this.reach(id),
        countUsed: (used: Work) => work.count(id, 'used', used),
        blame: (fault: StagecoachError) => this.blame(id, fault),
      };
    });
  }

  status(): PeerStatus[] {
    const { membership, standing, isRelayed } = this.parts;
    const adverts = this.adverts();
    const pings = this.pings();
    return membership.members.map(({ id, name }) => {
      const [advert, link] = [adverts.get(id), this.linkTo(id)];
      return {
        id,
        name,
        state: advert?.state ?? (link && !this.heard.has(id) ? 'joining' : 'offline'),
        version: advert?.version ?? null,
        link: link ? (isRelayed(link) ? 'relayed' : 'direct') : null,
        rtt_ms: pings.get(shortId(id)) ?? null,
        contributing: advert?.contributing ?? false,
        free_bytes: advert?.free_bytes ?? 0,
        devices: advert?.devices.map((device) => ({ type: device.type, name: device.name })) ?? [],
        ...standing.status(id),
      };
    });
  }

  private blame(id: string, fault: StagecoachError): void {
    // If no link at all is alive, this PC may have been cut off, so the peer is not blamed.
    if ([...this.links].some(({ control }) => control.silentMs < HEARD_MS))
      this.parts.standing.blame(id, fault.message);
  }
}

/** A model that members share under one name, with the members that have it. */
export type Offer = Omit<SharedModel, 'hosts' | 'approved' | 'name_taken_by'> & {
  readonly peers: OnlinePeer[];
};

/** The models that members have added and share, sorted by how many members have them. */
export function offersOf(peers: readonly OnlinePeer[]): Offer[] {
  const offers = new Map<string, Offer>();
  for (const peer of peers) {
    for (const { id, name, is_added: isAdded, ...facts } of peer.advert.models) {
      // A model whose name is another model's id could be used in place of that model.
      if (!isAdded || (name !== id && hashSchema.safeParse(name).success)) continue;
      const { kind, tasks, bytes, dtype, quantization, base } = facts;
      const model = { id, name, kind, tasks, bytes, dtype, quantization, base };
      const offer = offers.get(id + name) ?? { ...model, peers: [] };
      offer.peers.push(peer);
      offers.set(id + name, offer);
    }
  }
  return [...offers.values()].sort(
    (a, b) => b.peers.length - a.peers.length || a.id.localeCompare(b.id),
  );
}

/** Whether another model has an offer's name on this host, and if so whether it is our own. */
export function holderOfName(
  store: Store,
  { id, name }: Pick<Offer, 'id' | 'name'>,
): SharedModel['name_taken_by'] {
  const entry = store.entries().find((one) => one.name === name);
  if (!entry || entry.id === id) return null;
  return entry.borrowed && !entry.from_shard ? 'borrowed' : 'own';
}
