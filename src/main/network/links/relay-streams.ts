import { randomInt } from 'node:crypto';
import { EventEmitter } from 'node:events';
import type { UdpSocket } from '@hyperswarm/secret-stream';
import type { StreamOptions } from 'blind-relay';
import { KIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { UploadLimit } from '../files/upload-limit.ts';

// A UDX packet begins with 255, its version, its flags, its data's offset and the receiving stream's id.
const HEADER_BYTES = 20;
const MAGIC_AND_VERSION = 0xff01;
const FLAGS_OFFSET = 2;
const DESTROY_FLAG = 0b10000;
const ID_OFFSET = 4;
/** Room for a sender's first burst, however low the limit is. */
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
 * code, where nothing can hold them back. It hands us the packets of streams that it doesn't know.
 */
export class RelayStreams {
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
