import { createHmac, randomBytes } from 'node:crypto';
import multicastDns from 'multicast-dns';
import { formatAddress } from '../../../shared/settings.ts';
import { ignore } from '../../../shared/waiting.ts';

const SERVICE = '_stagecoach._tcp.local';
const TTL_S = 120;
/** A host also announces itself unasked, so that two separate groups of members find each other. */
const ANNOUNCE_INTERVAL_MS = 50_000;
const SHORTEST_GAP_MS = 1_000;
const LONGEST_QUERY_GAP_MS = 15_000;
const MAX_FOUND = 256;

type Responder = ReturnType<typeof multicastDns>;

/** Finds the hosts of one network by mDNS, on every interface, and lets them find this one. */
export class Lan {
  /** A socket for each interface, by its address. A single socket would send on only one. */
  private readonly sockets = new Map<string, Responder>();
  private readonly foundAtMs = new Map<string, number>();
  private readonly name: string;
  private announcedAtMs = -Infinity;
  private isAsked = false;
  private queries = { count: 0, nextAtMs: 0 };

  /** Without a port, this host looks for others and does not announce itself. */
  constructor(
    private readonly tag: string,
    private readonly port: number | undefined,
  ) {
    this.name = this.nameFor(randomBytes(8).toString('hex'));
  }

  get found(): string[] {
    for (const [address, atMs] of this.foundAtMs)
      if (performance.now() - atMs > 1000 * TTL_S) this.foundAtMs.delete(address);
    return [...this.foundAtMs.keys()];
  }

  /** Opens sockets on these interfaces in place of the earlier ones, and starts to look again. */
  use(addresses: readonly string[]): void {
    for (const socket of this.sockets.values()) socket.destroy();
    this.sockets.clear();
    for (const address of addresses) {
      const socket = multicastDns({ interface: address, bind: '0.0.0.0' });
      socket.on('error', ignore).on('response', (packet, from) => this.hear(packet, from.address));
      socket.on('query', ({ questions }) => {
        this.isAsked ||= questions.some(({ name }) => name === SERVICE);
      });
      this.sockets.set(address, socket);
    }
    this.announcedAtMs = -Infinity;
    this.queries = { count: 0, nextAtMs: 0 };
  }

  /** Every host answers a query, so after the first few only a host without links asks. */
  tick(isAlone: boolean): void {
    const nowMs = performance.now();
    const { count, nextAtMs } = this.queries;
    if ((isAlone || count < 3) && nowMs >= nextAtMs) {
      for (const socket of this.sockets.values()) socket.query(SERVICE, 'PTR');
      const gapMs = Math.min(SHORTEST_GAP_MS * 2 ** count, LONGEST_QUERY_GAP_MS);
      this.queries = { count: count + 1, nextAtMs: nowMs + gapMs };
    }
    if (nowMs - this.announcedAtMs < (this.isAsked ? SHORTEST_GAP_MS : ANNOUNCE_INTERVAL_MS))
      return;
    this.announcedAtMs = nowMs;
    this.isAsked = false;
    for (const [address, socket] of this.sockets) this.announce(socket, address);
  }

  close(): void {
    this.use([]);
  }

  /** An mDNS name that members recognise as their network's. To anyone else it looks random. */
  private nameFor(nonce: string): string {
    const mark = createHmac('sha256', this.tag).update(nonce).digest('hex').slice(0, 16);
    return `${nonce}-${mark}.${SERVICE}`;
  }

  private announce(socket: Responder, address: string): void {
    const { name, port } = this;
    if (port === undefined) return;
    const target = `${name.slice(0, 16)}.local`;
    socket.respond({
      answers: [{ type: 'PTR', name: SERVICE, ttl: TTL_S, data: name }],
      additionals: [
        { type: 'SRV', name, ttl: TTL_S, data: { port, target } },
        { type: 'TXT', name, ttl: TTL_S, data: [''] },
        { type: 'A', name: target, ttl: TTL_S, data: address },
      ],
    });
  }

  private hear({ answers, additionals }: multicastDns.ResponsePacket, host: string): void {
    for (const record of [...answers, ...additionals]) {
      const { name } = record;
      if (record.type !== 'SRV' || name === this.name) continue;
      if (name !== this.nameFor(name.slice(0, 16)) || this.found.length >= MAX_FOUND) continue;
      // The packet's source address is used, since it is known to be reachable from this PC.
      this.foundAtMs.set(formatAddress({ host, port: record.data.port }), performance.now());
    }
  }
}
