import os from 'node:os';
import SecretStream from '@hyperswarm/secret-stream';
import { StagecoachError } from '../../shared/errors.ts';
import { formatAddress, type Address } from '../../shared/settings.ts';
import type { NetworkStatus, PeerStatus } from '../../shared/status.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { decodeInvite, encodeInvite } from './members/invite.ts';
import { Membership } from './members/membership.ts';
import { DEFAULT_PEER_PORT, Mesh, type MeshParts } from './mesh.ts';
import type { OnlinePeer } from './peers.ts';

const MAX_INVITE_ADDRESSES = 8;
const FAREWELL_MS = 1_000;

/** A command that needs no peers opens no connection, and one that does only dials out. */
export type Reach = 'none' | 'dial' | 'listen';

/** The addresses at which other PCs may reach a listener. */
function reachableAt({ host, port }: Address): string[] {
  if (port === 0) return [];
  if (host !== '0.0.0.0' && host !== '::') return [formatAddress({ host, port })];
  const own = Object.values(os.networkInterfaces())
    .flatMap((addresses) => addresses ?? [])
    .filter(({ family, internal }) => family === 'IPv4' && !internal);
  return own
    .slice(0, MAX_INVITE_ADDRESSES)
    .map(({ address }) => formatAddress({ host: address, port }));
}

/** This host's identity, and its way into and out of a network. */
export class Network {
  readonly id: string;
  /** Hears that this host has entered a network, or left it. */
  onChange: (() => Promise<void>) | undefined;
  private readonly parts: MeshParts;
  private mesh: Mesh | undefined;

  constructor(
    private readonly home: Home,
    private readonly reach: Reach,
    parts: Omit<MeshParts, 'keyPair'>,
  ) {
    const keyPair = SecretStream.keyPair(Buffer.from(home.identity().key_seed, 'hex'));
    this.id = keyPair.publicKey.toString('hex');
    this.parts = { ...parts, keyPair };
  }

  get isMember(): boolean {
    return this.mesh !== undefined;
  }

  async start(): Promise<void> {
    const membership = Membership.load(this.home);
    if (membership) await this.enter(membership);
  }

  async create(): Promise<string> {
    this.refuseSecondNetwork();
    await this.enterOrUndo(
      Membership.found(this.home, this.id, this.parts.settings().discovery ?? 'lan'),
    );
    return this.invite();
  }

  invite(): string {
    const { membership, address } = this.currentMesh();
    const { peer_host: host, peer_port: port } = this.parts.settings();
    const addresses = reachableAt(address ?? { host, port: port ?? DEFAULT_PEER_PORT });
    return encodeInvite({ ...membership.invite, addresses });
  }

  /** Resolves with how many peers are online. Hosts that can't be reached yet are tried later. */
  async join(text: string): Promise<number> {
    const invite = decodeInvite(text);
    if (this.mesh?.membership.invite.secret === invite.secret) {
      if (invite.founder !== this.id) this.mesh.membership.useAddresses(invite.addresses);
      await this.redial();
    } else {
      this.refuseSecondNetwork();
      const { dialler, peers } = await this.enterOrUndo(Membership.join(this.home, invite));
      const refusal = dialler.problems().find(({ problem }) => problem.code === 'invite_refused');
      if (refusal && peers.online().length === 0) {
        await this.leave();
        throw refusal.problem;
      }
    }
    return this.currentMesh().peers.online().length;
  }

  async leave(): Promise<void> {
    this.currentMesh().membership.leave();
    await this.close();
    await this.onChange?.();
  }

  /** Follows a change of the addresses to dial. */
  async redial(): Promise<void> {
    if (this.reach !== 'none') await this.mesh?.dialAll();
  }

  /** The peers that lend now, as they describe themselves now. */
  async lenders(): Promise<OnlinePeer[]> {
    await this.mesh?.peers.refresh();
    return this.mesh?.peers.online().filter(({ advert }) => advert.contributing) ?? [];
  }

  peers(): PeerStatus[] {
    return this.mesh?.peers.status() ?? [];
  }

  status(): NetworkStatus | null {
    if (!this.mesh) return null;
    const { membership, address, dialler, peers } = this.mesh;
    return {
      is_founder: membership.invite.founder === this.id,
      address: address ? formatAddress(address) : null,
      problems: dialler
        .problems()
        .map(({ problem, ...where }) => ({ ...where, ...problem.toBody() })),
      layer_maps: this.parts.lender.layerMaps(peers.online()),
    };
  }

  async close(): Promise<void> {
    const { mesh } = this;
    const { lender } = this.parts;
    this.mesh = undefined;
    const reclaimed = lender.reclaim('The peer left.');
    // While the links are still there, so that requesters hear why, and carry on elsewhere.
    await settlesWithin(reclaimed, FAREWELL_MS);
    mesh?.close();
    await reclaimed;
    lender.work.save();
  }

  private async enter(membership: Membership): Promise<Mesh> {
    const mesh = new Mesh(membership, this.parts);
    this.mesh = mesh;
    await this.onChange?.();
    if (this.reach === 'listen') await mesh.listen();
    await this.redial();
    return mesh;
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
