import { createHash } from 'node:crypto';
import SecretStream, { type KeyPair } from '@hyperswarm/secret-stream';
import blindRelay from 'blind-relay';
import type HyperDHT from 'hyperdht';
import { ignore } from '../../../shared/waiting.ts';
import type { UploadLimit } from '../files/upload-limit.ts';
import { Mux } from './mux.ts';
import { RelayStreams } from './relay-streams.ts';

/** Under this topic, a rendezvous announces its relay to the DHT that it runs. */
export const RELAY_TOPIC = createHash('sha256').update('stagecoach/relay').digest();

export function relayKeyPair({ secretKey }: KeyPair): KeyPair {
  return SecretStream.keyPair(createHash('sha256').update(secretKey).update('relay').digest());
}

export interface Relay {
  readonly relayAddresses: () => unknown[];
  /** Ends the links of those whom it no longer admits. */
  readonly review: () => void;
  /** Ends the links that pass through it too. */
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
    // The library takes the one that a stream has.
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
      // A server that closes only stops accepting.
      for (const stream of users) stream.destroy();
      limited?.close();
      return server.close();
    },
  };
}
