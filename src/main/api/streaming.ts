import type { FastifyReply } from 'fastify';

/** A client that has stopped reading holds a slot, or its reply's memory. */
export const READ_TIMEOUT_MS = 60_000;

/** Aborts when the client goes away. */
export function clientGone(reply: FastifyReply): AbortSignal {
  const controller = new AbortController();
  if (reply.raw.destroyed) controller.abort();
  reply.raw.once('close', () => controller.abort());
  return controller.signal;
}

/** Takes the reply over from Fastify, and sends its headers. */
export function startStream(reply: FastifyReply, contentType: string): void {
  reply.hijack();
  reply.raw.writeHead(200, { 'content-type': contentType, 'cache-control': 'no-store' });
  reply.raw.flushHeaders();
}

/** Resolves when there is room for more, or the client has gone. */
export async function write({ raw }: FastifyReply, data: string | Uint8Array): Promise<void> {
  if (raw.destroyed || raw.write(data)) return;
  await new Promise<void>((resolve) => {
    const timer = setTimeout(() => raw.destroy(), READ_TIMEOUT_MS);
    const done = (): void => {
      clearTimeout(timer);
      raw.off('drain', done).off('close', done);
      resolve();
    };
    raw.on('drain', done).on('close', done);
  });
}
