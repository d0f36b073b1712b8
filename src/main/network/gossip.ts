import type { z } from 'zod';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import type { AdvertBook } from './adverts/advert-book.ts';
import type { Advert } from './adverts/advert.ts';
import type { Link } from './links/links.ts';
import type { Epoch, Membership } from './members/membership.ts';
import type { Signed } from './members/signing.ts';
import { ADVERT, BYE, GOSSIP, MEMBERS } from './methods.ts';
import type { Peers } from './peers.ts';

const ADVERT_WAIT_MS = 1_000;

export interface GossipParts {
  readonly membership: Membership;
  readonly book: AdvertBook;
  readonly peers: Peers;
  readonly advert: () => Advert;
  /** Sets up the link's other handlers. */
  readonly onReady: (link: Link) => void;
}

/** Exchanges the list of members and their adverts with the hosts that this one has links to. */
export class Gossip {
  private readonly asking = new Map<Link, Promise<void>>();
  private readonly pulling = new Set<Link>();

  constructor(private readonly parts: GossipParts) {}

  /** Sets up a new link. The listener waits for the dialler's first request before it asks any. */
  attend(link: Link): void {
    let isReady = false;
    const begin = (): void => {
      isReady = true;
      this.answer(link);
      this.parts.onReady(link);
      this.parts.peers.add(link);
    };
    if (link.control.stream.isInitiator) begin();
    link.control.handle(MEMBERS, ({ roster, digest }) => {
      const { membership } = this.parts;
      membership.adopt(roster);
      if (!isReady) {
        begin();
        this.introduce(link).catch(ignore);
      }
      const isNews = digest !== membership.digest && membership.member(link.peerId);
      const members = isNews ? membership.members.map(({ id, name }) => ({ id, name })) : [];
      return { ...this.epochFor(link), members };
    });
  }

  async introduce(link: Link): Promise<void> {
    await this.exchangeMembers(link);
    await Promise.all([this.ask(link), this.pull(link)]);
  }

  async exchangeMembers(link: Link): Promise<void> {
    const { membership } = this.parts;
    const request = { ...this.epochFor(link), digest: membership.digest };
    const { roster, members, ...epoch } = await link.control.request(MEMBERS, request);
    membership.adopt(roster);
    if (membership.isCurrent(epoch) && membership.member(link.peerId))
      membership.enrol(members.map((member) => ({ ...member, addresses: [] })));
  }

  /** Sends this host's advert to all links if it has changed, and asks one link for others' adverts. */
  tick(): void {
    const links = [...this.parts.peers.links];
    void this.publish();
    const link = this.parts.book.whomToAsk(links);
    if (link) void this.pull(link);
  }

  /** Throws at once if no advert can be made. The promise that it returns never rejects. */
  publish(): Promise<unknown> {
    const { book, peers, membership, advert } = this.parts;
    const packet = book.publish(advert());
    if (!packet) return Promise.resolve();
    const news = { ...membership.epoch, adverts: [packet] };
    return Promise.allSettled([...peers.links].map(({ control }) => control.request(GOSSIP, news)));
  }

  /** Fetches each linked peer's advert afresh. For a peer that is slow, the last one stays. */
  async refresh(): Promise<void> {
    const asked = [...this.parts.peers.links].map((link) => this.ask(link));
    await settlesWithin(Promise.all(asked), ADVERT_WAIT_MS);
  }

  async dismiss(link: Link): Promise<void> {
    this.parts.peers.forget(link);
    await link.control.request(BYE, {}).catch(ignore);
    link.control.close();
  }

  private answer(link: Link): void {
    const { book, peers, membership, advert } = this.parts;
    link.control.handle(ADVERT, advert);
    link.control.handle(BYE, () => (peers.forget(link), {}));
    link.control.handle(GOSSIP, ({ digest, ...news }) => {
      this.hearAdverts(news);
      const adverts = digest && membership.isCurrent(news) ? book.newerThan(digest) : [];
      return { ...membership.epoch, adverts };
    });
  }

  /** Fetches one advert. Callers share a running request, since peers limit the request rate. */
  private ask(link: Link): Promise<void> {
    const { peers, membership } = this.parts;
    const fetchAdvert = async (): Promise<void> => {
      const startMs = performance.now();
      const advert = await link.control.request(ADVERT, {});
      peers.notePing(link.peerId, performance.now() - startMs);
      peers.hear(link.peerId, advert);
      membership.update([{ id: link.peerId, name: advert.name, addresses: advert.addresses }]);
    };
    const asking =
      this.asking.get(link) ??
      fetchAdvert()
        .catch(ignore)
        .finally(() => this.asking.delete(link));
    this.asking.set(link, asking);
    return asking;
  }

  private async pull(link: Link): Promise<void> {
    const { book, peers, membership } = this.parts;
    if (this.pulling.has(link)) return;
    this.pulling.add(link);
    try {
      const request = { ...membership.epoch, adverts: [], digest: book.digest() };
      const startMs = performance.now();
      const reply = await link.control.request(GOSSIP, request);
      peers.notePing(link.peerId, performance.now() - startMs);
      this.hearAdverts(reply);
      if (!membership.isCurrent(reply)) await this.exchangeMembers(link);
    } catch {
      // If the peer has gone, the connection notices its silence and closes.
    } finally {
      this.pulling.delete(link);
    }
  }

  /** Adverts from a host of another epoch are ignored: it may still list a removed member. */
  private hearAdverts({ adverts, ...epoch }: z.infer<typeof GOSSIP.reply>): void {
    const { book, peers, membership } = this.parts;
    const news = membership.isCurrent(epoch) ? book.accept(adverts) : [];
    if (news.length === 0) return;
    const members = news.map(({ id, advert: { name, addresses } }) => ({ id, name, addresses }));
    membership.enrol(members);
    membership.update(members);
    for (const { id, advert } of news) peers.hear(id, advert);
  }

  private epochFor({ peerId }: Link): Epoch & { roster: Signed | undefined } {
    const { membership } = this.parts;
    // Only members get the roster, which holds the secret. This peer may just have been removed.
    return {
      ...membership.epoch,
      roster: membership.member(peerId) && membership.roster,
    };
  }
}
