import { randomUUID } from 'node:crypto';
import type SecretStream from '@hyperswarm/secret-stream';
import type { z } from 'zod';
import { codeOf } from '../../../shared/errors.ts';
import { KIB } from '../../../shared/sizes.ts';
import { onAbort } from '../../../shared/waiting.ts';
import type { Membership } from '../members/membership.ts';
import { HELLO, LINK_VERSION } from '../methods.ts';
import { errorOfCode, PeerError, peerFailed } from '../peer-errors.ts';
import { Connection } from './connection.ts';

// Limits on strangers, which are connections that have not yet proven their membership.
const MAX_STRANGERS = 64;
const HELLO_TIMEOUT_MS = 10_000;
const MAX_HELLO_BYTES = 128 * KIB;
/** A link has two connections, and a member may dial all of this host's addresses at once. */
const MAX_CONNECTIONS_OF_MEMBER = 32;

/** Two connections to one member. Weights go over `bulk`, so that tokens never queue behind them. */
export interface Link {
  readonly peerId: string;
  readonly control: Connection;
  readonly bulk: Connection;
  /** When it last served a lease or a transfer, or else when it was made. */
  usedAtMs: number;
}

/** One way to a host: a TCP address, or its key on the DHT. */
export interface Way {
  readonly where: string;
  /** Resolves once the stream's handshake is done. */
  readonly open: (signal: AbortSignal) => Promise<SecretStream>;
}

export interface LinksParts {
  readonly ownId: string;
  readonly membership: Membership;
  /** Must set up its handlers at once: the peer's first request may be on its way. */
  readonly onLink: (link: Link) => void;
  /** Called when another running host turns out to have this host's key. */
  readonly onDuplicate: () => void;
}

/** Turns encrypted streams into links between members. */
export class Links {
  /** Sent in each hello, to tell a dial to ourselves from one to a copy of our home folder. */
  private readonly instance = randomUUID();
  private readonly connections = new Set<Connection>();
  private readonly admitted = new Set<Connection>();
  /** The connections that have yet to prove their membership, the oldest first. */
  private readonly strangers = new Set<Connection>();
  /** Control connections whose bulk connection has yet to say hello. */
  private readonly halves = new Map<string, Connection>();

  constructor(private readonly parts: LinksParts) {}

  async dial(way: Way, signal: AbortSignal): Promise<Link> {
    const link = randomUUID();
    const control = await this.greet(way, link, 'control', signal);
    try {
      const bulk = await this.greet(way, link, 'bulk', signal);
      if (bulk.peerId === control.peerId) return this.join(control, bulk);
      bulk.close();
      throw peerFailed(`Two different hosts answer at ${way.where}.`);
    } catch (error) {
      control.close();
      throw error;
    }
  }

  accept(stream: SecretStream): void {
    const connection = this.track(stream);
    const { strangers } = this;
    strangers.add(connection);
    if (strangers.size > MAX_STRANGERS) [...strangers][0]?.close();
    const deadline = setTimeout(() => connection.close(), HELLO_TIMEOUT_MS);
    let heardBytes = 0;
    const count = ({ length }: Uint8Array): void => {
      if ((heardBytes += length) > MAX_HELLO_BYTES) connection.close();
    };
    stream.rawStream.on('data', count);
    const stopWatching = (): void => {
      clearTimeout(deadline);
      strangers.delete(connection);
      stream.rawStream.off('data', count);
    };
    onAbort(connection.ended, stopWatching);
    let wasGreeted = false;
    connection.handle(HELLO, (hello) => {
      if (wasGreeted) throw peerFailed('A connection said hello twice.');
      wasGreeted = true;
      const reply = this.answer(connection, hello);
      stopWatching();
      this.admitted.add(connection);
      return reply;
    });
  }

  /** Closes the connections of hosts that have been removed since they were admitted. */
  closeUnless(isMember: (id: string) => boolean): void {
    for (const connection of this.admitted) if (!isMember(connection.peerId)) connection.close();
  }

  close(): void {
    for (const connection of this.connections) connection.close();
  }

  private track(stream: SecretStream): Connection {
    const connection = new Connection(stream);
    this.connections.add(connection);
    onAbort(connection.ended, () => {
      this.connections.delete(connection);
      this.admitted.delete(connection);
    });
    return connection;
  }

  private async greet(
    { where, open }: Way,
    link: string,
    purpose: 'control' | 'bulk',
    signal: AbortSignal,
  ): Promise<Connection> {
    const { membership, onDuplicate } = this.parts;
    const connection = this.track(await open(signal));
    const { peerId, stream } = connection;
    const stopListening = onAbort(signal, () => connection.close());
    try {
      const { roster, ...proofs } = await connection.request(HELLO, {
        version: LINK_VERSION,
        link,
        purpose,
        instance: this.instance,
        ...membership.proofs(stream.handshakeHash, 'dialler'),
        // The member may have been offline when the epoch changed, so it gets the roster.
        roster: membership.member(peerId) && membership.roster,
      });
      membership.adopt(roster);
      if (!membership.admits(peerId, stream.handshakeHash, 'listener', proofs))
        throw errorOfCode('invite_refused', `The host at ${where} is not in this network.`);
      this.admitted.add(connection);
      return connection;
    } catch (error) {
      if (codeOf(error) === 'duplicate_identity' && peerId === this.parts.ownId) onDuplicate();
      connection.close();
      throw error;
    } finally {
      stopListening();
    }
  }

  private answer(
    connection: Connection,
    { version, link, purpose, instance, roster, ...proofs }: z.infer<typeof HELLO.request>,
  ): z.input<typeof HELLO.reply> {
    const { membership, ownId, onDuplicate } = this.parts;
    const { peerId, stream } = connection;
    if (peerId === ownId && instance === this.instance) throw errorOfCode('own_address');
    if (peerId === ownId) {
      onDuplicate();
      throw errorOfCode('duplicate_identity');
    }
    membership.adopt(roster);
    if (!membership.admits(peerId, stream.handshakeHash, 'dialler', proofs))
      throw errorOfCode('invite_refused');
    if (version !== LINK_VERSION) throw new PeerError('link_version', version, LINK_VERSION);
    const held = [...this.admitted].filter((other) => other.peerId === peerId);
    if (held.length >= MAX_CONNECTIONS_OF_MEMBER)
      throw new PeerError('connection_limit', held.length);
    const key = `${peerId}/${link}`;
    const control = this.halves.get(key);
    if (purpose === 'control') {
      this.halves.set(key, connection);
      const deadline = setTimeout(() => this.halves.has(key) && connection.close(), 60_000);
      onAbort(connection.ended, () => {
        clearTimeout(deadline);
        this.halves.delete(key);
      });
    } else if (control) {
      this.halves.delete(key);
      this.join(control, connection);
    } else {
      throw peerFailed('A bulk connection came without its control connection.');
    }
    return { ...membership.proofs(stream.handshakeHash, 'listener'), roster: membership.roster };
  }

  private join(control: Connection, bulk: Connection): Link {
    control.ended.throwIfAborted();
    bulk.relax();
    onAbort(control.ended, () => bulk.close());
    onAbort(bulk.ended, () => control.close());
    const link = { peerId: control.peerId, control, bulk, usedAtMs: performance.now() };
    this.parts.onLink(link);
    return link;
  }
}
