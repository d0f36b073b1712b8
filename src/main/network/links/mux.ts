import { Duplex } from 'node:stream';
import encodings from 'compact-encoding';
import Protomux from 'protomux';
import { KIB } from '../../../shared/sizes.ts';

/** Channels share one ordered stream, so a large tensor must not go as one message. */
const PIECE_BYTES = 256 * KIB;

/** Twice the leases that a link may have. Protomux alone would accept millions in one message. */
const MAX_OPENINGS_AT_ONCE = 256;

/**
 * Protomux, made safe for a stream that anyone may write to. A garbled message causes a TypeError or
 * a RangeError, which Protomux 3.13 rethrows where nothing can catch it, so a stranger could crash
 * the host. It has no option for that, nor for a limit on the channels that are being opened.
 */
export class Mux extends Protomux {
  private openings = 0;

  override _safeDestroy(): void {
    this.destroy();
  }

  override _onopensession(state: unknown): unknown {
    if (this.openings === 0) setImmediate(() => (this.openings = 0));
    if (++this.openings > MAX_OPENINGS_AT_ONCE) throw new Error('Too many channels at once');
    return super._onopensession(state);
  }
}

/** A protomux channel as a byte stream, so that frames cross it just as they cross a socket. */
export function openChannelStream(mux: Protomux, protocol: string, id: string): Duplex {
  /** A write that waits for the link to drain. */
  let parked: { resume: () => void; done: () => void } | undefined;
  const unpark = (): typeof parked => {
    const write = parked;
    parked = undefined;
    return write;
  };
  const stream = new Duplex({
    read() {
      // Pieces are pushed as they arrive. The stage protocol's credit bounds how many there are.
    },
    writev(chunks, done) {
      const bytes = Buffer.concat(chunks.map(({ chunk }) => chunk as Uint8Array));
      const sendFrom = (offset: number): void => {
        for (let start = offset; start < bytes.length; start += PIECE_BYTES) {
          if (channel?.messages[0]?.send(bytes.subarray(start, start + PIECE_BYTES))) continue;
          parked = { resume: () => sendFrom(start + PIECE_BYTES), done };
          return;
        }
        done();
      };
      sendFrom(0);
    },
    destroy(error, done) {
      channel?.close();
      // Ending the parked write makes the stream fail the writes that wait behind it.
      unpark()?.done();
      done(error);
    },
  });
  const channel = mux.createChannel({
    protocol,
    id: Buffer.from(id),
    messages: [{ encoding: encodings.raw, onmessage: (bytes) => stream.push(bytes) }],
    onclose: () => stream.destroy(),
    ondrain: () => unpark()?.resume(),
  });
  if (channel) channel.open();
  else stream.destroy();
  return stream;
}
