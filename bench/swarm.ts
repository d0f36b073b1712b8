// Hosts on a made-up clock, without sockets. Adverts, the choice of links and plans are the real code's.
import { createHash } from 'node:crypto';
import SecretStream from '@hyperswarm/secret-stream';
import {
  AdvertBook,
  GOSSIP_INTERVAL_MS,
  type Packet,
} from '../src/main/network/adverts/advert-book.ts';
import {
  ADVERT_LIMITS,
  estimatePingMs,
  shortId,
  type Advert,
} from '../src/main/network/adverts/advert.ts';
import { neighboursOf, surplusLinks } from '../src/main/network/links/topology.ts';
import type { Lender } from '../src/main/placement/plan/peer-capacity.ts';
import { at } from '../src/shared/lists.ts';
import { pack } from '../src/shared/packing.ts';
import { randomAdvert, type LanguageModel, type Random } from './made-up-hosts.ts';

/** A message's id and method, its encryption, and TCP and IP. */
const ENVELOPE_BYTES = 100;
const MEMBER_BYTES = 95;
/** The mean times that a host stays, stays away, and lends or doesn't. */
const MEAN_S = { online: 600, offline: 60, lending: 300 };
const WIDEST_PING_MS = 60;

export interface SimulatedHost {
  readonly id: string;
  readonly place: readonly [number, number];
  readonly links: Map<SimulatedHost, { isOwn: boolean; madeAtMs: number }>;
  advert: Advert;
  /** Undefined while it is offline. */
  book?: AdvertBook;
  /** Sent and received. */
  bytes: number;
  mostLinks: number;
}

export class Swarm {
  readonly hosts: SimulatedHost[];
  private readonly keys = new Map<string, ReturnType<typeof SecretStream.keyPair>>();
  private nowMs = 1e12;
  private turn = 0;

  constructor(
    size: number,
    model: LanguageModel,
    private readonly random: Random,
  ) {
    this.hosts = Array.from({ length: size }, (_, index) => {
      const keyPair = SecretStream.keyPair(createHash('sha256').update(String(index)).digest());
      const id = keyPair.publicKey.toString('hex');
      this.keys.set(id, keyPair);
      const advert = randomAdvert(random, model);
      return { id, place: [random(), random()], links: new Map(), advert, bytes: 0, mostLinks: 0 };
    });
  }

  get online(): SimulatedHost[] {
    return this.hosts.filter(({ book }) => book);
  }

  /** One interval of gossip, after hosts have come, gone without a word, and changed their minds. */
  tick(): void {
    const happens = (meanS: number): boolean => this.random() < GOSSIP_INTERVAL_MS / 1000 / meanS;
    this.nowMs += GOSSIP_INTERVAL_MS;
    this.turn += 1;
    for (const host of this.hosts) {
      if (!host.book && happens(this.turn < 30 ? 5 : MEAN_S.offline)) this.start(host);
      else if (host.book && happens(MEAN_S.online)) this.kill(host);
      if (happens(MEAN_S.lending))
        host.advert = { ...host.advert, contributing: !host.advert.contributing };
      if (host.book) this.tend(host, host.book);
    }
  }

  /** What a host has to plan with. */
  viewOf(host: SimulatedHost): Lender[] {
    const pings = new Map(this.pingsOf(host));
    return [...(host.book?.live() ?? [])].map(([id, advert]) => ({
      id,
      advert,
      rttMs: pings.get(shortId(id)) ?? estimatePingMs(advert, host.id, pings) ?? WIDEST_PING_MS,
      isRelayed: false,
    }));
  }

  private start(host: SimulatedHost): void {
    const keyPair = this.keys.get(host.id);
    const { online } = this;
    host.book = keyPair && new AdvertBook(keyPair, () => this.nowMs);
    if (online.length > 0) this.link(host, at(online, Math.floor(this.random() * online.length)));
  }

  private kill(host: SimulatedHost): void {
    host.book = undefined;
    for (const other of host.links.keys()) {
      other.book?.doubt(host.id);
      this.unlink(host, other);
    }
  }

  private tend(host: SimulatedHost, book: AdvertBook): void {
    const linked = [...host.links.keys()];
    const news = book.publish({
      ...host.advert,
      pings: this.pingsOf(host).slice(0, ADVERT_LIMITS.pings),
    });
    for (const other of news ? linked : []) this.tell(host, other, news ? [news] : []);
    const asked = book.whomToAsk(linked);
    if (asked) this.pull(host, asked);
    const wanted = new Set(neighboursOf(host.id, book.live().keys()));
    for (const other of this.hosts) {
      if (!wanted.has(other.id) || host.links.has(other)) continue;
      if (other.book) this.link(host, other);
      else book.doubt(other.id);
    }
    this.shed(host);
  }

  private shed(host: SimulatedHost): void {
    const wanted = new Set(neighboursOf(host.id, host.book?.live().keys() ?? []));
    const facts = [...host.links].map(([other, { isOwn, madeAtMs }]) => ({
      ...{ other, isOwn },
      peerId: other.id,
      unusedMs: this.nowMs - madeAtMs,
    }));
    for (const { other } of surplusLinks(host.id, facts, wanted)) this.unlink(host, other);
  }

  private link(host: SimulatedHost, other: SimulatedHost): void {
    for (const [one, two] of [
      [host, other],
      [other, host],
    ] as const) {
      this.shed(one);
      one.links.set(two, { isOwn: one === host, madeAtMs: this.nowMs });
      one.mostLinks = Math.max(one.mostLinks, one.links.size);
      // Only a host that joins has not heard of all the members.
      const membersBytes = host.links.size <= 1 ? MEMBER_BYTES * this.hosts.length : 0;
      this.count(one, two, membersBytes + pack(one.advert).length + 4 * ENVELOPE_BYTES);
      this.pull(one, two);
    }
  }

  private unlink(host: SimulatedHost, other: SimulatedHost): void {
    host.links.delete(other);
    other.links.delete(host);
  }

  private pull(host: SimulatedHost, other: SimulatedHost): void {
    const digest = host.book?.digest() ?? new Uint8Array();
    this.count(host, other, digest.length);
    this.tell(other, host, other.book?.newerThan(digest) ?? []);
  }

  private tell(from: SimulatedHost, to: SimulatedHost, packets: Packet[]): void {
    this.count(from, to, pack(packets).length + ENVELOPE_BYTES);
    to.book?.accept(packets);
  }

  private count(from: SimulatedHost, to: SimulatedHost, bytes: number): void {
    for (const host of [from, to]) host.bytes += bytes + ENVELOPE_BYTES;
  }

  private pingsOf({ place: [x, y], links }: SimulatedHost): [string, number][] {
    return [...links.keys()]
      .map(({ id, place }): [string, number] => [
        shortId(id),
        1 + (WIDEST_PING_MS * Math.hypot(x - place[0], y - place[1])) / 2,
      ])
      .sort((a, b) => a[1] - b[1]);
  }
}
