import type { StagecoachError } from '../../shared/errors.ts';
import type { Work } from '../../shared/lending.ts';
import type { PeerStatus } from '../../shared/network.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { AdvertBook } from './adverts/advert-book.ts';
import { estimatePingMs, shortId, type Advert } from './adverts/advert.ts';
import type { Link } from './links/links.ts';
import type { WorkBook } from './loans/work-book.ts';
import type { Membership } from './members/membership.ts';
import type { Standing } from './members/standing.ts';
import { peerFailed } from './peer-errors.ts';

const UNKNOWN_PING_MS = 50;
/** A live link is never silent for this long. */
const HEARD_MS = 2_000;

/** A member that runs now, and that this host can reach as far as it knows. */
export interface OnlinePeer {
  readonly id: string;
  readonly advert: Advert;
  readonly rttMs: number;
  readonly isRelayed: boolean;
  readonly isBanned: boolean;
  readonly isDropped: boolean;
  /** Its link, which is made now if there is none. */
  readonly link: () => Promise<Link>;
  /** Books work that it has done for this host. */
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
  readonly log: (line: string) => void;
}

/** What this host knows of the other members: their links, their adverts and their pings. */
export class Peers {
  /** The oldest first. Two hosts that dial each other have two for a while. */
  readonly links = new Set<Link>();
  /** What linked members said last. Unlike gossip, it lasts as long as the link. */
  private readonly heard = new Map<string, Advert>();
  private readonly pingsMs = new Map<string, number>();

  constructor(private readonly parts: PeersParts) {}

  add(link: Link): void {
    this.links.add(link);
    // A peer that dials again has given the old link up, and with it the leases that hold memory here.
    for (const { peerId, control } of this.links)
      if (peerId === link.peerId && control.silentMs >= HEARD_MS) control.close();
    onAbort(link.control.ended, () => {
      const name = this.heard.get(link.peerId)?.name;
      if (!this.forget(link) || this.linkTo(link.peerId)) return;
      this.parts.book.doubt(link.peerId);
      if (name !== undefined) this.parts.log(`Peer ${name} is offline.`);
    });
  }

  /** Before a link is closed that isn't needed, so that its peer still counts as online. */
  forget(link: Link): boolean {
    const wasKnown = this.links.delete(link);
    if (!this.linkTo(link.peerId)) this.heard.delete(link.peerId);
    return wasKnown;
  }

  /** Of two, both hosts take the one that the lower id dialled, so that the other falls idle. */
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
    if (!this.linkTo(id)) return;
    if (!this.heard.has(id)) this.parts.log(`Peer ${advert.name} is online.`);
    this.heard.set(id, advert);
  }

  /** A reply can only be late, so a quicker one counts at once. */
  notePing(id: string, pingMs: number): void {
    const lastMs = this.pingsMs.get(id) ?? pingMs;
    this.pingsMs.set(id, Math.min(pingMs, 0.8 * lastMs + 0.2 * pingMs));
  }

  /** Those of the links, by short id. */
  pings(): Map<string, number> {
    const linked = [...this.pingsMs].filter(([id]) => this.heard.has(id));
    return new Map(linked.map(([id, pingMs]) => [shortId(id), Math.round(pingMs * 100) / 100]));
  }

  /** Of every member that is believed to run. */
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
    // With no link alive at all, it is as likely that this PC was cut off.
    if ([...this.links].some(({ control }) => control.silentMs < HEARD_MS))
      this.parts.standing.blame(id, fault.message);
  }
}
