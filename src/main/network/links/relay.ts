import { createHash, randomInt } from 'node:crypto';
import { EventEmitter } from 'node:events';
import SecretStream, { type KeyPair, type UdpSocket } from '@hyperswarm/secret-stream';
import blindRelay, { type StreamOptions } from 'blind-relay';
import type HyperDHT from 'hyperdht';
import { KIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { UploadLimit } from '../files/upload-limit.ts';
import { Mux } from './mux.ts';

// A UDX packet begins with 255, its version, its flags, its data's offset and the receiving stream's id.
const HEADER_BYTES = 20;
const MAGIC_AND_VERSION = 0xff01;
const FLAGS_OFFSET = 2;
const DESTROY_FLAG = 0b10000;
const ID_OFFSET = 4;
/** The queue always holds a sender's first burst, however low the upload limit is. */
const SHORTEST_QUEUE_BYTES = 32 * KIB;

/** The relay's end of one host's connection, with as much of a UDX stream as `blind-relay` uses. */
class RelayStream extends EventEmitter {
  private remote: { socket: UdpSocket; id: number; port: number; host: string } | undefined;
  private other: RelayStream | undefined;
  private readonly waiting: Buffer[] = [];
  private waitingBytes = 0;
  private readonly closing = new AbortController();

  constructor(
    readonly id: number,
    private readonly options: StreamOptions,
    private readonly upload: UploadLimit,
  ) {
    super();
  }

  relayTo(other: RelayStream): void {
    this.other = other;
  }

  connect(socket: UdpSocket, id: number, port: number, host: string): void {
    this.remote = { socket, id, port, host };
  }

  destroy(): void {
    if (this.closing.signal.aborted) return;
    this.closing.abort();
    this.emit('close');
  }

  receive(packet: Buffer, socket: UdpSocket, from: { port: number; host: string }): void {
    if (!this.remote) this.options.firewall(socket, from.port, from.host);
    this.other?.send(packet);
    if (packet.readUInt8(FLAGS_OFFSET) & DESTROY_FLAG) this.destroy();
  }

  /** Like a router, it drops what doesn't fit in a short queue. That makes the sender slow down. */
  private send(packet: Buffer): void {
    const { upload, waiting } = this;
    if (this.closing.signal.aborted) return;
    if (!upload.isSet) {
      this.transmit(packet);
      return;
    }
    if (this.waitingBytes > Math.max(2 * upload.pieceBytes, SHORTEST_QUEUE_BYTES)) return;
    this.waitingBytes += packet.length;
    if (waiting.push(packet) === 1) this.drain().catch(ignore);
  }

  private async drain(): Promise<void> {
    const { upload, waiting } = this;
    const { signal } = this.closing;
    while (waiting.length > 0 && !signal.aborted) {
      const { pieceBytes } = upload;
      let [count, bytes] = [0, 0];
      for (const { length } of waiting) {
        if (bytes >= pieceBytes) break;
        count += 1;
        bytes += length;
      }
      const mayGo = await upload.passPackets(bytes, signal).then(() => true, ignore);
      this.waitingBytes -= bytes;
      for (const packet of waiting.splice(0, count)) if (mayGo) this.transmit(packet);
    }
  }

  private transmit(packet: Buffer): void {
    if (!this.remote) return;
    const { socket, id, port, host } = this.remote;
    // The id is whatever number the host gave.
    packet.writeUInt32LE(id >>> 0, ID_OFFSET);
    socket.trySend(packet, port, host);
  }
}

/**
 * Passes on a relay's packets within the upload limit. UDX's own streams pass them on in native
 * code, where nothing can limit them. So we register no stream with UDX, which then hands us
 * the packets.
 */
class RelayStreams {
  private readonly streams = new Map<number, RelayStream>();
  private readonly listeners = new Map<UdpSocket, Parameters<UdpSocket['on']>[1]>();

  constructor(private readonly upload: UploadLimit) {}

  create(options: StreamOptions): RelayStream {
    const id = randomInt(2 ** 32);
    if (this.streams.has(id)) return this.create(options);
    const stream = new RelayStream(id, options, this.upload);
    this.streams.set(id, stream);
    return stream.on('close', () => this.streams.delete(id));
  }

  /** A host sends its packets to the socket over which it reached the relay. */
  listenOn(socket: UdpSocket): void {
    if (this.listeners.has(socket)) return;
    const listener = (packet: Buffer, from: { port: number; host: string }): void => {
      const isUdx = packet.length >= HEADER_BYTES && packet.readUInt16BE() === MAGIC_AND_VERSION;
      if (isUdx && from.port > 0)
        this.streams.get(packet.readUInt32LE(ID_OFFSET))?.receive(packet, socket, from);
    };
    this.listeners.set(socket, listener);
    socket.on('message', listener);
  }

  close(): void {
    for (const [socket, listener] of this.listeners) socket.off('message', listener);
    for (const stream of this.streams.values()) stream.destroy();
  }
}

/** Under this topic, a rendezvous announces its relay to the DHT that it runs. */
export const RELAY_TOPIC = createHash('sha256').update('stagecoach/relay').digest();

export function relayKeyPair({ secretKey }: KeyPair): KeyPair {
  return SecretStream.keyPair(createHash('sha256').update(secretKey).update('relay').digest());
}

export interface Relay {
  readonly relayAddresses: () => unknown[];
  /** Ends the links of hosts that the relay no longer admits. */
  readonly review: () => void;
  /** Stops the relay, and ends the links that pass through it. */
  readonly close: () => Promise<void>;
}

/**
 * Passes packets between two hosts that can't reach each other. It can't read them. A
 * member's relay has an `upload` limit to keep; a rendezvous has none.
 */
export async function startRelay(
  dht: HyperDHT,
  keyPair: KeyPair,
  admits: (id: string) => boolean,
  upload?: UploadLimit,
): Promise<Relay> {
  const limited = upload && new RelayStreams(upload);
  const relay = new blindRelay.Server({
    createStream: (options) =>
      limited?.create(options) ?? dht.createRawStream({ ...options, framed: true }),
  });
  const users = new Set<SecretStream>();
  const server = dht.createServer({ firewall: (key) => !admits(key.toString('hex')) }, (stream) => {
    users.add(stream.on('error', ignore).on('close', () => users.delete(stream)));
    if (stream.rawStream.socket) limited?.listenOn(stream.rawStream.socket);
    // blind-relay uses the multiplexer that a stream already has, so give it our guarded one.
    new Mux(stream);
    relay.accept(stream, { id: stream.remotePublicKey }).on('error', ignore);
  });
  await server.listen(keyPair);
  return {
    relayAddresses: () => server.relayAddresses,
    review() {
      for (const stream of users)
        if (!admits(stream.remotePublicKey.toString('hex'))) stream.destroy();
    },
    close() {
      // Closing the server only stops new connections, so the open ones are ended here.
      for (const stream of users) stream.destroy();
      limited?.close();
      return server.close();
    },
  };
}
