// Meshnet's three routes, which serve this host's shard. They answer 404 while it has none.
import { Readable } from 'node:stream';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { unlessAborted } from '../../../shared/waiting.ts';
import type { Host } from '../../host.ts';
import type { Hidden, Shard } from '../../host/shard/shard.ts';
import { promptsOf } from '../../tasks/generator.ts';
import { inGivenNames } from '../../tasks/text/foreign-fields.ts';
import {
  parseGenerationRequest,
  requestSchema,
  type GenerationRequest,
} from '../../tasks/text/request.ts';
import { refuseUnserved, type Unserved } from '../../tasks/text/unserved.ts';
import { BODY_LIMITS, bytesOfBody, invalid, parseRequest, takeBytes } from '../bodies.ts';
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

const bound = z.string('expected an integer').regex(/^-?\d+$/, 'expected an integer');

const downloadQuerySchema = z.object({
  model: z.string().optional().describe("Its name or its id; by default the shard's"),
  shard_start: bound,
  shard_end: bound.describe('The last layer, which is included'),
});

export function downloadRoute(app: FastifyInstance, host: Host): void {
  const options = documented('The shard as a tar that "stagecoach add" imports', {
    query: downloadQuerySchema,
    reply: { 'application/x-tar': z.unknown() },
    replyHeaders: z.object({
      'X-Meshnet-Shard-Checksum': z.string().describe("The tar's SHA-256"),
    }),
  });
  app.get('/v1/shards/download', options, async ({ query }, reply) => {
    const { shard, archive } = await host.shard.load();
    const { id, name } = shard.model;
    const { first, last } = shard.name;
    const asked = parseRequest(downloadQuerySchema, query, 'The query', REMEDY);
    const isThisShard =
      [id, name].includes(asked.model ?? id) &&
      Number(asked.shard_start) === first &&
      Number(asked.shard_end) === last;
    if (!isThisShard) {
      const message = `This host has no such shard. It has layers ${first} to ${last} of "${name}".`;
      throw new StagecoachError('not_found', message, 'Ask for those, or ask another host.');
    }
    const checkShared = (): void => {
      if (!host.store.isPrivate(id)) return;
      const message = `"${name}" is private, so its weights are not given out.`;
      throw new StagecoachError('forbidden', message, 'Its owner can share it.');
    };
    checkShared();
    const checksum = await archive.checksum();
    // A download can take hours, and the owner may make the model private meanwhile.
    async function* whileShared(): AsyncGenerator<Buffer> {
      for await (const chunk of archive.read()) {
        checkShared();
        yield chunk;
      }
    }
    return reply
      .type('application/x-tar')
      .headers({
        'content-length': archive.bytes,
        'content-disposition': `attachment; filename="shard-${first}-${last}.tar"`,
        'X-Meshnet-Shard-Checksum': checksum,
      })
      .send(Readable.from(whileShared(), { objectMode: false }));
  });
}

/** A step gives only the model's likeliest token, so these fields may have only neutral values. */
const UNSERVED_BY_STEP: Unserved = {
  echo: [false],
  frequency_penalty: [0],
  json_schema: [],
  logit_bias: [],
  logprobs: [false],
  lora_path: [],
  min_completion_tokens: [0],
  min_new_tokens: [0],
  min_tokens: [0],
  n: [1],
  presence_penalty: [0],
  regex: [],
  repetition_penalty: [1],
  response_format: [{ type: 'text' }],
  return_hidden_states: [false],
  return_logprob: [false],
  stream: [false],
  structural_tag: [],
  temperature: [0],
  token_ids_logprob: [],
  tool_choice: ['auto', 'none'],
  top_logprobs: [0],
  top_logprobs_num: [0],
};

const context = z.unknown().optional().describe('Passed along unread');

const activationsSchema = z.object({
  shape: z.array(z.int().positive()).max(32),
  dtype: wireDtypeSchema,
  data: z.string().meta({ contentEncoding: 'base64' }),
  context,
});

const stepRequestSchema = z.object({
  messages: requestSchema.shape.messages
    .nullable()
    .describe('For a shard from layer 0, as in a chat'),
  activations: activationsSchema.nullish().describe('For any other: what the one before answered'),
  context,
});
type StepRequest = z.infer<typeof stepRequestSchema>;

const stepReplySchema = z.union([
  z.object({ text: z.string().describe('The likeliest next token'), token_id: z.int() }),
  z.object({ activations: activationsSchema }),
]);

/** Reads the body as a chat request, for the fields that shape the prompt, such as `tools`. */
function chatIn(body: unknown): GenerationRequest {
  const chat = parseGenerationRequest(body);
  try {
    refuseUnserved(chat, UNSERVED_BY_STEP);
  } catch (error) {
    throw inGivenNames(error, chat.givenNames);
  }
  return { ...chat, input_ids: undefined, prompt: undefined, text: undefined };
}

async function inputOf(
  host: Host,
  shard: Shard,
  { messages, activations }: StepRequest,
  chat: GenerationRequest,
  signal: AbortSignal,
): Promise<number[] | Hidden> {
  const start = `This shard starts at layer ${shard.name.first}`;
  if (shard.name.first === 0) {
    if (!messages) throw invalid(`${start}, so it takes "messages".`, REMEDY, 'messages');
    const [{ manifest }, context] = [shard.model, shard.context];
    const tokenizer = host.text.tokenizerOf(manifest, signal);
    return at(await promptsOf({ tokenizer, manifest, request: chat, context }), 0).ids;
  }
  if (!activations) throw invalid(`${start}, so it takes "activations".`, REMEDY, 'activations');
  const { shape, dtype, data } = activations;
  checkShape(shard, shape, 'activations.shape');
  // Node's decoder would skip what is not base64.
  if (/[^\w+/=\s-]/.test(data))
    throw invalid('The data is not base64.', REMEDY, 'activations.data');
  return decodeHidden(dtype, shape, Buffer.from(data, 'base64'));
}

export function stepRoute(app: FastifyInstance, host: Host): void {
  const schemas = { body: stepRequestSchema, reply: stepReplySchema };
  const options = documented('One step over the shard, in JSON', schemas);
  app.post('/v1/infer', { ...options, bodyLimit: BODY_LIMITS.tensors }, ({ body, ip }, reply) =>
    host.track(clientGone(reply), async (signal): Promise<z.infer<typeof stepReplySchema>> => {
      const { shard } = await unlessAborted(host.shard.load(), signal);
      const { manifest } = shard.model;
      const request = parseRequest(stepRequestSchema, body, 'The request', REMEDY);
      const input = await inputOf(host, shard, request, chatIn(body), signal);
      const result = await shard.infer(ip, input, signal);
      if (typeof result === 'number') {
        const { decode } = host.text.tokenizerOf(manifest, signal);
        const texts = await decode([[result]], { skipsSpecial: false });
        return { text: at(texts, 0), token_id: result };
      }
      const dtype = request.activations?.dtype ?? 'float32';
      const activations = {
        shape: [1, result.length / manifest.hidden_size, manifest.hidden_size],
        dtype,
        data: Buffer.from(encodeHidden(dtype, result)).toString('base64'),
        context: request.activations?.context ?? request.context ?? {},
      };
      return { activations };
    }),
  );
}
