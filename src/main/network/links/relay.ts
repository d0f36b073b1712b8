import { createHash } from 'node:crypto';
import SecretStream, { type KeyPair } from '@hyperswarm/secret-stream';
import blindRelay from 'blind-relay';
import type HyperDHT from 'hyperdht';
import { ignore } from '../../../shared/waiting.ts';
import { Mux } from './mux.ts';

/** Under this topic, a rendezvous announces its relay to the DHT that it runs. */
export const RELAY_TOPIC = createHash('sha256').update('stagecoach/relay').digest();

export function relayKeyPair({ secretKey }: KeyPair): KeyPair {
  return SecretStream.keyPair(createHash('sha256').update(secretKey).update('relay').digest());
}

export interface Relay {
  readonly relayAddresses: () => unknown[];
  /** Ends the links that pass through it too. */
  readonly close: () => Promise<void>;
}

/** Passes packets between two hosts that can't reach each other. It can't read them. */
export async function startRelay(
  dht: HyperDHT,
  keyPair: KeyPair,
  admits: (id: string) => boolean,
): Promise<Relay> {
  const relay = new blindRelay.Server({
    createStream: (options) => dht.createRawStream({ ...options, framed: true }),
  });
  const users = new Set<SecretStream>();
  const server = dht.createServer({ firewall: (key) => !admits(key.toString('hex')) }, (stream) => {
    users.add(stream.on('error', ignore).on('close', () => users.delete(stream)));
    // The library takes the one that a stream has.
    new Mux(stream);
    relay.accept(stream, { id: stream.remotePublicKey }).on('error', ignore);
  });
  await server.listen(keyPair);
  return {
    relayAddresses: () => server.relayAddresses,
    close() {
      // A server that closes only stops accepting.
      for (const stream of users) stream.destroy();
      return server.close();
    },
  };
}
