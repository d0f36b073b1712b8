import { once } from 'node:events';
import net from 'node:net';
import SecretStream, { type KeyPair } from '@hyperswarm/secret-stream';
import { codeOf, messageOf, StagecoachError } from '../../../shared/errors.ts';
import { parseAddress, type Settings } from '../../../shared/settings.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import type { Way } from './links.ts';

export const DEFAULT_PEER_PORT = 7879;
/** Covers the handshake too, because the system of a frozen host still accepts connections. */
const CONNECT_TIMEOUT_MS = 3_000;
const MAX_CONNECTIONS = 256;

export async function listenOnTcp(
  { peer_host: host, peer_port: port }: Settings,
  keyPair: KeyPair,
  accept: (stream: SecretStream) => void,
): Promise<net.Server> {
  const server = net.createServer({ noDelay: true }, (socket) =>
    accept(new SecretStream(false, socket, { keyPair })),
  );
  server.maxConnections = MAX_CONNECTIONS;
  try {
    await once(server.listen(port ?? DEFAULT_PEER_PORT, host), 'listening').catch(
      (error: unknown) => {
        // A second host on one PC takes any free port, unless it was told which.
        if (port === null && codeOf(error) === 'EADDRINUSE')
          return once(server.listen(0, host), 'listening');
        throw error;
      },
    );
    return server;
  } catch (error) {
    const message = `Links can't be accepted on ${host}: ${messageOf(error)}.`;
    const remedy = 'Choose another --peer-host or --peer-port.';
    throw new StagecoachError('address_unavailable', message, remedy);
  }
}

export function tcpWay(where: string, keyPair: KeyPair): Way {
  const failed = (how: string, remedy: string): StagecoachError =>
    new StagecoachError('peer_failed', `${where} ${how}.`, remedy);
  const open = async (signal: AbortSignal): Promise<SecretStream> => {
    const address = parseAddress(where);
    if (!address) throw failed('is not HOST:PORT', 'Correct it.');
    const socket = net.connect({ ...address, noDelay: true });
    let [isConnected, isLate] = [false, false];
    let failure: unknown;
    socket.once('connect', () => (isConnected = true)).once('error', (error) => (failure = error));
    const stream = new SecretStream(true, socket, { keyPair }).on('error', ignore);
    const timer = setTimeout(() => {
      isLate = true;
      socket.destroy();
    }, CONNECT_TIMEOUT_MS);
    const stopListening = onAbort(signal, () => socket.destroy());
    const isOpen = await stream.opened;
    clearTimeout(timer);
    stopListening();
    if (isOpen) return stream;
    if (isConnected) {
      const remedy = "Use the host's peer address, not its HTTP one.";
      throw failed('is no Stagecoach peer port, or its host hangs', remedy);
    }
    if (isLate) {
      throw failed(
        'does not answer: that PC is off, or a firewall blocks the port',
        'On that PC, let Stagecoach through the firewall: under Network, or with "stagecoach network firewall".',
      );
    }
    if (codeOf(failure) === 'ECONNREFUSED') {
      const remedy = 'Check that Stagecoach runs there, and accepts links at that port.';
      throw failed('refuses the connection', remedy);
    }
    const remedy = "Check the address, and this PC's connection.";
    throw failed(`can't be reached: ${messageOf(failure)}`, remedy);
  };
  return { where, open };
}
