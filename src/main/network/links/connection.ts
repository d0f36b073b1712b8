import { setMaxListeners } from 'node:events';
import type { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import type SecretStream from '@hyperswarm/secret-stream';
import encodings from 'compact-encoding';
import type { Channel } from 'protomux';
import { z } from 'zod';
import { parseOrThrow } from '../../../shared/errors.ts';
import { pack, unpack } from '../../../shared/packing.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore, onAbort, settlesWithin } from '../../../shared/waiting.ts';
import { errorOfCode, fromPeer, peerFailed, toPeer } from '../peer-errors.ts';
import { Mux, openChannelStream } from './mux.ts';

/** Without keep-alives, a frozen peer goes unnoticed for over a minute. */
const KEEP_ALIVE_MS = 700;
const SILENCE_MS = { watched: 2_500, idle: 15_000 };
const LISTEN_INTERVAL_MS = 500;
/** Often enough for a NAT to keep its mapping. */
const RELAXED_KEEP_ALIVE_MS = 10_000;
const REQUEST_TIMEOUT_MS = 60_000;
const MAX_OPEN_REQUESTS = 256;
/** For all methods together. Further requests wait, since refusing them would break honest work. */
export const MOST_REQUESTS_PER_SECOND = 4_000;
/** The most values in one message. The largest advert has about half as many. */
const MAX_VALUES = 2 ** 17;
/** If a peer leaves more than this unread, its connection is closed. */
const MAX_UNSENT = { messages: 2 ** 16, bytes: 256 * MIB };
const STAGE_PROTOCOL = 'stagecoach/stage';

/** A request with this id gets no reply. */
const NO_REPLY = 0;

/** A request has a method; its reply has the same id and none. */
const messageSchema = z.compile(
  z.object({
    id: z.int(),
    method: z.string().optional(),
    body: z.unknown().optional(),
    error: z.unknown().optional(),
  }),
);
type Message = z.infer<typeof messageSchema>;

export interface Method<Request extends z.ZodType, Reply extends z.ZodType> {
  readonly name: string;
  readonly request: Request;
  readonly reply: Reply;
  /** How often one connection may call a method that is expensive to answer. */
  readonly mostPerSecond?: number;
}

function parseFromPeer<Schema extends z.ZodType>(
  schema: Schema,
  value: unknown,
  name: string,
): z.output<Schema> {
  const [subject, remedy] = [`A peer's "${name}"`, 'Update Stagecoach on both PCs.'];
  return parseOrThrow(schema, value, { code: 'peer_failed', subject, remedy });
}

/** An encrypted connection to another host: requests both ways, and a byte stream for each lease. */
export class Connection {
  /** How long the peer has been silent. Timer ticks add to it, so our own stalls don't count. */
  silentMs = 0;
  /** How many stages use the connection. With any, or with an open request, it times out sooner. */
  watchers = 0;
  /** Called with the whole error that a handler throws. The peer gets only a code and numbers. */
  onFailure: (error: unknown) => void = ignore;
  private listening: NodeJS.Timeout | undefined;
  private readonly mux: Mux;
  private readonly channel: Channel | null;
  private readonly ending = new AbortController();
  private readonly handlers = new Map<string, (body: unknown) => unknown>();
  private readonly waiting = new Map<number, (reply: Message) => void>();
  private lastId = 0;
  private openRequests = 0;
  /** When the requests so far would all have been served, at the highest rate. */
  private servedAtMs = -Infinity;

  constructor(readonly stream: SecretStream) {
    // Each open request listens to this signal.
    setMaxListeners(0, this.ended);
    this.stream.setKeepAlive(KEEP_ALIVE_MS);
    void stream.opened.then((isOpen) => isOpen && this.listen());
    this.stream.on('error', ignore).on('close', () => this.close());
    this.mux = new Mux(this.stream);
    // Protomux answers some messages itself, so incoming data can also fill the send queue.
    this.stream.on('data', () => this.checkUnsent());
    // What this throws destroys the stream, which is the right end for a garbled message.
    const onmessage = (bytes: Uint8Array): void =>
      this.receive(messageSchema.parse(unpack(bytes, MAX_VALUES)));
    this.channel = this.mux.createChannel({
      protocol: 'stagecoach',
      messages: [{ encoding: encodings.raw, onmessage }],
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
    const reply = new Promise<Message>((resolve, reject) => {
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

  /** Asks for no reply, which would only wake this host again. */
  notify<Request extends z.ZodType>(
    method: Method<Request, z.ZodType>,
    body: z.input<Request>,
  ): void {
    if (!this.ended.aborted) this.send({ id: NO_REPLY, method: method.name, body });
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
        throw errorOfCode('too_many_requests', message);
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

  /** Stops watching for silence. A bulk connection needs none: it ends with its control connection. */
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

  private send(message: Message): void {
    this.channel?.messages[0]?.send(pack(message));
    this.checkUnsent();
  }

  private checkUnsent(): void {
    const { buffered, queue } = this.stream._writableState;
    if (buffered > MAX_UNSENT.bytes || queue.length > MAX_UNSENT.messages) this.close();
  }

  private receive(message: Message): void {
    if (this.ended.aborted) return;
    if (message.method === undefined) this.waiting.get(message.id)?.(message);
    else if (this.openRequests >= MAX_OPEN_REQUESTS) this.close();
    else void this.answer(message.id, message.method, message.body);
  }

  /** How long a request must wait under the rate limit. A second's worth of requests may come at once. */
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
      const result = await handler(body);
      if (id !== NO_REPLY) this.send({ id, body: result });
    } catch (error) {
      const wireError = toPeer(error);
      // This error is sent with its text, since a host of another version may have none for it.
      const words = wireError.code === 'version_mismatch' && fromPeer(wireError).toBody();
      if (id !== NO_REPLY) this.send({ id, error: { ...words, ...wireError } });
      this.onFailure(error);
    } finally {
      this.openRequests -= 1;
    }
  }
}
