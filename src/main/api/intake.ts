// Limits on what clients can make the server hold: queued requests, bodies and unread replies.
import type { IncomingMessage } from 'node:http';
import type { Socket } from 'node:net';
import { Readable, Transform } from 'node:stream';
import { finished } from 'node:stream/promises';
import type { FastifyInstance, FastifyReply } from 'fastify';
import { StagecoachError } from '../../shared/errors.ts';
import { formatSize, GIB, KIB, MIB } from '../../shared/sizes.ts';
import { READ_TIMEOUT_MS } from './responses.ts';

declare module 'fastify' {
  interface FastifyContextConfig {
    /** Set for a route that reads the request itself. It streams the body to the disk, or counts it with `hold`. */
    streamsBody?: boolean;
  }
}

const MAX_HELD_BYTES = GIB;
/** Each request counts this much besides its body. The longest queue that can be set still fits. */
const REQUEST_BYTES = 64 * KIB;
/** What a download has read ahead of its client. */
const STREAM_BYTES = MIB;
const BODY_TIMEOUT_MS = 300_000;
const MAX_PIPELINED = 64;

/**
 * Serves the pipelined requests of a connection one after another. Node would start them all at
 * once and tell only the first that the client has gone, so the others would keep their slots.
 */
export function takeTurns(app: FastifyInstance): void {
  const waiting = new WeakMap<Socket, number>();
  app.addHook('onRequest', ({ raw: { socket } }, reply, done) => {
    if (reply.raw.socket) {
      done();
      return;
    }
    const count = (change: number): number => {
      const total = (waiting.get(socket) ?? 0) + change;
      waiting.set(socket, total);
      return total;
    };
    if (count(1) > MAX_PIPELINED) socket.destroy();
    reply.raw.once('socket', () => {
      count(-1);
      // Node is still handing the socket over.
      process.nextTick(done);
    });
  });
}

/**
 * Keeps a connection open until the body of a refused request has ended. Closing it sooner resets
 * it, and a client that is still sending would see a broken pipe instead of the error.
 */
export function outlastRefusedBodies(app: FastifyInstance): void {
  app.addHook('onError', ({ raw }, reply, _error, done) => {
    if (!raw.complete) {
      const { socket } = raw;
      const isLast = !reply.raw.shouldKeepAlive;
      reply.header('connection', 'keep-alive');
      const deadline = limitArrival(raw).unref();
      void Promise.allSettled([finished(raw), finished(reply.raw)]).then(() => {
        clearTimeout(deadline);
        if (isLast) socket.end();
      });
    }
    done();
  });
}

function limitArrival(request: IncomingMessage): NodeJS.Timeout {
  return setTimeout(() => request.complete || request.destroy(), BODY_TIMEOUT_MS);
}

/** Bounds what the open requests of all clients hold together: their bodies, and their unread replies. */
export class Intake {
  private heldBytes = 0;
  private readonly open = new Map<FastifyReply, number>();
  /** The replies that their routes have already counted with `holdReply`. */
  private readonly countedReplies = new WeakSet<FastifyReply>();

  watch(scope: FastifyInstance): void {
    scope.addHook('preParsing', ({ method, raw, routeOptions }, reply, payload, done) => {
      if (reply.raw.destroyed) {
        done(null, payload);
        return;
      }
      this.open.set(reply, 0);
      reply.raw.once('close', () => {
        this.heldBytes -= this.open.get(reply) ?? 0;
        this.open.delete(reply);
      });
      if (method !== 'POST') {
        done(null, payload);
        return;
      }
      const deadline = limitArrival(raw);
      reply.raw.once('close', () => {
        clearTimeout(deadline);
        // The rest of a refused body must be read, or the connection's next request would wait.
        payload.unpipe().resume();
      });
      if (routeOptions.config.streamsBody) {
        done(this.hold(reply, REQUEST_BYTES) ?? null, payload);
        return;
      }
      const counter = new Transform({
        transform: (chunk: Buffer, _encoding, pass) => pass(this.hold(reply, chunk.length), chunk),
      });
      // Fastify stops listening once it has refused a body.
      counter.on('error', () => payload.resume());
      done(this.hold(reply, REQUEST_BYTES) ?? null, payload.pipe(counter));
    });
    scope.addHook('onSend', (_request, reply, payload, done) => {
      // Node restarts this timer whenever the client reads something.
      reply.raw.setTimeout(READ_TIMEOUT_MS, () => reply.raw.destroy());
      const bytes = this.countedReplies.has(reply) ? 0 : bytesHeldBy(payload);
      // A small reply fits in the system's buffers and is not counted, so errors always get out.
      const refusal = bytes > REQUEST_BYTES ? this.hold(reply, bytes) : undefined;
      if (refusal) done(refusal);
      else done(null, payload);
    });
  }

  /** Counts bytes as held until the reply ends. If they don't fit, it returns the error to send. */
  hold(reply: FastifyReply, bytes: number): StagecoachError | undefined {
    const earlier = this.open.get(reply);
    if (earlier === undefined) return undefined;
    if (this.heldBytes + bytes > MAX_HELD_BYTES) {
      const message = `The open requests hold ${formatSize(this.heldBytes)}; with this one they would pass ${formatSize(MAX_HELD_BYTES)}.`;
      const remedy = 'Send fewer at a time, and read their replies.';
      return new StagecoachError('too_many_requests', message, remedy);
    }
    this.open.set(reply, earlier + bytes);
    this.heldBytes += bytes;
    return undefined;
  }

  /** Counts a reply before or while its route makes it, and throws if the reply doesn't fit. */
  holdReply(reply: FastifyReply, bytes: number): void {
    const refusal = this.hold(reply, bytes);
    if (refusal) throw refusal;
    this.countedReplies.add(reply);
  }
}

function bytesHeldBy(payload: unknown): number {
  if (payload instanceof Readable) return STREAM_BYTES;
  return typeof payload === 'string' || Buffer.isBuffer(payload) ? Buffer.byteLength(payload) : 0;
}
