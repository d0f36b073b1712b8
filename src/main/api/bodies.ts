import type { FastifyInstance, FastifyRequest } from 'fastify';
import { GIB, MIB } from '../../shared/sizes.ts';

/** The most bytes that a request's body may have, by what the route takes. */
export const BODY_LIMITS = { json: 8 * MIB, tensors: 256 * MIB, owner: GIB } as const;

/** Reads bodies as JSON, whatever type a client declares: curl -d sends JSON as a form. */
export function takeJson(app: FastifyInstance): void {
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('*', { parseAs: 'string' }, app.getDefaultJsonParser('error', 'ignore'));
}

/** Leaves bodies as bytes, in the routes that are added after this. */
export function takeBytes(app: FastifyInstance, limit: number = BODY_LIMITS.tensors): void {
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('*', { parseAs: 'buffer' }, (_request, body, done) => done(null, body));
  // On the route rather than on the parser, so that a refusal can state it.
  app.addHook('onRoute', (route) => void (route.bodyLimit = limit));
}

export function bytesOfBody({ body }: FastifyRequest): Buffer {
  return Buffer.isBuffer(body) ? body : Buffer.alloc(0);
}
