import { createHash } from 'node:crypto';
import type { default as SecretStream, KeyPair } from '@hyperswarm/secret-stream';
import HyperDHT from 'hyperdht';
import { codeOf, StagecoachError } from '../../../shared/errors.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import type { UploadLimit } from '../files/upload-limit.ts';
import type { Way } from './links.ts';
import { Mux } from './mux.ts';
import { RELAY_TOPIC, relayKeyPair, startRelay } from './relay.ts';

/** The DHT forgets an announcement after 20 minutes. */
const LOOKUP_INTERVAL_MS = 5 * 60_000;
const FIRST_LOOKUP_GAP_MS = 2_000;
const LONGEST_GAP_WHILE_ALONE_MS = 30_000;
const PUNCH_TIMEOUT_MS = 30_000;
const MAX_FOUND = 256;

export interface InternetParts {
  readonly keyPair: KeyPair;
  readonly tag: string;
  /** There is no default, because the library's own is to contact the public nodes. */
  readonly bootstrap: readonly string[] | 'public';
  readonly host: string;
  /** Without a port, this host only dials and accepts no links. */
  readonly port: number | undefined;
  readonly accept: (stream: SecretStream) => void;
  readonly isMember: (id: string) => boolean;
  readonly upload: UploadLimit;
  /** The keys of the relays that members run, or that the invite names. */
  readonly relays: () => readonly string[];
}

/** A node that notes its connections to relays, which the library opens through `connect`. */
class Node extends HyperDHT {
  readonly toRelays = new Set<SecretStream>();

  override connect(...[key, options]: Parameters<HyperDHT['connect']>): SecretStream {
    const stream = super.connect(key, options);
    if (options) return stream;
    this.toRelays.add(stream.on('close', () => this.toRelays.delete(stream)));
    // blind-relay uses the multiplexer that a stream already has, so give it our guarded one.
    new Mux(stream);
    return stream;
  }
}

/** Finds and reaches the hosts of one network over the DHT: by hole punching, or else a relay. */
export class Internet {
  /** The ids that have announced themselves. */
  found: string[] = [];
  problem: StagecoachError | undefined;
  private readonly dht: Node;
  private readonly server: ReturnType<HyperDHT['createServer']> | undefined;
  private readonly listening: Promise<unknown>;
  private relay: ReturnType<typeof startRelay> | undefined;
  private rendezvousRelays: string[] = [];
  private lookups = { count: 0, atMs: -Infinity, isRunning: false };

  constructor(private readonly parts: InternetParts) {
    const { keyPair, bootstrap, host, port, accept } = parts;
    this.dht = new Node({
      keyPair,
      port,
      host: host.includes(':') ? '0.0.0.0' : host,
      bootstrap: bootstrap === 'public' ? HyperDHT.BOOTSTRAP : [...bootstrap],
      // A PC that comes and goes makes a poor store for others' records.
      ephemeral: true,
    });
    this.dht.on('error', ignore);
    const options = { reusableSocket: true, relayThrough: () => this.chooseRelay() };
    this.server = port === undefined ? undefined : this.dht.createServer(options, accept);
    this.listening = this.server?.listen(keyPair).catch(ignore) ?? Promise.resolve();
  }

  /** The peer port, unless another program has that for UDP. Undefined while it only dials. */
  async udpPort(): Promise<number | undefined> {
    if (!this.server) return undefined;
    await this.dht.bind();
    return this.dht.localAddress()?.port;
  }

  /** The key of the relay that this host runs. */
  get ownRelay(): string | null {
    return this.relay ? relayKeyPair(this.parts.keyPair).publicKey.toString('hex') : null;
  }

  /** The relays that this host can use. */
  get relays(): string[] {
    const all = new Set([...this.rendezvousRelays, ...this.parts.relays()]);
    return [...all].filter((key) => key !== this.ownRelay);
  }

  tick(isAlone: boolean, mayRelay: boolean): void {
    const { dht, lookups, parts } = this;
    if (mayRelay && this.server && !dht.firewalled) {
      this.relay ??= startRelay(dht, relayKeyPair(parts.keyPair), parts.isMember, parts.upload);
      this.relay.then((relay) => relay.review()).catch(ignore);
    } else {
      this.stopRelay();
    }
    const longestMs = isAlone ? LONGEST_GAP_WHILE_ALONE_MS : LOOKUP_INTERVAL_MS;
    const gapMs = Math.min(FIRST_LOOKUP_GAP_MS * 2 ** lookups.count, longestMs);
    if (lookups.isRunning || performance.now() - lookups.atMs < gapMs) return;
    lookups.isRunning = true;
    void this.lookUp()
      .catch(ignore)
      .then(() => {
        this.lookups = { count: lookups.count + 1, atMs: performance.now(), isRunning: false };
      });
  }

