import type net from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import type { KeyPair } from '@hyperswarm/secret-stream';
import { messageOf } from '../../shared/errors.ts';
import type { NetworkStatus } from '../../shared/network.ts';
import type { Address, Settings } from '../../shared/settings.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import type { Speeds } from '../machine/speeds.ts';
import type { Manifest } from '../models/manifest.ts';
import type { Store } from '../models/store.ts';
import { VERSION } from '../programs/installation.ts';
import { AdvertBook, GOSSIP_INTERVAL_MS } from './adverts/advert-book.ts';
import { ADVERT_LIMITS, type Advert } from './adverts/advert.ts';
import { Discovery } from './discovery.ts';
import { Holdings } from './files/holdings.ts';
import { serveFiles } from './files/serve.ts';
import { UploadLimit } from './files/upload-limit.ts';
import { Finder } from './finder.ts';
import { Gossip } from './gossip.ts';
import { Dialler } from './links/dialler.ts';
import { reachableAt } from './links/interfaces.ts';
import { Links, type Link } from './links/links.ts';
import { listenOnTcp } from './links/tcp.ts';
import { surplusLinks } from './links/topology.ts';
import { Forwarding } from './loans/forwarding.ts';
import type { Lender } from './loans/lender.ts';
import type { Membership } from './members/membership.ts';
import type { Standing } from './members/standing.ts';
import { errorOfCode } from './peer-errors.ts';
import { Peers } from './peers.ts';

/** How long a host that has just started looks for members, before it does without them. */
const SEARCH_MS = { off: 0, lan: 2_000, internet: 10_000 };
const SLOWEST_DIAL_MS = 4_000;
const SEARCH_POLL_MS = 50;

export interface MeshParts {
  readonly keyPair: KeyPair;
  readonly store: Store;
  readonly lender: Lender;
  readonly standing: Standing;
  readonly speeds: Speeds;
  readonly settings: () => Settings;
  readonly tasksOf: (manifest: Manifest) => string[];
  readonly hostName: () => string;
  readonly isMetered: () => Promise<boolean>;
  readonly onNews: () => void;
  readonly log: (line: string) => void;
}

/** This host's live connections within one network. */
export class Mesh {
  readonly peers: Peers;
  readonly gossip: Gossip;
  address: Address | undefined;
  discovery: Discovery | undefined;
  /** Resolves once the members that run have been found, or there seem to be none. */
  contacted: Promise<void> = Promise.resolve();
  private readonly ownId: string;
  private readonly book: AdvertBook;
  private readonly links: Links;
  private readonly dialler: Dialler;
  private readonly finder: Finder;
  private readonly holdings: Holdings;
  private readonly upload: UploadLimit;
  private readonly changes = new SerialQueue();
  private server: net.Server | undefined;
  /** The same as `address`, but always with an IP address, even if the settings give a name. */
  private bound: Address | undefined;
  private timer: NodeJS.Timeout | undefined;
  private state: Advert['state'] = 'joining';
  private isMetered = false;
  private logged = new Set<string>();

  constructor(
    readonly membership: Membership,
    private readonly parts: MeshParts,
  ) {
    const { keyPair, store, lender, standing, settings, onNews, log } = parts;
    this.ownId = keyPair.publicKey.toString('hex');
    this.book = new AdvertBook(keyPair, Date.now);
    this.holdings = new Holdings(store, parts.tasksOf);
    this.upload = new UploadLimit(() => settings().lend_upload);
    this.dialler = new Dialler(async (way, signal) => {
      const link = await this.links.dial(way, signal);
      await this.gossip.introduce(link);
      return link;
    });
    const { ownId, book, upload, dialler } = this;
    const peers = new Peers({
      ...{ ownId, membership, book, standing, onNews, log },
      work: lender.work,
      dial: (id) => dialler.dial(this.finder.member(id)),
      isUnreachable: (id) => this.finder.isUnreachable(id),
      isRelayed: (link) => this.isRelayed(link),
    });
    const forwarding = new Forwarding(ownId, (id) => peers.reach(id));
    this.gossip = new Gossip({
      ...{ membership, book, peers },
      advert: () => this.advert(),
      onReady: (link) => {
        this.closeSurplusLinks();
        serveFiles(link, store, upload);
        lender.attend(link, forwarding, () => membership.member(link.peerId)?.name ?? link.peerId);
      },
    });
    this.links = new Links({
      ...{ ownId, membership },
      onLink: (link) => this.gossip.attend(link),
      onDuplicate: () => book.noteTwin(),
    });
    this.finder = new Finder({
      ...{ keyPair, ownId, membership, peers, dialler, settings },
      discovery: () => this.discovery,
    });
    this.peers = peers;
    membership.onEpoch = () => this.followEpoch();
    membership.onRival = (rival) => membership.reconcile(rival, keyPair);
  }

  get hasTwin(): boolean {
    return this.book.hasTwin;
  }

  async listen(): Promise<void> {
    const settings = this.parts.settings();
    this.server = await listenOnTcp(settings, this.parts.keyPair, (stream) =>
      this.links.accept(stream),
    );
    const { address: host, port } = this.server.address() as net.AddressInfo;
    this.address = { host: settings.peer_host, port };
    this.bound = { host, port };
  }

  /** Looks for members by the means that the settings and the invite give now. */
  async search(): Promise<void> {
    await this.changes.run(() => this.followSettings());
    if (this.state === 'offline') return;
    this.dialler.reset();
    this.timer ??= setInterval(() => this.tick(), GOSSIP_INTERVAL_MS);
    this.contacted = this.firstContact().catch(ignore);
  }

