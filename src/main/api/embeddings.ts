import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { tokenId } from '../../shared/decoder/step.ts';
import { parseOrThrow } from '../../shared/errors.ts';
import type { Host } from '../host.ts';
import { clientGone } from './streaming.ts';

const MAX_INPUTS = 2048;

const one = z.union([z.string(), z.array(tokenId).min(1)]);
export const embeddingsRequestSchema = z.object({
  model: z.string().nullish(),
  input: z.union(
    [one.transform((input) => [input]), z.array(one).min(1).max(MAX_INPUTS)],
    `expected a text or token ids, or a list of up to ${MAX_INPUTS} of them`,
  ),
  dimensions: z.int().positive().nullish(),
  encoding_format: z.enum(['float', 'base64']).nullish(),
});

export function embeddingRoutes(app: FastifyInstance, host: Host): void {
  app.post('/v1/embeddings', async ({ body }, reply) => {
    const request = parseOrThrow(embeddingsRequestSchema, body, {
      code: 'invalid_request',
      subject: 'The request',
      remedy: 'See docs/api.md.',
    });
    const wanted = {
      model: request.model ?? undefined,
      inputs: request.input,
      dimensions: request.dimensions ?? undefined,
    };
    const { model, vectors, tokenCount } = await host.track(clientGone(reply), (signal) =>
      host.embedder.embed(wanted, signal),
    );
    const data = vectors.map((vector, index) => ({
      object: 'embedding',
      index,
      embedding:
        request.encoding_format === 'base64'
          ? Buffer.from(vector.buffer).toString('base64')
          : [...vector],
    }));
    return {
      object: 'list',
      model,
      data,
      usage: { prompt_tokens: tokenCount, total_tokens: tokenCount },
    };
  });
}
