import type { KeyPair } from '@hyperswarm/secret-stream';
import HyperDHT from 'hyperdht';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { formatAddress, type Address } from '../../shared/settings.ts';
import { ignore } from '../../shared/waiting.ts';
import { RELAY_TOPIC, relayKeyPair, startRelay } from './links/relay.ts';

/** A host learns how its NAT behaves from what several nodes see. Three proved too few for that. */
const RENDEZVOUS_NODES = 6;
const ANNOUNCE_INTERVAL_MS = 5 * 60_000;

export interface Rendezvous {
  readonly bootstrap: string;
  readonly relay: string;
  readonly close: () => Promise<void>;
}

/** Runs a private DHT with a relay, on consecutive UDP ports from `port`. It contacts no other node. */
export async function startRendezvous(
  { host, port }: Address,
  keyPair: KeyPair,
): Promise<Rendezvous> {
  const bootstrap = formatAddress({ host, port });
  // A server's public address is often its router's, and can't be bound.
  const options = { host: host.startsWith('127.') ? host : '0.0.0.0', anyPort: false };
  const nodes: HyperDHT[] = [];
  const close = async (): Promise<void> => {
    await Promise.allSettled(nodes.map((node) => node.destroy({ force: true })));
  };
  try {
    let last = HyperDHT.bootstrapper(port, host, options);
    for (;;) {
      nodes.push(last);
      await last.fullyBootstrapped();
      if (nodes.length === RENDEZVOUS_NODES) break;
      const node = { port: port + nodes.length, ephemeral: false, firewalled: false };
      last = new HyperDHT({ ...options, ...node, bootstrap: [bootstrap] });
    }
    const relayKeys = relayKeyPair(keyPair);
    const relay = await startRelay(last, relayKeys, () => true);
    const announce = (): Promise<void> =>
      last.announce(RELAY_TOPIC, relayKeys, relay.relayAddresses()).finished();
    await announce();
    const timer = setInterval(() => void announce().catch(ignore), ANNOUNCE_INTERVAL_MS);
    return {
      bootstrap,
      relay: relayKeys.publicKey.toString('hex'),
      close: () => {
        clearInterval(timer);
        return close();
      },
    };
  } catch (error) {
    await close();
    throw new StagecoachError(
      'address_unavailable',
      `No nodes can run at ${host}, on UDP ports ${port} to ${port + RENDEZVOUS_NODES - 1}: ${messageOf(error)}.`,
      "Give --host this server's public IPv4 address, and --port the first of six free ports.",
    );
  }
}
