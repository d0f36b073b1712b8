import type { Work } from '../../shared/lending.ts';
import type { PeerStatus } from '../../shared/status.ts';
import { ignore, onAbort, settlesWithin } from '../../shared/waiting.ts';
import type { Link } from './links/links.ts';
import type { Membership } from './members/membership.ts';
import { ADVERT, type Advert } from './methods.ts';
import type { WorkBook } from './loans/work-book.ts';

const ADVERT_INTERVAL_MS = 2_000;
const ADVERT_WAIT_MS = 1_000;

export interface OnlinePeer {
  readonly id: string;
  readonly link: Link;
  readonly advert: Advert;
  readonly rttMs: number;
  /** Books work that it has done for this host. */
  readonly countUsed: (work: Work) => void;
}

/** The members that have a link now, and what they last said of themselves. */
export class Peers {
  /** Two hosts that dial each other have two links. Either serves, so neither is closed. */
  private readonly links = new Map<Link, OnlinePeer | undefined>();

  private readonly asking = new Map<Link, Promise<void>>();

  constructor(
    private readonly membership: Membership,
    private readonly work: WorkBook,
    private readonly log: (line: string) => void,
  ) {}

  add(link: Link): void {
    this.links.set(link, undefined);
    const timer = setInterval(() => void this.ask(link), ADVERT_INTERVAL_MS);
    onAbort(link.control.ended, () => {
      clearInterval(timer);
      const wasOnline = this.links.get(link);
      this.links.delete(link);
      if (wasOnline && !this.isLinked(link.peerId))
        this.log(`Peer ${wasOnline.advert.name} is offline.`);
    });
  }

  isLinked(id: string): boolean {
    return [...this.links.keys()].some(({ peerId }) => peerId === id);
  }

  nameOf(id: string): string {
    return this.membership.members.find((member) => member.id === id)?.name ?? id;
  }

  online(): OnlinePeer[] {
    const byId = new Map(
      [...this.links.values()].flatMap((peer) => (peer ? [[peer.id, peer] as const] : [])),
    );
    return [...byId.values()];
  }

  /** Fetches fresh adverts. A peer that is slow to answer keeps its last one. */
  async refresh(): Promise<void> {
    await settlesWithin(
      Promise.all([...this.links.keys()].map((link) => this.ask(link))),
      ADVERT_WAIT_MS,
    );
  }

  status(): PeerStatus[] {
    const online = this.online();
    return this.membership.members.map(({ id, name }) => {
      const peer = online.find((candidate) => candidate.id === id);
      return {
        id,
        name,
        state: peer ? 'online' : this.isLinked(id) ? 'joining' : 'offline',
        rtt_ms: peer ? Math.round(peer.rttMs * 100) / 100 : null,
        contributing: peer?.advert.contributing ?? false,
        free_bytes: peer?.advert.free_bytes ?? 0,
        devices: peer?.advert.devices ?? [],
      };
    });
  }

  /** Fetches a link's advert. Callers share a request that is under way: a burst would cut the link. */
  ask(link: Link): Promise<void> {
    const asking =
      this.asking.get(link) ??
      this.fetchAdvert(link)
        .catch(ignore)
        .finally(() => this.asking.delete(link));
    this.asking.set(link, asking);
    return asking;
  }

  private async fetchAdvert(link: Link): Promise<void> {
    const startMs = performance.now();
    const advert = await link.control.request(ADVERT, {});
    if (!this.links.has(link)) return;
    if (!this.online().some(({ id }) => id === link.peerId))
      this.log(`Peer ${advert.name} is online.`);
    this.links.set(link, {
      id: link.peerId,
      link,
      advert,
      rttMs: performance.now() - startMs,
      countUsed: (work) => this.work.count(link.peerId, 'used', work),
    });
    this.membership.rename(link.peerId, advert.name);
  }
}
