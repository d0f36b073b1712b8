import SecretStream, { type KeyPair } from '@hyperswarm/secret-stream';
import { StagecoachError } from '../../shared/errors.ts';
import type { NetworkStatus, PeerStatus } from '../../shared/network.ts';
import { formatAddress } from '../../shared/settings.ts';
import { unlessAborted, ignore, settlesWithin } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { Discovery } from './discovery.ts';
import { holderOfName, offersOf } from './library.ts';
import { Firewall, systemPowerShell, type PeerPorts } from './links/firewall.ts';
import { reachableAt } from './links/interfaces.ts';
import { DEFAULT_PEER_PORT } from './links/tcp.ts';
import { decodeInvite, encodeInvite, isSameNetwork, type Invite } from './members/invite.ts';
import { Membership, type Member } from './members/membership.ts';
import { Standing } from './members/standing.ts';
import { Mesh, type MeshParts } from './mesh.ts';
import type { OnlinePeer } from './peers.ts';

const MAX_INVITE_RELAYS = 2;
const FAREWELL_MS = 1_000;
/** A member that takes longer hears of a removal from the others. */
const ROSTER_WAIT_MS = 3_000;

/** A command that needs no peers opens no connection, and one that does only dials out. */
export type Reach = 'none' | 'dial' | 'listen';

export function keyPairOf(home: Home): KeyPair {
  return SecretStream.keyPair(Buffer.from(home.identity().key_seed, 'hex'));
}

/** This host's identity, and its way into and out of a network. */
export class Network {
  /** Hears that this host has entered a network, or left it. */
  onChange: (() => Promise<void>) | undefined;
  readonly standing: Standing;
  private readonly firewall: Firewall;
  private keyPair: KeyPair;
  private mesh: Mesh | undefined;

  constructor(
    readonly home: Home,
    private readonly reach: Reach,
    private readonly parts: Omit<MeshParts, 'keyPair' | 'standing'>,
  ) {
    this.keyPair = keyPairOf(home);
    this.standing = new Standing(home, Date.now);
    const powerShell = process.platform === 'win32' ? systemPowerShell : undefined;
    this.firewall = new Firewall(powerShell, home.folder);
  }

  get id(): string {
    return this.keyPair.publicKey.toString('hex');
  }

  get isMember(): boolean {
    return this.mesh !== undefined;
  }

  async start(): Promise<void> {
    const membership = Membership.load(this.home, this.id);
    if (membership) await this.enter(membership);
    // A rule that is too wide outlasts the network for which it was made.
    else if (this.reach === 'listen') this.lookAtFirewall().catch(ignore);
  }

  async create(way: Partial<Pick<Invite, 'discovery' | 'bootstrap'>> = {}): Promise<string> {
    this.refuseSecondNetwork();
    const settings = this.parts.settings();
    const { discovery = settings.discovery ?? 'lan', bootstrap = settings.bootstrap } = way;
    await this.enterOrUndo(Membership.found(this.home, this.id, { discovery, bootstrap }));
    return this.invite();
  }

  invite(): string {
    const { membership, address, discovery } = this.currentMesh();
    const settings = this.parts.settings();
    const { peer_host: host, peer_port: port } = settings;
    const { ownRelay, relays = membership.invite.relays } = discovery?.internet ?? {};
    const way = Discovery.wayOf(settings, membership.invite);
    return encodeInvite({
      ...membership.invite,
      // That this host looks for nobody is no reason for others not to.
      ...(way.discovery === 'off' ? {} : way),
      addresses: reachableAt(address ?? { host, port: port ?? DEFAULT_PEER_PORT }),
      relays: [...(ownRelay ? [ownRelay] : []), ...relays].slice(0, MAX_INVITE_RELAYS),
    });
  }

  /** Resolves with how many peers are online. Hosts that can't be reached yet are tried later. */
  async join(text: string, signal?: AbortSignal): Promise<number> {
    const invite = decodeInvite(text);
    const current = this.mesh;
    if (current && isSameNetwork(current.membership.invite, invite)) {
      const isLater = invite.epoch > current.membership.invite.epoch;
      current.membership.renew(invite);
      await this.redial();
      await unlessAborted(current.contacted, signal);
      // A later invite is worth trying again, at members that have heard of its epoch.
      if (!isLater) this.throwIfRefused(current);
    } else {
      this.refuseSecondNetwork();
      const mesh = await this.enterOrUndo(Membership.join(this.home, this.id, invite));
      try {
        await unlessAborted(mesh.contacted, signal);
        this.throwIfRefused(mesh);
      } catch (error) {
        await this.leave();
        throw error;
      }
    }
    return this.online().length;
  }

  async leave(): Promise<void> {
    const { membership, hasTwin } = this.currentMesh();
    await this.close();
    membership.leave();
    if (hasTwin) this.home.renewKey();
    this.keyPair = keyPairOf(this.home);
    await this.onChange?.();
  }

  /** Voids every invite too, or the member could come back under another key. */
  async remove(peer: string): Promise<Member> {
    // Or the roster would leave out those who joined while this host was away.
    await this.contacted();
    const mesh = this.currentMesh();
    const { membership } = mesh;
    if (membership.invite.founder !== this.id) {
      const founder = membership.member(membership.invite.founder)?.name ?? 'that PC';
      throw new StagecoachError(
        'forbidden',
        'Only the founder can remove a member.',
        `Do it on ${founder}.`,
      );
    }
    const member = this.memberNamed(peer);
    membership.remove(member.id, this.keyPair);
    // A host that runs for one command is gone right after it.
    await settlesWithin(mesh.spreadRoster(), ROSTER_WAIT_MS);
    return member;
  }

