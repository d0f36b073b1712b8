import { setMaxListeners } from 'node:events';
import type { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import type SecretStream from '@hyperswarm/secret-stream';
import encodings from 'compact-encoding';
import type { Channel } from 'protomux';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { pack, unpack } from '../../../shared/packing.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore, onAbort, settlesWithin } from '../../../shared/waiting.ts';
import { fromPeer, peerFailed, toPeer } from '../peer-errors.ts';
import { openChannelStream } from './channel-stream.ts';
import { Mux } from './mux.ts';

/** Without these, a frozen peer goes unnoticed for over a minute. */
const KEEP_ALIVE_MS = 700;
const SILENCE_MS = { watched: 2_500, idle: 15_000 };
const LISTEN_INTERVAL_MS = 500;
/** Often enough for a NAT to keep its mapping. */
const RELAXED_KEEP_ALIVE_MS = 10_000;
const REQUEST_TIMEOUT_MS = 60_000;
const MAX_OPEN_REQUESTS = 256;
/** Of all methods together. More wait, since a refused piece or renewal would end honest work. */
export const MOST_REQUESTS_PER_SECOND = 4_000;
/** The largest advert has about half as many. */
const MAX_VALUES = 2 ** 17;
/** A peer that leaves more unread is dropped. */
const MAX_UNSENT = { messages: 2 ** 16, bytes: 256 * MIB };
const STAGE_PROTOCOL = 'stagecoach/stage';

/** A request has a method; its reply has the same id and none. */
const messageSchema = z.object({
  id: z.int(),
  method: z.string().optional(),
  body: z.unknown().optional(),
  error: z.unknown().optional(),
});

export interface Method<Request extends z.ZodType, Reply extends z.ZodType> {
  readonly name: string;
  readonly request: Request;
  readonly reply: Reply;
  /** For a method that is dear to answer: how often one connection may ask. */
  readonly mostPerSecond?: number;
}

function parseFromPeer<Schema extends z.ZodType>(
  schema: Schema,
  value: unknown,
  name: string,
): z.output<Schema> {
  const remedy = 'Update Stagecoach on both PCs.';
  return parseOrThrow(schema, value, {
    code: 'peer_failed',
    subject: `A peer's "${name}"`,
    remedy,
  });
}

/** An encrypted connection to another host: requests both ways, and a byte stream for each lease. */
export class Connection {
  /** Counted in ticks, so that this host's own stall or sleep is not held against the peer. */
  silentMs = 0;
  /** How many stages hang on it. With one, or with an open request, silence ends it sooner. */
  watchers = 0;
  /** Hears what a handler throws, of which the peer gets only a code and numbers. */
  onFailure: (error: unknown) => void = ignore;
  private listening: NodeJS.Timeout | undefined;
  private readonly mux: Mux;
  private readonly channel: Channel | null;
  private readonly ending = new AbortController();
  private readonly handlers = new Map<string, (body: unknown) => unknown>();
  private readonly waiting = new Map<
    number,
    (reply: { body?: unknown; error?: unknown }) => void
  >();
  private lastId = 0;
  private openRequests = 0;
  /** When the requests so far would all have been served, at the highest rate. */
  private servedAtMs = -Infinity;

  constructor(readonly stream: SecretStream) {
    // Each open request listens.
    setMaxListeners(0, this.ended);
    this.stream.setKeepAlive(KEEP_ALIVE_MS);
    void stream.opened.then((isOpen) => isOpen && this.listen());
    this.stream.on('error', ignore).on('close', () => this.close());
    this.mux = new Mux(this.stream);
    // Protomux answers some messages itself.
    this.stream.on('data', () => this.checkUnsent());
    this.channel = this.mux.createChannel({
      protocol: 'stagecoach',
      // What this throws destroys the stream, which is the right end for a garbled message.
      messages: [
        {
          encoding: encodings.raw,
          onmessage: (bytes) => this.receive(messageSchema.parse(unpack(bytes, MAX_VALUES))),
        },
      ],
      onclose: () => this.close(),
    });
    this.channel?.open();
  }

  get ended(): AbortSignal {
    return this.ending.signal;
  }

  /** The other host's id: its public key, which the handshake has proven. */
  get peerId(): string {
    return this.stream.remotePublicKey.toString('hex');
  }

  async request<Request extends z.ZodType, Reply extends z.ZodType>(
    method: Method<Request, Reply>,
    body: z.input<Request>,
  ): Promise<z.output<Reply>> {
    const id = ++this.lastId;
    let stopListening: () => void = ignore;
    const reply = new Promise<{ body?: unknown; error?: unknown }>((resolve, reject) => {
      this.waiting.set(id, resolve);
      stopListening = onAbort(this.ended, () => reject(this.ended.reason as Error));
    });
    try {
      this.send({ id, method: method.name, body });
      if (!(await settlesWithin(reply, REQUEST_TIMEOUT_MS))) {
        throw peerFailed(
          `A peer did not answer "${method.name}" within ${REQUEST_TIMEOUT_MS / 1000} s.`,
        );
      }
      const { body: result, error } = await reply;
      if (error) throw fromPeer(error);
      return parseFromPeer(method.reply, result, method.name);
    } finally {
      this.waiting.delete(id);
      stopListening();
    }
  }

  handle<Request extends z.ZodType, Reply extends z.ZodType>(
    method: Method<Request, Reply>,
    handler: (body: z.output<Request>) => z.input<Reply> | Promise<z.input<Reply>>,
  ): void {
    const { name, mostPerSecond = Infinity } = method;
    let second = { startMs: -Infinity, count: 0 };
    this.handlers.set(name, (body) => {
      const nowMs = performance.now();
      if (nowMs - second.startMs >= 1000) second = { startMs: nowMs, count: 0 };
      if (++second.count > mostPerSecond) {
        const message = `"${name}" was asked more than ${mostPerSecond} times in a second.`;
        throw new StagecoachError('too_many_requests', message, 'Ask less often.');
      }
      return handler(parseFromPeer(method.request, body, name));
    });
  }

  openLeaseStream(lease: string): Duplex {
    return openChannelStream(this.mux, STAGE_PROTOCOL, lease);
  }

  /** The listener must open its own end of the stream at once, or the stream is refused. */
  onLeaseStream(listener: (lease: string) => void): void {
    this.mux.pair({ protocol: STAGE_PROTOCOL }, (id) => listener(id?.toString() ?? ''));
  }

  /** For a connection that ends with its twin, and so needs no watch of its own. */
  relax(): void {
    clearInterval(this.listening);
    this.stream.setKeepAlive(RELAXED_KEEP_ALIVE_MS);
  }

  close(): void {
    clearInterval(this.listening);
    this.ending.abort(peerFailed('The connection to a peer was lost.'));
    this.stream.destroy();
  }

  private listen(): void {
    if (this.ended.aborted) return;
    this.stream.rawStream.on('data', () => {
      this.silentMs = 0;
    });
    this.listening = setInterval(() => {
      const isWatched = this.watchers > 0 || this.waiting.size > 0;
      if (this.silentMs >= SILENCE_MS[isWatched ? 'watched' : 'idle']) this.close();
      this.silentMs += LISTEN_INTERVAL_MS;
    }, LISTEN_INTERVAL_MS);
  }

  private send(message: z.infer<typeof messageSchema>): void {
    this.channel?.messages[0]?.send(pack(message));
    this.checkUnsent();
  }

  private checkUnsent(): void {
    const { buffered, queue } = this.stream._writableState;
    if (buffered > MAX_UNSENT.bytes || queue.length > MAX_UNSENT.messages) this.close();
  }

  private receive(message: z.infer<typeof messageSchema>): void {
    if (this.ended.aborted) return;
    if (message.method === undefined) this.waiting.get(message.id)?.(message);
    else if (this.openRequests >= MAX_OPEN_REQUESTS) this.close();
    else void this.answer(message.id, message.method, message.body);
  }

  /** How long a request must wait. A second's worth may come at once. */
  private takeTurn(): number {
    const nowMs = performance.now();
    this.servedAtMs = Math.max(this.servedAtMs, nowMs - 1000) + 1000 / MOST_REQUESTS_PER_SECOND;
    return this.servedAtMs - nowMs;
  }

  private async answer(id: number, method: string, body: unknown): Promise<void> {
    this.openRequests += 1;
    try {
      const waitMs = this.takeTurn();
      if (waitMs > 0) await sleep(waitMs, undefined, { signal: this.ended });
      const handler = this.handlers.get(method);
      if (!handler) throw peerFailed(`A peer does not serve "${method.slice(0, 50)}".`);
      this.send({ id, body: await handler(body) });
    } catch (error) {
      const told = toPeer(error);
      // A host of another version may lack the words for this one, which it must understand.
      const words = told.code === 'version_mismatch' && fromPeer(told).toBody();
      this.send({ id, error: { ...words, ...told } });
      this.onFailure(error);
    } finally {
      this.openRequests -= 1;
    }
  }
}
