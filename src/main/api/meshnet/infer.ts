import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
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
import { BODY_LIMITS, invalid, parseRequest } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';
import { checkShape, decodeHidden, encodeHidden, REMEDY, wireDtypeSchema } from './activations.ts';

/** A step gives only the model's likeliest token, so these fields may have only neutral values. */
const UNSERVED_BY_STEP: Unserved = {
  echo: [false],
  frequency_penalty: [0],
  json_schema: [],
  logit_bias: [],
  logprobs: [false],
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

const VERBATIM = { skipsSpecial: false, spacesSpecial: false, shown: [], keepsThoughts: false };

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
    const { model, context } = shard;
    const parts = { program: host.text, manifest: model.manifest, request: chat, context, signal };
    return at(await promptsOf(parts), 0).ids;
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
        const texts = await host.text.decode(manifest, [[result]], VERBATIM, signal);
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
