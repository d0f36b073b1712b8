import { Duplex } from 'node:stream';
import encodings from 'compact-encoding';
import type Protomux from 'protomux';
import { KIB } from '../../../shared/sizes.ts';

/** Channels share one ordered stream, so a large tensor must not go as one message. */
const PIECE_BYTES = 256 * KIB;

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
      // This fails the writes behind it too.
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
