import type { IncomingMessage } from 'node:http';
import type { Socket } from 'node:net';
import { Transform } from 'node:stream';
import { finished } from 'node:stream/promises';
import type { FastifyInstance, FastifyReply } from 'fastify';
import { StagecoachError } from '../../shared/errors.ts';
import { formatSize, GIB, KIB } from '../../shared/sizes.ts';

const MAX_HELD_BYTES = GIB;
/** What a request counts as besides its body. It leaves room for the longest queue that can be set. */
const REQUEST_BYTES = 64 * KIB;
const BODY_TIMEOUT_MS = 300_000;
const MAX_PIPELINED = 64;

/**
 * Serves the requests of one connection in turn. Node starts them all at once, and never tells those
 * behind the first that their client has gone, so they would keep their slots.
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
 * Keeps a connection until a refused body has ended. To close it sooner resets it, and a client that
 * is still sending would see a broken pipe in place of the refusal.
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

/** Bounds what the open requests of all clients hold together. */
export class Intake {
  private heldBytes = 0;
  private readonly open = new Map<FastifyReply, number>();

  watch(scope: FastifyInstance): void {
    scope.addHook('preParsing', ({ method, raw }, reply, payload, done) => {
      if (method !== 'POST' || reply.raw.destroyed) {
        done(null, payload);
        return;
      }
      const deadline = limitArrival(raw);
      this.open.set(reply, 0);
      reply.raw.once('close', () => {
        clearTimeout(deadline);
        this.heldBytes -= this.open.get(reply) ?? 0;
        this.open.delete(reply);
        // What is left of a refused body must be read, or the connection's next request is not.
        payload.unpipe().resume();
      });
      const counter = new Transform({
        transform: (chunk: Buffer, _encoding, pass) => pass(this.hold(reply, chunk.length), chunk),
      });
      // Fastify stops listening once it has refused a body.
      counter.on('error', () => payload.resume());
      done(this.hold(reply, REQUEST_BYTES) ?? null, payload.pipe(counter));
    });
  }

  /** Counts bytes until the reply ends, or returns the refusal. */
  hold(reply: FastifyReply, bytes: number): StagecoachError | undefined {
    const earlier = this.open.get(reply);
    if (earlier === undefined) return undefined;
    if (this.heldBytes + bytes > MAX_HELD_BYTES) {
      const message = `The open requests hold ${formatSize(this.heldBytes)}; with this one they would pass ${formatSize(MAX_HELD_BYTES)}.`;
      return new StagecoachError('too_many_requests', message, 'Send fewer at a time.');
    }
    this.open.set(reply, earlier + bytes);
    this.heldBytes += bytes;
    return undefined;
  }
}
