import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { parseOrThrow } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { unlessAborted } from '../../../shared/waiting.ts';
import { promptsOf } from '../../generate/prompt.ts';
import { parseGenerationRequest, requestSchema } from '../../generate/request.ts';
import type { Host } from '../../host.ts';
import type { Hidden, Shard } from '../../host/shard/shard.ts';
import { BODY_LIMITS } from '../bodies.ts';
import { clientGone } from '../streaming.ts';
import {
  checkShape,
  decodeHidden,
  encodeHidden,
  invalid,
  REMEDY,
  wireDtypeSchema,
} from './activations.ts';

const context = z.unknown().optional().describe('Passed along unread');

const activationsSchema = z.object({
  shape: z.array(z.int().positive()).max(32),
  dtype: wireDtypeSchema,
  data: z.string().meta({ contentEncoding: 'base64' }),
  context,
});

export const stepRequestSchema = z.object({
  messages: requestSchema.shape.messages
    .nullable()
    .describe('For a shard from layer 0, as in a chat'),
  activations: activationsSchema.nullish().describe('For any other: what the one before answered'),
  context,
});
type StepRequest = z.infer<typeof stepRequestSchema>;

export const stepReplySchema = z.union([
  z.object({ text: z.string().describe('The likeliest next token'), token_id: z.int() }),
  z.object({ activations: activationsSchema }),
]);

async function inputOf(
  host: Host,
  shard: Shard,
  { messages, activations }: StepRequest,
  signal: AbortSignal,
): Promise<number[] | Hidden> {
  const start = `This shard starts at layer ${shard.name.first}`;
  if (shard.pieces.embedding) {
    if (!messages) throw invalid(`${start}, so it takes "messages".`, 'messages');
    const request = parseGenerationRequest({ messages });
    return at(await promptsOf(host.text, shard.model.manifest, request, shard.context, signal), 0)
      .ids;
  }
  if (!activations) throw invalid(`${start}, so it takes "activations".`, 'activations');
  const { shape, dtype, data } = activations;
  checkShape(shard, shape, 'activations.shape');
  // Node's decoder would skip what is not base64.
  if (/[^\w+/=\s-]/.test(data)) throw invalid('The data is not base64.', 'activations.data');
  return decodeHidden(dtype, shape, Buffer.from(data, 'base64'));
}

export function stepRoute(app: FastifyInstance, host: Host): void {
  app.post('/v1/infer', { bodyLimit: BODY_LIMITS.tensors }, ({ body }, reply) =>
    host.track(clientGone(reply), async (signal): Promise<z.infer<typeof stepReplySchema>> => {
      const { shard } = await unlessAborted(host.shard.load(), signal);
      const { manifest } = shard.model;
      const request = parseOrThrow(stepRequestSchema, body, {
        code: 'invalid_request',
        subject: 'The request',
        remedy: REMEDY,
      });
      const result = await shard.infer(await inputOf(host, shard, request, signal), signal);
      if (typeof result === 'number') {
        const decoding = {
          skipsSpecial: false,
          spacesSpecial: false,
          shown: [],
          keepsThoughts: false,
        };
        const texts = await host.text.decode(manifest, [[result]], decoding, signal);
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
