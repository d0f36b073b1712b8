import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import net from 'node:net';
import type { KeyPair } from '@hyperswarm/secret-stream';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import { formatAddress, type Address } from '../../../shared/settings.ts';
import { onAbort } from '../../../shared/waiting.ts';
import { Connection, peerFailed } from './connection.ts';
import type { Membership } from '../members/membership.ts';
import { HELLO, LINK_VERSION } from '../methods.ts';

const CONNECT_TIMEOUT_MS = 5_000;
const HELLO_TIMEOUT_MS = 10_000;
const MAX_CONNECTIONS = 256;

/** Two connections to one member. Weights have their own, so that tokens never queue behind them. */
export interface Link {
  readonly peerId: string;
  readonly control: Connection;
  readonly bulk: Connection;
}

function refused(message: string): StagecoachError {
  return new StagecoachError(
    'invite_refused',
    message,
    'Ask a member of that network for a new invite, and join with it.',
  );
}

/** Makes authenticated links, by dialling and by listening. */
export class Links {
  private readonly server = net.createServer({ noDelay: true }, (socket) => this.accept(socket));
  private readonly connections = new Set<Connection>();
  /** Control connections whose bulk twin has yet to say hello. */
  private readonly halves = new Map<string, Connection>();

  /** `onLink` must set up its handlers at once: the peer's first request may be on its way. */
  constructor(
    private readonly keyPair: KeyPair,
    private readonly membership: Membership,
    private readonly onLink: (link: Link) => void,
  ) {
    this.server.maxConnections = MAX_CONNECTIONS;
  }

  async listen({ host, port }: Address): Promise<Address> {
    await once(this.server.listen(port, host), 'listening');
    return { host, port: (this.server.address() as net.AddressInfo).port };
  }

  async dial(address: Address, signal: AbortSignal): Promise<Link> {
    const link = randomUUID();
    const control = await this.greet(address, link, 'control', signal);
    try {
      const bulk = await this.greet(address, link, 'bulk', signal);
      if (bulk.peerId === control.peerId) return this.join(control, bulk);
      bulk.close();
      throw peerFailed(`Two different hosts answer at ${formatAddress(address)}.`);
    } catch (error) {
      control.close();
      throw error;
    }
  }

  close(): void {
    this.server.close();
    for (const connection of this.connections) connection.close();
  }

  private secure(socket: net.Socket, isDialler: boolean): Connection {
    const connection = new Connection(socket, isDialler, this.keyPair);
    this.connections.add(connection);
    onAbort(connection.ended, () => this.connections.delete(connection));
    return connection;
  }

  private async greet(
    address: Address,
    link: string,
    purpose: 'control' | 'bulk',
    signal: AbortSignal,
  ): Promise<Connection> {
    const where = formatAddress(address);
    const socket = net.connect({ ...address, noDelay: true, signal, timeout: CONNECT_TIMEOUT_MS });
    socket.once('timeout', () => socket.destroy(new Error('no answer came')));
    await once(socket, 'connect').catch((error: unknown) => {
      const remedy = 'Check that the host runs, and that its firewall lets that port through.';
      throw new StagecoachError(
        'peer_failed',
        `${where} can't be reached: ${messageOf(error)}.`,
        remedy,
      );
    });
    socket.setTimeout(0);
    const connection = this.secure(socket, true);
    try {
      if (!(await connection.stream.opened)) {
        throw new StagecoachError(
          'peer_failed',
          `What answers at ${where} is no Stagecoach peer port.`,
          "Use the host's peer address, not its HTTP one.",
        );
      }
      if (connection.stream.remotePublicKey.equals(this.keyPair.publicKey)) {
        const remedy = 'Dial another host. If its home is a copy of this one, give it a new home.';
        throw new StagecoachError(
          'peer_failed',
          `The host at ${where} has this host's own identity.`,
          remedy,
        );
      }
      const { handshakeHash } = connection.stream;
      const hello = {
        version: LINK_VERSION,
        link,
        purpose,
        proof: this.membership.proof(handshakeHash, 'dialler'),
      };
      const { proof } = await connection.request(HELLO, hello);
      if (this.membership.admits(connection.peerId, handshakeHash, 'listener', proof))
        return connection;
      throw refused(`The host at ${where} is not in this network.`);
    } catch (error) {
      connection.close();
      throw error;
    }
  }

  private accept(socket: net.Socket): void {
    const connection = this.secure(socket, false);
    const deadline = setTimeout(() => connection.close(), HELLO_TIMEOUT_MS);
    onAbort(connection.ended, () => clearTimeout(deadline));
    let wasGreeted = false;
    connection.handle(HELLO, ({ version, link, purpose, proof }) => {
      const { peerId, stream } = connection;
      if (wasGreeted || !this.membership.admits(peerId, stream.handshakeHash, 'dialler', proof)) {
        throw refused(
          'The host refused this invite: it is for another network, or is out of date.',
        );
      }
      wasGreeted = true;
      if (version !== LINK_VERSION) {
        const message = `One host speaks link version ${version}, the other ${LINK_VERSION}.`;
        throw new StagecoachError('peer_failed', message, 'Update Stagecoach on both PCs.');
      }
      const key = `${peerId}/${link}`;
      const control = this.halves.get(key);
      if (purpose === 'control') {
        this.halves.set(key, connection);
        onAbort(connection.ended, () => this.halves.delete(key));
      } else if (control) {
        this.halves.delete(key);
        this.join(control, connection);
      } else {
        throw peerFailed('A bulk connection came without its control connection.');
      }
      clearTimeout(deadline);
      return { proof: this.membership.proof(stream.handshakeHash, 'listener') };
    });
  }

  private join(control: Connection, bulk: Connection): Link {
    onAbort(control.ended, () => bulk.close());
    onAbort(bulk.ended, () => control.close());
    const link = { peerId: control.peerId, control, bulk };
    this.onLink(link);
    return link;
  }
}
