import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { messageOf } from '../../../shared/errors.ts';
import { unlessAborted } from '../../../shared/waiting.ts';
import type { Host } from '../../host.ts';
import { bytesOfBody, invalid, parseRequest, takeBytes } from '../bodies.ts';
import type { Intake } from '../intake.ts';
import { BYTES, documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';
import {
  checkShape,
  decodeHidden,
  encodeHidden,
  REMEDY,
  wireBytes,
  wireDtypeSchema,
} from './activations.ts';
import { packIfItPays, unpackZstd } from './compression.ts';

const required = z.string('it is missing');
const count = required.regex(/^\d{1,9}$/, 'expected a whole number');

/** The headers that every request must have, and that the reply repeats. */
const echoedHeadersSchema = z.object({
  'X-Meshnet-Shape': required
    .regex(/^[1-9]\d{0,8}( *, *[1-9]\d{0,8}){0,31}$/, 'expected sizes above 0, with commas')
    .describe('Of this chunk: 1,TOKENS,HIDDEN'),
  'X-Meshnet-Dtype': wireDtypeSchema,
  'X-Meshnet-Session': required.min(1).max(1000).describe('Names the sequence'),
  'X-Meshnet-Chunk-Index': count.describe('Chunk 0 of a prefill starts the sequence'),
  'X-Meshnet-Chunk-Total': count,
});

const forwardHeadersSchema = echoedHeadersSchema.extend({
  'X-Meshnet-Encoding': z.enum(['zstd', 'identity', '']).optional(),
  'X-Meshnet-Hop-Index': count.optional(),
  'X-Meshnet-Cache': z.string().optional().describe('"decode"; anything else is prefill'),
  'X-Meshnet-Compression-Route': z.string().default('lan'),
});

function parseHeaders(given: Record<string, unknown>): z.output<typeof forwardHeadersSchema> {
  const named = forwardHeadersSchema
    .keyof()
    .options.map((name) => [name, given[name.toLowerCase()]]);
  const headers = parseRequest(forwardHeadersSchema, Object.fromEntries(named), 'A header', REMEDY);
  const { 'X-Meshnet-Chunk-Index': index, 'X-Meshnet-Chunk-Total': total } = headers;
  if (Number(index) < Number(total)) return headers;
  const message = `There is no chunk ${index} of ${total}: they count from 0.`;
  throw invalid(message, REMEDY, 'X-Meshnet-Chunk-Index');
}

function unpack(body: Buffer, bytes: number): Promise<Uint8Array> {
  return unpackZstd(body, bytes).catch((error: unknown) => {
    const message = `The body is not zstd of the shape's ${bytes} bytes: ${messageOf(error)}.`;
    throw invalid(message, REMEDY);
  });
}

export function forwardRoute(app: FastifyInstance, host: Host, intake: Intake): void {
  takeBytes(app);
  app.addHook('onSend', (_request, reply, _payload, done) => {
    reply.header('X-Meshnet-Wire', '2');
    done();
  });
  const options = documented("Runs the shard's layers on a raw little-endian tensor", {
    headers: forwardHeadersSchema,
    body: BYTES,
    reply: BYTES,
    replyHeaders: echoedHeadersSchema.extend({
      'X-Meshnet-Wire': z.literal('2'),
      'X-Meshnet-Encoding': z.literal('zstd').optional(),
    }),
  });
  app.post('/forward', options, (request, reply) =>
    host.track(clientGone(reply), async (signal) => {
      const { shard } = await unlessAborted(host.shard.load(), signal);
      const headers = parseHeaders(request.headers);
      const { 'X-Meshnet-Dtype': dtype, 'X-Meshnet-Session': session } = headers;
      const shape = headers['X-Meshnet-Shape'].split(',').map(Number);
      checkShape(shard, shape, 'X-Meshnet-Shape');
      // The reply is counted first: a refusal after the run would leave the tokens in the session.
      intake.holdReply(reply, wireBytes(dtype, shape));
      const body = bytesOfBody(request);
      const isPacked = headers['X-Meshnet-Encoding'] === 'zstd';
      const data = isPacked ? await unpack(body, wireBytes(dtype, shape)) : body;
      const isDecode = headers['X-Meshnet-Cache'] === 'decode';
      const starts = !isDecode && Number(headers['X-Meshnet-Chunk-Index']) === 0;

      const hidden = decodeHidden(dtype, shape, data);
      const plain = await shard.forward(
        { client: request.ip, name: session, starts },
        hidden,
        (result) => encodeHidden(dtype, result),
        signal,
      );
      const packed = await packIfItPays(plain, headers['X-Meshnet-Compression-Route'], isDecode);
      if (packed) reply.header('X-Meshnet-Encoding', 'zstd');
      reply.headers(echoedHeadersSchema.parse(headers)).type('application/octet-stream');
      return packed ?? plain;
    }),
  );
}
