import type { FastifyInstance, FastifyRequest } from 'fastify';
import type { z } from 'zod';
import { messageOf, parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess, type JsonLimits } from '../../shared/json-limits.ts';
import { formatSize, GIB, MIB } from '../../shared/sizes.ts';
import { keepWritten } from '../../shared/written-json.ts';

/** The most bytes that a request's body may have, by what the route takes. */
export const BODY_LIMITS = {
  json: 8 * MIB,
  chat: 64 * MIB,
  tensors: 256 * MIB,
  owner: GIB,
} as const;

const SEE_DOCS = 'See docs/api.md.';

export function invalid(message: string, remedy = SEE_DOCS, param?: string): StagecoachError {
  return new StagecoachError('invalid_request', message, remedy, param);
}

/** Checks a part of a request against its schema, and throws an error that names the wrong field. */
export function parseRequest<Schema extends z.ZodType>(
  schema: Schema,
  value: unknown,
  subject = 'The request',
  remedy = SEE_DOCS,
): z.output<Schema> {
  return parseOrThrow(schema, value, { code: 'invalid_request', subject, remedy });
}

export function checkJson(bytes: Uint8Array, limits: JsonLimits): void {
  const excess = jsonExcess(bytes, limits);
  if (excess === undefined) return;
  const message = `The body's JSON is over a limit: ${excess}.`;
  const remedy = 'Send less in one request, and large tensors as binary data.';
  throw invalid(message, remedy);
}

/** A chat's body may be larger than other JSON only by its pictures. */
export function checkSizeBesidePictures(body: unknown): void {
  const withoutPictures = (key: string, value: unknown): unknown =>
    key === 'image_url' ? '' : value;
  if (Buffer.byteLength(JSON.stringify(body ?? null, withoutPictures)) <= BODY_LIMITS.json) return;
  throw tooLarge('Beside its pictures, the body', 'a chat');
}

/** For a body past the limit for JSON, on a route that takes larger files. It is answered as Fastify's own refusal is. */
export function tooLarge(subject: string, taker: string): Error {
  const message = `${subject} is larger than the ${formatSize(BODY_LIMITS.json)} that ${taker} takes`;
  return Object.assign(new Error(message), { statusCode: 413 });
}

/** Says why Fastify's parser refused a text. Its own message is the same for both causes. */
function refusalOf(text: string): StagecoachError {
  try {
    JSON.parse(text);
  } catch (error) {
    return invalid(`The body is not valid JSON: ${messageOf(error)}.`);
  }
  const message = 'The body has a key "__proto__", which no object in a request may have.';
  return invalid(message, 'Give it another name.');
}

/** Reads bodies as JSON, whatever type a client declares: curl -d sends JSON as a form. */
export function takeJson(app: FastifyInstance): void {
  app.removeAllContentTypeParsers();
  const parse = app.getDefaultJsonParser('error', 'ignore');
  app.addContentTypeParser<Buffer>('*', { parseAs: 'buffer' }, (request, body, done) => {
    checkJson(body, JSON_LIMITS.message);
    const text = new TextDecoder().decode(body);
    void parse(request, text, (error, value: unknown) => {
      // A chat template must show tools and variables to the model just as the client wrote them.
      const isChat = value instanceof Object && ('messages' in value || 'tools' in value);
      done(error && refusalOf(text), isChat ? keepWritten(value, text) : value);
    });
  });
}

/** Leaves bodies as bytes, in the routes that are added after this. */
export function takeBytes(app: FastifyInstance, limit: number = BODY_LIMITS.tensors): void {
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('*', { parseAs: 'buffer' }, (_request, body, done) => done(null, body));
  // The limit is set on the route, not on the parser, so that the error message can state it.
  app.addHook('onRoute', (route) => void (route.bodyLimit = limit));
}

export function bytesOfBody({ body }: FastifyRequest): Buffer {
  return Buffer.isBuffer(body) ? body : Buffer.alloc(0);
}
