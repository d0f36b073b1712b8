import { z } from 'zod';
import { requestSchema } from '../../tasks/text/request.ts';
import { embeddingsRequestSchema } from '../embeddings.ts';
import { inferRequestSchema } from '../inference-wire.ts';
import {
  healthSchema,
  modelListSchema,
  modelSchema,
  readinessSchema,
  serverInfoSchema,
  versionSchema,
} from '../information.ts';
import { downloadQuerySchema } from '../meshnet/download.ts';
import { echoedHeadersSchema, forwardHeadersSchema } from '../meshnet/forward.ts';
import { stepReplySchema, stepRequestSchema } from '../meshnet/infer.ts';
import { profileStartedSchema, profileStoppedSchema } from '../profile.ts';
import {
  chatCompletionChunkSchema,
  chatCompletionSchema,
  completionChunkSchema,
  completionSchema,
  embeddingsReplySchema,
} from '../replies.ts';

/** A schema for each media type. Null is bytes or text that has none. */
export type Content = Readonly<Record<string, z.ZodType | null>>;

export interface Operation {
  readonly method: 'get' | 'post';
  readonly path: string;
  readonly summary: string;
  readonly query?: z.ZodObject;
  readonly headers?: z.ZodObject;
  readonly body?: Content;
  readonly reply: Content;
  readonly replyHeaders?: z.ZodObject;
  /** Where failures do not have OpenAI's form. */
  readonly failure?: z.ZodType;
}

const BYTES = { 'application/octet-stream': null };

const json = (schema: z.ZodType | null): Content => ({ 'application/json': schema });

function get(path: string, summary: string, reply: z.ZodType | null): Operation {
  return { method: 'get', path, summary, reply: json(reply) };
}

function post(path: string, summary: string, body: z.ZodType | null, reply: z.ZodType): Operation {
  return { method: 'post', path, summary, body: body ? json(body) : undefined, reply: json(reply) };
}

/** Of a stream, the schema is that of each event's data before the closing [DONE]. */
function streamed(operation: Operation, chunk: z.ZodType): Operation {
  return { ...operation, reply: { ...operation.reply, 'text/event-stream': chunk } };
}

const TEXT: Operation[] = [
  streamed(
    post('/v1/chat/completions', 'Answers a chat', requestSchema, chatCompletionSchema),
    chatCompletionChunkSchema,
  ),
  streamed(
    post('/v1/completions', 'Continues a prompt', requestSchema, completionSchema),
    completionChunkSchema,
  ),
  post('/generate', 'Continues a prompt, and never streams', requestSchema, completionSchema),
  post(
    '/v1/embeddings',
    "A text encoder's vectors",
    embeddingsRequestSchema,
    embeddingsReplySchema,
  ),
];

const SERVER: Operation[] = [
  get('/health', 'Whether the server is up', healthSchema),
  {
    ...get('/readiness', '503 until a model can be served', healthSchema),
    failure: readinessSchema,
  },
  get('/version', "The server's version", versionSchema),
  get('/server_info', 'What the server is doing', serverInfoSchema),
  ...['/v1/models', '/models'].map((path) =>
    get(path, 'The models; language models that can be served come first', modelListSchema),
  ),
  get('/v1/models/{name}', 'One model', modelSchema),
  { ...get('/metrics', "Metrics in Prometheus' format", null), reply: { 'text/plain': null } },
  post('/start_profile', 'Starts to record every run and hop', null, profileStartedSchema),
  post('/stop_profile', 'Writes what was recorded as a Chrome trace', null, profileStoppedSchema),
  get('/openapi.json', 'This document', null),
];

const TENSORS: Operation[] = [
  get('/v2', "The server's name and extensions", null),
  get('/v2/health/live', 'Whether the server is up', null),
  get('/v2/health/ready', 'Whether it takes requests', null),
  ...['/v2/models/{name}', '/v2/models/{name}/versions/{version}'].flatMap((path): Operation[] => [
    get(path, "A graph's inputs and outputs", null),
    get(`${path}/ready`, '200 if the graph is loaded or could be', null),
    {
      method: 'post',
      path: `${path}/infer`,
      summary: 'Runs a graph, by the Open Inference Protocol',
      body: { ...json(inferRequestSchema), ...BYTES },
      reply: { ...json(null), ...BYTES },
    },
  ]),
].map((operation) => ({ ...operation, failure: z.object({ error: z.string().optional() }) }));

const MESHNET: Operation[] = [
  {
    method: 'post',
    path: '/forward',
    summary: "Runs the shard's layers on a raw little-endian tensor",
    headers: forwardHeadersSchema,
    body: BYTES,
    reply: BYTES,
    replyHeaders: echoedHeadersSchema.extend({
      'X-Meshnet-Wire': z.literal('2'),
      'X-Meshnet-Encoding': z.literal('zstd').optional(),
    }),
  },
  {
    ...get('/v1/shards/download', 'The shard as a tar that "stagecoach add" imports', null),
    query: downloadQuerySchema,
    reply: { 'application/x-tar': null },
    replyHeaders: z.object({
      'X-Meshnet-Shard-Checksum': z.string().describe("The tar's SHA-256"),
    }),
  },
  post('/v1/infer', 'One step over the shard, in JSON', stepRequestSchema, stepReplySchema),
];

/** Every route for clients, by its tag. A test compares this with what the server has. */
export const OPERATIONS: Readonly<Record<string, readonly Operation[]>> = {
  Text: TEXT,
  Server: SERVER,
  Tensors: TENSORS,
  Meshnet: MESHNET,
};
