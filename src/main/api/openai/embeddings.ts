import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { tokenId } from '../../../shared/decoder/step.ts';
import type { Host } from '../../host.ts';
import { embed, EMBEDDING } from '../../tasks/embedding.ts';
import { MAX_INPUTS } from '../../tasks/task.ts';
import { isEmpty, refuseUnserved, UNSERVED_BY_EMBEDDINGS } from '../../tasks/text/unserved.ts';
import { invalid, parseRequest } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';

const ids = z.array(tokenId).min(1);
const oneOrMany = <One extends z.ZodType>(one: One, what: string): z.ZodType<z.output<One>[]> =>
  z.union(
    [one.transform((input) => [input]), z.array(one).min(1).max(MAX_INPUTS)],
    `expected ${what}, or a list of up to ${MAX_INPUTS} of them`,
  );

const embeddingsRequestSchema = z.object({
  model: z.string().nullish(),
  input: oneOrMany(z.union([z.string(), ids]), 'a text or token ids').nullish(),
  input_ids: oneOrMany(ids, 'a list of token ids').nullish(),
  prompt_name: z.string().nullish(),
  truncate: z.boolean().nullish(),
  dimensions: z.int().positive().nullish(),
  encoding_format: z.enum(['float', 'base64']).nullish(),
});
type EmbeddingsRequest = z.infer<typeof embeddingsRequestSchema>;

const embeddingsReplySchema = z.object({
  object: z.literal('list'),
  model: z.string(),
  data: z.array(
    z.object({
      object: z.literal('embedding'),
      index: z.int().nonnegative(),
      embedding: z.union([z.array(z.number()), z.base64()]),
      truncated: z.literal(true).optional(),
    }),
  ),
  usage: z.object({ prompt_tokens: z.int().nonnegative(), total_tokens: z.int().nonnegative() }),
});

function readRequest(body: unknown): EmbeddingsRequest & { inputs: (string | number[])[] } {
  refuseUnserved(body, UNSERVED_BY_EMBEDDINGS);
  const fields = { ...((body instanceof Object ? body : {}) as Record<string, unknown>) };
  // OpenAI's clients always send an `input`.
  if (!isEmpty(fields.input_ids) && isEmpty(fields.input)) delete fields.input;
  const request = parseRequest(embeddingsRequestSchema, fields);
  const inputs = request.input ?? request.input_ids;
  if (!inputs || (request.input && request.input_ids))
    throw invalid('The request needs either "input" or "input_ids".', undefined, 'input');
  if (request.prompt_name && inputs.some((input) => typeof input !== 'string')) {
    const message = 'Token ids are used as they are, so "prompt_name" can\'t apply to them.';
    throw invalid(message, 'Send text.', 'prompt_name');
  }
  return { ...request, inputs };
}

export function embeddingRoutes(app: FastifyInstance, host: Host): void {
  const schemas = { body: embeddingsRequestSchema, reply: embeddingsReplySchema };
  app.post(
    '/v1/embeddings',
    documented("A text encoder's vectors", schemas),
    async ({ body }, reply) => {
      const request = readRequest(body);
      const wanted = {
        inputs: request.inputs,
        hasOwnIds: Boolean(request.input_ids),
        promptName: request.prompt_name ?? undefined,
        truncate: request.truncate ?? undefined,
        dimensions: request.dimensions ?? undefined,
      };
      const { model, vectors, tokenCount, truncated } = await host.track(
        clientGone(reply),
        (signal) =>
          host.tasks.withModel(EMBEDDING, request.model ?? undefined, { signal }, async (job) => ({
            ...(await embed(job, wanted)),
            model: job.model.name,
          })),
      );
      const data = vectors.map((vector, index) => ({
        object: 'embedding',
        index,
        embedding:
          request.encoding_format === 'base64'
            ? Buffer.from(vector.buffer).toString('base64')
            : [...vector],
        ...(truncated.includes(index) && { truncated: true }),
      }));
      const usage = { prompt_tokens: tokenCount, total_tokens: tokenCount };
      return { object: 'list', model, data, usage };
    },
  );
}