  /** Announces and looks up afresh, after the PC has slept or moved to another network. */
  refresh(): void {
    Object.assign(this.lookups, { count: 0, atMs: -Infinity });
    this.server?.refresh();
  }

  way(id: string, name: string): Way {
    const open = async (signal: AbortSignal): Promise<SecretStream> => {
      // With a reusable socket, a link's second connection needs no second hole.
      const options = { reusableSocket: true, relayThrough: this.chooseRelay() };
      const stream = this.dht.connect(Buffer.from(id, 'hex'), options);
      let code: unknown;
      stream.on('error', (error) => (code = codeOf(error)));
      const timer = setTimeout(() => stream.destroy(), PUNCH_TIMEOUT_MS);
      const stopListening = onAbort(signal, () => stream.destroy());
      const isOpen = await stream.opened;
      clearTimeout(timer);
      stopListening();
      if (isOpen) return stream;
      if (!stream.destroyed) await new Promise((resolve) => stream.once('close', resolve));
      if (code === 'PEER_NOT_FOUND' || code === 'PEER_CONNECTION_FAILED') {
        const message = `${name} is not on the internet now.`;
        throw new StagecoachError('peer_failed', message, 'Start it there.');
      }
      throw new StagecoachError(
        'no_relay',
        `The routers of this PC and of ${name} allow no direct link, and no relay answers.`,
        'Keep a member with a public address online, or run "stagecoach rendezvous" on a server.',
      );
    };
    return { where: name, open };
  }

  isRelayed({ rawStream: { remoteHost, remotePort } }: SecretStream): boolean {
    const endsThere = ({ connected, rawStream }: SecretStream): boolean =>
      connected && rawStream.remoteHost === remoteHost && rawStream.remotePort === remotePort;
    return remoteHost !== undefined && [...this.dht.toRelays].some(endsThere);
  }

  async close(): Promise<void> {
    // A forced destroy leaves the server open, and its timer could keep us alive for five minutes.
    this.server?.close().catch(ignore);
    this.stopRelay();
    // Without force, the node would say goodbye to other nodes, which may be out of reach.
    await this.dht.destroy({ force: true });
  }

  private stopRelay(): void {
    this.relay?.then((relay) => relay.close()).catch(ignore);
    this.relay = undefined;
  }

  private chooseRelay(): Buffer | null {
    const { relays } = this;
    const key = relays[Math.floor(Math.random() * relays.length)];
    return key === undefined ? null : Buffer.from(key, 'hex');
  }

  private async lookUp(): Promise<void> {
    const { dht, server } = this;
    const { keyPair, tag, bootstrap } = this.parts;
    // On the public DHT, anyone could announce a relay.
    if (bootstrap !== 'public') this.rendezvousRelays = await keysOf(dht.lookup(RELAY_TOPIC));
    await this.listening;
    // The library tests only once whether our port is open, and in a small DHT often too early.
    if (server && dht.firewalled) await dht._updateNetworkState?.(true);
    const topic = createHash('sha256').update(`stagecoach/topic/${tag}`).digest();
    const query = server ? dht.announce(topic, keyPair, server.relayAddresses) : dht.lookup(topic);
    const own = keyPair.publicKey.toString('hex');
    this.found = (await keysOf(query).catch(() => [])).filter((id) => id !== own);
    const message = 'No bootstrap node answers, so PCs beyond this building are not found.';
    const remedy = 'Check the internet connection, and that it lets UDP through.';
    const isCutOff = dht.nodes.length === 0;
    this.problem = isCutOff ? new StagecoachError('peer_failed', message, remedy) : undefined;
  }
}

async function keysOf(query: ReturnType<HyperDHT['lookup']>): Promise<string[]> {
  const keys = new Set<string>();
  for await (const { peers } of query)
    for (const { publicKey } of peers) keys.add(publicKey.toString('hex'));
  return [...keys].slice(0, MAX_FOUND);
}