  /** By its name, its id, or the start of that. */
  memberNamed(peer: string): Member {
    const { members } = this.currentMesh().membership;
    const matches = members.filter(
      ({ id, name }) => name === peer || (peer.length >= 4 && id.startsWith(peer)),
    );
    const [member] = matches;
    if (member && matches.length === 1) return member;
    const known = (member ? matches : members).map(
      ({ id, name }) => `"${name}" (${id.slice(0, 12)})`,
    );
    throw new StagecoachError(
      'not_found',
      member ? `Several members are called "${peer}".` : `There is no member "${peer}".`,
      known.length > 0 ? `Give the id of one of: ${known.join(', ')}.` : 'No other PC has joined.',
    );
  }

  async openFirewall(): Promise<void> {
    await this.firewall.open(await this.peerPorts());
  }

  /** Follows a change of the means to find members. */
  async redial(): Promise<void> {
    if (this.reach === 'none') return;
    await this.mesh?.search();
    if (this.parts.settings().peer.length > 0) await this.contacted();
  }

  /** Resolves when a host that has just started has found the members that run, if there are any. */
  async contacted(): Promise<void> {
    await this.mesh?.contacted;
  }

  online(): OnlinePeer[] {
    return this.mesh?.peers.online() ?? [];
  }

  /** The same, with the adverts of those that have a link fetched afresh. */
  async survey(): Promise<OnlinePeer[]> {
    await this.mesh?.gossip.refresh();
    return this.online();
  }

  peers(): PeerStatus[] {
    return this.mesh?.peers.status() ?? [];
  }

  status(): NetworkStatus | null {
    if (!this.mesh) return null;
    const { membership, address, discovery } = this.mesh;
    const { store, lender, settings } = this.parts;
    const [online, approved] = [this.online(), lender.approved()];
    return {
      is_founder: membership.invite.founder === this.id,
      discovery: Discovery.wayOf(settings(), membership.invite).discovery,
      address: address ? formatAddress(address) : null,
      is_relay: Boolean(discovery?.internet?.ownRelay),
      firewall: this.firewall.state,
      problems: this.mesh.problems(),
      models: offersOf(online).map(({ peers, ...model }) => ({
        ...model,
        hosts: peers.map(({ advert }) => advert.name),
        approved: approved?.includes(model.id) ?? true,
        name_taken_by: holderOfName(store, model),
      })),
      layer_maps: lender.layerMaps(online),
    };
  }

  async close(): Promise<void> {
    const { mesh } = this;
    const { lender } = this.parts;
    this.mesh = undefined;
    const told = mesh?.farewell().catch(ignore);
    const reclaimed = lender.endAll('left');
    // While the links are still there, so that requesters hear why, and carry on elsewhere.
    await settlesWithin(Promise.all([told, reclaimed]), FAREWELL_MS);
    await Promise.all([mesh?.close(), reclaimed]);
    lender.work.save();
  }

  private async enter(membership: Membership): Promise<Mesh> {
    const { keyPair, standing } = this;
    const mesh = new Mesh(membership, { ...this.parts, keyPair, standing });
    this.mesh = mesh;
    await this.onChange?.();
    if (this.reach === 'listen') await mesh.listen();
    await this.redial();
    if (this.reach === 'listen') this.lookAtFirewall().catch(ignore);
    return mesh;
  }

  /** Those at which this host listens, or else would. */
  private async peerPorts(): Promise<PeerPorts> {
    const tcp = this.mesh?.address?.port ?? this.parts.settings().peer_port ?? DEFAULT_PEER_PORT;
    return { tcp, udp: (await this.mesh?.discovery?.internet?.udpPort()) ?? tcp };
  }

  private async lookAtFirewall(): Promise<void> {
    if ((await this.firewall.look(await this.peerPorts())) !== 'too_wide') return;
    const remedy = this.isMember
      ? 'Replace it under Network, or with "stagecoach network firewall".'
      : 'This PC is in no network, so delete the inbound rule "Stagecoach" in Windows Defender Firewall.';
    this.home.notices.add(
      `A rule that Stagecoach once added to Windows Firewall opens every port. ${remedy}`,
    );
  }

  private throwIfRefused(mesh: Mesh): void {
    const refusal = mesh.problems().find(({ code }) => code === 'invite_refused');
    if (refusal && this.online().length === 0) throw StagecoachError.fromBody(refusal);
  }

  private async enterOrUndo(membership: Membership): Promise<Mesh> {
    try {
      return await this.enter(membership);
    } catch (error) {
      await this.leave();
      throw error;
    }
  }

  private currentMesh(): Mesh {
    if (this.mesh) return this.mesh;
    throw new StagecoachError(
      'no_network',
      'This host is in no network.',
      'Create one, or join one with an invite.',
    );
  }

  private refuseSecondNetwork(): void {
    if (!this.mesh) return;
    throw new StagecoachError(
      'already_in_network',
      'This host is in a network already.',
      'Use "network invite" to invite others to it, or "network leave" first.',
    );
  }
}
