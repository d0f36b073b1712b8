import type { KeyPair } from '@hyperswarm/secret-stream';
import { codeOf, messageOf, StagecoachError } from '../../shared/errors.ts';
import { parseAddress, type Address, type Settings } from '../../shared/settings.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import type { Store } from '../models/store.ts';
import { VERSION } from '../programs/installation.ts';
import { Dialler } from './links/dialler.ts';
import type { Lender } from './loans/lender.ts';
import { Links, type Link } from './links/links.ts';
import type { Membership } from './members/membership.ts';
import { ADVERT } from './methods.ts';
import { Peers } from './peers.ts';
import { serveBlobs } from './files/transfer.ts';
import { UploadLimit } from './files/upload-limit.ts';

export const DEFAULT_PEER_PORT = 7879;
const FIRST_TRY_WAIT_MS = 3_000;

export interface MeshParts {
  readonly keyPair: KeyPair;
  readonly store: Store;
  readonly lender: Lender;
  readonly settings: () => Settings;
  readonly hostName: () => string;
  readonly log: (line: string) => void;
}

/** This host's live connections within one network. */
export class Mesh {
  readonly peers: Peers;
  readonly dialler: Dialler;
  address: Address | undefined;
  private readonly links: Links;
  private readonly upload: UploadLimit;

  constructor(
    readonly membership: Membership,
    private readonly parts: MeshParts,
  ) {
    const { keyPair, lender, settings, log } = parts;
    this.upload = new UploadLimit(() => settings().lend_upload);
    this.peers = new Peers(membership, lender.work, log);
    this.links = new Links(keyPair, membership, (link) => this.attend(link));
    this.dialler = new Dialler({
      dial: (address, signal) => this.dial(address, signal),
      isLinked: (id) => this.peers.isLinked(id),
      log,
    });
  }

  async listen(): Promise<void> {
    const { peer_host: host, peer_port: port } = this.parts.settings();
    try {
      this.address = await this.links
        .listen({ host, port: port ?? DEFAULT_PEER_PORT })
        .catch((error: unknown) => {
          // A second host on one PC takes any free port, unless it was told which.
          if (port === null && codeOf(error) === 'EADDRINUSE')
            return this.links.listen({ host, port: 0 });
          throw error;
        });
    } catch (error) {
      const message = `Links can't be accepted on ${host}: ${messageOf(error)}.`;
      throw new StagecoachError(
        'address_unavailable',
        message,
        'Choose another --peer-host or --peer-port.',
      );
    }
  }

  /** Dials the addresses that the settings and the invite give now, and waits briefly for them. */
  async dialAll(): Promise<void> {
    const { peer, discovery } = this.parts.settings();
    const { invite } = this.membership;
    const fromInvite = (discovery ?? invite.discovery) === 'off' ? [] : invite.addresses;
    this.dialler.setAddresses([...peer, ...fromInvite]);
    await settlesWithin(this.dialler.triedAll(), FIRST_TRY_WAIT_MS);
  }

  close(): void {
    this.dialler.setAddresses([]);
    this.links.close();
  }

  private async dial(text: string, signal: AbortSignal): Promise<string> {
    const address = parseAddress(text);
    if (!address)
      throw new StagecoachError('invalid_setting', `"${text}" is not HOST:PORT.`, 'Correct it.');
    const link = await this.links.dial(address, signal);
    await this.peers.ask(link);
    return link.peerId;
  }

  private attend(link: Link): void {
    const { store, lender, hostName } = this.parts;
    let wasAsked = false;
    link.control.handle(ADVERT, () => {
      // The dialler asks first, which shows that it is ready to be asked.
      if (!wasAsked && !link.control.stream.isInitiator) void this.peers.ask(link);
      wasAsked = true;
      return { name: hostName(), version: VERSION, ...lender.offer() };
    });
    serveBlobs(link.bulk, store, this.upload);
    lender.attend(link, () => this.peers.nameOf(link.peerId));
    this.peers.add(link);
  }
}