  problems(): NetworkStatus['problems'] {
    const duplicate = this.hasTwin ? errorOfCode('duplicate_identity') : undefined;
    const own = [duplicate, this.discovery?.internet?.problem];
    return [
      ...own.flatMap((problem) => (problem ? { address: 'this PC', ...problem.toBody() } : [])),
      ...this.finder.problems().filter(({ code }) => code !== 'duplicate_identity'),
    ];
  }

  /** Resolves when the members that have a link know this host's roster, or have failed to answer. */
  async spreadRoster(): Promise<void> {
    await Promise.allSettled(
      [...this.peers.links].map((link) => this.gossip.exchangeMembers(link)),
    );
  }

  /** Tells the links that this host is going. */
  async farewell(): Promise<void> {
    this.state = 'offline';
    clearInterval(this.timer);
    await this.gossip.publish();
  }

  async close(): Promise<void> {
    this.dialler.close();
    this.server?.close();
    this.links.close();
    await this.changes.run(() => this.discovery?.close());
  }

  private async followSettings(): Promise<void> {
    const { membership, discovery: old } = this;
    const settings = this.parts.settings();
    const { discovery: mode, bootstrap } = Discovery.methodOf(settings, membership.invite);
    const isUnchanged = old?.mode === mode && old.bootstrap.join() === bootstrap.join();
    if (this.state === 'offline' || isUnchanged) return;
    this.discovery = undefined;
    await old?.close();
    this.discovery = await Discovery.start(settings, membership.invite, {
      keyPair: this.parts.keyPair,
      port: this.address?.port,
      accept: (stream) => this.links.accept(stream),
      isMember: (id) => membership.member(id) !== undefined,
      upload: this.upload,
      relays: () => {
        const run = [...this.peers.adverts().values()].flatMap(({ relay }) => relay ?? []);
        return run.length > 0 ? run : membership.invite.relays;
      },
    });
  }

  private async firstContact(): Promise<void> {
    const { membership, peers, dialler } = this;
    const isFirst = membership.members.length === 0 && membership.invite.founder === this.ownId;
    const searchMs = isFirst ? 0 : SEARCH_MS[this.discovery?.mode ?? 'off'];
    this.tick();
    for (let waitedMs = 0; this.state !== 'offline'; waitedMs += SEARCH_POLL_MS) {
      this.finder.dialDue(this.finder.wanted());
      const linked = new Set([...peers.links].map(({ peerId }) => peerId));
      const hasAll = linked.size > 0 && [...this.finder.wanted()].every((id) => linked.has(id));
      const isDone = !dialler.isBusy && (linked.size > 0 || waitedMs >= searchMs);
      const isOverdue = waitedMs > Math.max(searchMs, SLOWEST_DIAL_MS);
      if ((hasAll && peers.adverts().size > 0) || isDone || isOverdue) break;
      await sleep(SEARCH_POLL_MS);
    }
    if (this.state !== 'joining') return;
    this.state = 'online';
    await this.gossip.publish();
  }

  private tick(): void {
    const { peers, finder, gossip, parts } = this;
    try {
      const mayRelay = parts.settings().relay && !this.isMetered && !this.upload.isZero;
      if (this.discovery?.internet) parts.isMetered().then((is) => (this.isMetered = is), ignore);
      if (this.discovery?.tick(peers.links.size === 0, mayRelay)) this.dialler.reset();
      gossip.tick();
      finder.dialDue(finder.wanted());
      this.closeSurplusLinks();
      this.logNew(
        this.problems().map((one) => `No link to ${one.address}. ${one.message} ${one.remedy}`),
      );
    } catch (error) {
      // Listing the interfaces can fail while they change.
      this.logNew([`The network could not be tended: ${messageOf(error)}.`]);
    }
  }

  private closeSurplusLinks(): void {
    const facts = [...this.peers.links].map((link) => ({
      link,
      peerId: link.peerId,
      isOwn: link.control.stream.isInitiator,
      unusedMs: performance.now() - link.usedAtMs,
    }));
    for (const { link } of surplusLinks(this.ownId, facts, this.finder.wanted()))
      void this.gossip.dismiss(link);
  }

  private logNew(lines: readonly string[]): void {
    for (const line of lines) if (!this.logged.has(line)) this.parts.log(line);
    this.logged = new Set(lines);
  }

  private followEpoch(): void {
    const isMember = (id: string): boolean => this.membership.member(id) !== undefined;
    this.book.keepOnly(isMember);
    this.links.closeUnless(isMember);
    void this.spreadRoster();
  }

  /** A direct link to a relay's host has the same address as a relayed one, so it is excepted. */
  private isRelayed({ peerId, control }: Link): boolean {
    const isRelayed = this.discovery?.internet?.isRelayed(control.stream) ?? false;
    return isRelayed && !this.peers.adverts().get(peerId)?.relay;
  }

  private advert(): Advert {
    const { lender, speeds, hostName } = this.parts;
    const { state, bound, peers } = this;
    const offer = lender.offer();
    return {
      ...offer,
      state,
      name: hostName(),
      version: VERSION,
      contributing: offer.contributing && state !== 'offline',
      models: this.holdings.list(),
      network_bytes_per_s: speeds.of('network'),
      addresses: bound ? reachableAt(bound) : [],
      is_relayed: [...peers.links].some((link) => this.isRelayed(link)),
      relay: this.discovery?.internet?.ownRelay ?? null,
      pings: [...peers.pings()].sort((a, b) => a[1] - b[1]).slice(0, ADVERT_LIMITS.pings),
      wants: this.finder.wants(),
    };
  }
}
