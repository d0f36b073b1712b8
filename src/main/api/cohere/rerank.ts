// The reranking API of Cohere, which Jina and most local servers follow.
import { randomUUID } from 'node:crypto';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { at } from '../../../shared/lists.ts';
import type { Host } from '../../host.ts';
import { rank, RANKING } from '../../tasks/ranking.ts';
import { MAX_INPUTS } from '../../tasks/task.ts';
import { parseRequest } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';

const requestSchema = z.object({
  model: z.string().nullish(),
  query: z.string(),
  documents: z
    .array(
      z.union(
        [z.string(), z.object({ text: z.string() }).transform(({ text }) => text)],
        'expected a text, or {"text"}',
      ),
    )
    .max(MAX_INPUTS),
  top_n: z.int().positive().nullish(),
  return_documents: z.boolean().nullish(),
  max_tokens_per_doc: z.int().positive().nullish(),
  truncate: z.boolean().nullish(),
  // These would change the scores, so they are not passed over.
  rank_fields: z.array(z.literal('text', 'only "text" is ranked')).nullish(),
  max_chunks_per_doc: z.literal(1, 'a long document is cut, and not split').nullish(),
});

const replySchema = z.object({
  id: z.string(),
  model: z.string(),
  results: z.array(
    z.object({
      index: z.int().nonnegative(),
      relevance_score: z.number(),
      document: z.object({ text: z.string() }).optional(),
      truncated: z.literal(true).optional(),
    }),
  ),
  usage: z.object({ total_tokens: z.int().nonnegative() }),
});

export function rerankRoutes(app: FastifyInstance, host: Host): void {
  const options = documented('Orders documents by how well they answer a query', {
    body: requestSchema,
    reply: replySchema,
  });
  for (const path of ['/v1/rerank', '/v2/rerank', '/rerank'])
    app.post(path, options, ({ body }, reply) => {
      const request = parseRequest(requestSchema, body);
      const parameters = {
        top_k: request.top_n ?? undefined,
        max_tokens_per_doc: request.max_tokens_per_doc ?? undefined,
        truncate: request.truncate ?? undefined,
      };
      return host.track(clientGone(reply), (signal) =>
        host.tasks.withModel(RANKING, request.model ?? undefined, { signal }, async (job) => {
          const { ranked, tokenCount, truncated } = await rank(job, request, parameters);
          const results = ranked.map(({ index, score }) => ({
            index,
            relevance_score: score,
            ...(request.return_documents && { document: { text: at(request.documents, index) } }),
            ...(truncated.includes(index) && { truncated: true }),
          }));
          const usage = { total_tokens: tokenCount };
          return { id: randomUUID(), model: job.model.name, results, usage };
        }),
      );
    });
}
