import type { KeyPair } from '@hyperswarm/secret-stream';
import type { StagecoachError } from '../../shared/errors.ts';
import type { NetworkStatus } from '../../shared/network.ts';
import { parseAddress, type Settings } from '../../shared/settings.ts';
import { ADVERT_LIMITS, shortId, type Advert } from './adverts/advert.ts';
import type { Discovery } from './discovery.ts';
import type { Dialler, Target } from './links/dialler.ts';
import { isFitToDial, lanAddresses } from './links/interfaces.ts';
import { tcpWay } from './links/tcp.ts';
import { NEIGHBOURS, neighboursOf } from './links/topology.ts';
import type { Membership } from './members/membership.ts';
import type { Peers } from './peers.ts';

// A candidate is an address or a member that may be running, although no advert says so.
/** How many candidates a host dials at each tick while it has no link at all. */
const CANDIDATES_WHILE_ALONE = 8;
/** A host with enough links dials a candidate only this often, in case the network has split. */
const CANDIDATE_GAP_MS = 15_000;
/** How long a member is left out of plans after a dial to it has failed. */
const UNREACHABLE_MS = 60_000;

export interface FinderParts {
  readonly keyPair: KeyPair;
  readonly ownId: string;
  readonly membership: Membership;
  readonly peers: Peers;
  readonly dialler: Dialler;
  readonly settings: () => Settings;
  readonly discovery: () => Discovery | undefined;
}

/** Decides whom to dial, and by which ways. */
export class Finder {
  private candidateAtMs = -Infinity;

  constructor(private readonly parts: FinderParts) {}

  /** The members to keep a link with: this host's neighbours, and those that can't dial it. */
  wanted(): Set<string> {
    const { ownId, peers } = this.parts;
    const adverts = peers.adverts();
    const running = [...adverts.keys()];
    const reachable = running.filter((id) => peers.linkTo(id) ?? !this.isUnreachable(id));
    const callers = running.filter((id) => adverts.get(id)?.wants.includes(shortId(ownId)));
    const neighbours = [...neighboursOf(ownId, running), ...neighboursOf(ownId, reachable)];
    return new Set([...neighbours, ...callers.slice(0, NEIGHBOURS)]);
  }

  /** The short ids of running members that can't be dialled. The advert asks them to dial us. */
  wants(): string[] {
    const failing = [...this.parts.peers.adverts().keys()].filter((id) => this.problemOf(id));
    return failing.slice(0, ADVERT_LIMITS.wants).map(shortId);
  }

  isUnreachable(id: string): boolean {
    const { problem, dueAtMs = 0 } = this.parts.dialler.historyOf(id) ?? {};
    return problem !== undefined && performance.now() < dueAtMs + UNREACHABLE_MS;
  }

  dialDue(wanted: ReadonlySet<string>): void {
    const { peers, dialler } = this.parts;
    const adverts = peers.adverts();
    const unlinked = [...wanted].filter((id) => !peers.linkTo(id));
    dialler.dialDue([...this.typed(adverts), ...unlinked.map((id) => this.member(id))]);
    const { size: links } = peers.links;
    if (links >= NEIGHBOURS && performance.now() - this.candidateAtMs < CANDIDATE_GAP_MS) return;
    this.candidateAtMs = performance.now();
    const candidates = [...this.invited(), ...this.found(adverts), ...this.absent(adverts)];
    dialler.dialDue(candidates, links === 0 ? CANDIDATES_WHILE_ALONE : 1);
  }

  member(id: string): Target {
    const { keyPair, membership, dialler, settings, discovery } = this.parts;
    const label = membership.member(id)?.name ?? shortId(id);
    const ways: Target['ways'] = () => {
      // An address from the `peer` setting may be the only one that works, as with a forwarded port.
      const typed = settings().peer.filter((address) => dialler.historyOf(address)?.peerId === id);
      const addresses = new Set([...typed, ...this.advertised(id)]);
      const overDht = discovery()?.internet?.way(id, label);
      return [...addresses].map((address) => tcpWay(address, keyPair)).concat(overDht ?? []);
    };
    return { key: id, id, label, ways };
  }

  problems(): NetworkStatus['problems'] {
    const { peers } = this.parts;
    const adverts = peers.adverts();
    const unlinked = [...adverts.keys()].filter((id) => !peers.linkTo(id));
    // A member that is switched off is not reported. A member that answers with an error is.
    const answering = this.absent(adverts).filter(
      ({ key }) => this.problemOf(key)?.code !== 'peer_failed',
    );
    return [...this.typed(adverts), ...this.invited(), ...this.found(adverts), ...answering]
      .concat(unlinked.map((id) => this.member(id)))
      .flatMap(({ key, label }) => {
        const problem = this.problemOf(key);
        const isTyped = this.parts.settings().peer.includes(key);
        if (!problem || (problem.code === 'own_address' && !isTyped)) return [];
        return { address: label, ...problem.toBody() };
      });
  }

  private advertised(id: string): string[] {
    const { membership, settings } = this.parts;
    const { peer_host: own, peer: typed } = settings();
    const given = [...typed, ...membership.invite.addresses].map(
      (one) => parseAddress(one)?.host ?? '',
    );
    const familiar = [own, ...lanAddresses(own), ...given];
    return membership.member(id)?.addresses.filter((one) => isFitToDial(one, familiar)) ?? [];
  }

  private problemOf(key: string): StagecoachError | undefined {
    return this.parts.dialler.historyOf(key)?.problem;
  }

  /** Makes targets of addresses, except those that belong to a member that is known to run. */
  private unknown(addresses: readonly string[], adverts: Map<string, Advert>): Target[] {
    const { dialler, peers, keyPair } = this.parts;
    return addresses
      .filter((address) => {
        const id = dialler.historyOf(address)?.peerId ?? '';
        return !adverts.has(id) && !peers.linkTo(id);
      })
      .map((address) => ({ key: address, label: address, ways: () => [tcpWay(address, keyPair)] }));
  }

  private typed(adverts: Map<string, Advert>): Target[] {
    return this.unknown(this.parts.settings().peer, adverts);
  }

  private invited(): Target[] {
    const { keyPair, membership, peers, discovery } = this.parts;
    const { addresses } = membership.invite;
    const isOff = (discovery()?.mode ?? 'off') === 'off';
    if (isOff || peers.links.size > 0 || addresses.length === 0) return [];
    const ways: Target['ways'] = () => addresses.map((address) => tcpWay(address, keyPair));
    return [{ key: `invite ${addresses.join()}`, label: addresses.join(', '), ways }];
  }

  private found(adverts: Map<string, Advert>): Target[] {
    const known = new Set([...adverts.values()].flatMap(({ addresses }) => addresses));
    const found = this.parts.discovery()?.lan?.found ?? [];
    const others = found.filter((address) => !known.has(address));
    return this.unknown(others, adverts);
  }

  /** The members, and the keys on the DHT, that are not known to run. */
  private absent(adverts: Map<string, Advert>): Target[] {
    const { ownId, membership, peers, discovery } = this.parts;
    const internet = discovery()?.internet;
    const { members, invite } = membership;
    const stored = members.filter(({ addresses }) => internet ?? addresses.length > 0);
    const ids = new Set([
      ...(internet ? [...internet.found, invite.founder] : []),
      ...stored.map(({ id }) => id),
    ]);
    return [...ids]
      .filter((id) => id !== ownId && !adverts.has(id) && !peers.linkTo(id))
      .map((id) => this.member(id));
  }
}
