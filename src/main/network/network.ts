import SecretStream, { type KeyPair } from '@hyperswarm/secret-stream';
import { StagecoachError } from '../../shared/errors.ts';
import type { NetworkStatus, PeerStatus } from '../../shared/network.ts';
import { formatAddress } from '../../shared/settings.ts';
import { ignore, settlesWithin, unlessAborted } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { Discovery } from './discovery.ts';
import { Firewall, systemPowerShell, type PeerPorts } from './links/firewall.ts';
import { reachableAt } from './links/interfaces.ts';
import { DEFAULT_PEER_PORT } from './links/tcp.ts';
import { decodeInvite, encodeInvite, isSameNetwork, type Invite } from './members/invite.ts';
import { Membership, type Member } from './members/membership.ts';
import { Standing } from './members/standing.ts';
import { Mesh, type MeshParts } from './mesh.ts';
import { holderOfName, offersOf, type OnlinePeer } from './peers.ts';

const MAX_INVITE_RELAYS = 2;
const FAREWELL_MS = 1_000;
/** How long a removal waits to tell each member. A slower member hears of it from the others. */
const ROSTER_WAIT_MS = 3_000;

/** How far a host connects. A command opens no connection or only dials; a server also listens. */
export type Reach = 'none' | 'dial' | 'listen';

export function keyPairOf(home: Home): KeyPair {
  return SecretStream.keyPair(Buffer.from(home.identity().key_seed, 'hex'));
}

/** This host's identity, and the operations that create, join and leave a network. */
export class Network {
  /** Called when this host has entered a network, or left it. */
  onChange: (() => Promise<void>) | undefined;
  /** Called when a member comes online, or when what it offers has changed. */
  onNews: () => void = ignore;
  readonly standing: Standing;
  private readonly firewall: Firewall;
  private keyPair: KeyPair;
  private mesh: Mesh | undefined;

  constructor(
    readonly home: Home,
    private readonly reach: Reach,
    private readonly parts: Omit<MeshParts, 'keyPair' | 'standing' | 'onNews'>,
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
    // Even without a network, a firewall rule that opens too much may be left from an earlier one.
    else if (this.reach === 'listen') this.lookAtFirewall().catch(ignore);
  }

  async create(method: Partial<Pick<Invite, 'discovery' | 'bootstrap'>> = {}): Promise<string> {
    this.refuseSecondNetwork();
    const settings = this.parts.settings();
    const { discovery = settings.discovery ?? 'lan', bootstrap = settings.bootstrap } = method;
    await this.enterOrUndo(Membership.found(this.home, this.id, { discovery, bootstrap }));
    return this.invite();
  }

  invite(): string {
    const { membership, address, discovery } = this.currentMesh();
    const settings = this.parts.settings();
    const { peer_host: host, peer_port: port } = settings;
    const { ownRelay, relays = membership.invite.relays } = discovery?.internet ?? {};
    const method = Discovery.methodOf(settings, membership.invite);
    return encodeInvite({
      ...membership.invite,
      // If discovery is off on this host, the invite still names the network's own method.
      ...(method.discovery === 'off' ? {} : method),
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
      // An invite of a later epoch may yet be accepted by members that know of that epoch.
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

  /** Removes a member. All invites become void, or the member could come back under another key. */
  async remove(peer: string): Promise<Member> {
    // Wait for the members first, or the roster would miss those who joined while we were away.
    await this.contacted();
    const mesh = this.currentMesh();
    const { membership } = mesh;
    if (membership.invite.founder !== this.id) {
      const founder = membership.member(membership.invite.founder)?.name ?? 'that PC';
      const message = 'Only the founder can remove a member.';
      throw new StagecoachError('forbidden', message, `Do it on ${founder}.`);
    }
    const member = this.memberNamed(peer);
    membership.remove(member.id, this.keyPair);
    // Wait until the members know, because a host that runs for one command exits right after.
    await settlesWithin(mesh.spreadRoster(), ROSTER_WAIT_MS);
    return member;
  }

  /** Finds a member by its name, its id, or the start of its id. */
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

  /** Looks for members again, as after a change of the discovery settings. */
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

  /** Like `online`, but it first fetches the adverts of the linked peers afresh. */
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
      discovery: Discovery.methodOf(settings(), membership.invite).discovery,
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
    const announced = mesh?.farewell().catch(ignore);
    const reclaimed = lender.endAll('left');
    // Loans end before the links close, so that requesters hear why and carry on elsewhere.
    await settlesWithin(Promise.all([announced, reclaimed]), FAREWELL_MS);
    await Promise.all([mesh?.close(), reclaimed]);
    lender.work.save();
  }

  private async enter(membership: Membership): Promise<Mesh> {
    const { keyPair, standing } = this;
    const onNews = (): void => this.onNews();
    const mesh = new Mesh(membership, { ...this.parts, keyPair, standing, onNews });
    this.mesh = mesh;
    await this.onChange?.();
    if (this.reach === 'listen') await mesh.listen();
    await this.redial();
    if (this.reach === 'listen') this.lookAtFirewall().catch(ignore);
    return mesh;
  }

  /** The ports on which this host listens for peers, or would listen if it were in a network. */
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
    const remedy = 'Create one, or join one with an invite.';
    throw new StagecoachError('no_network', 'This host is in no network.', remedy);
  }

  private refuseSecondNetwork(): void {
    if (!this.mesh) return;
    const remedy = 'Use "network invite" to invite others to it, or "network leave" first.';
    throw new StagecoachError('already_in_network', 'This host is in a network already.', remedy);
  }
}
