// vLLM's routes from text to tokens and back. They load no model.
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { tokenId } from '../../../shared/decoder/step.ts';
import type { Host } from '../../host.ts';
import { parseGenerationRequest, requestSchema } from '../../tasks/text/request.ts';
import { refuseUnserved } from '../../tasks/text/unserved.ts';
import { parseRequest } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';

const tokens = z.array(tokenId);
const tokenizedSchema = z.object({ count: z.int(), max_model_len: z.int(), tokens });
const detokenizeSchema = z.object({ model: z.string().nullish(), tokens });

export function tokenRoutes(app: FastifyInstance, host: Host): void {
  const schemas = { body: requestSchema, reply: tokenizedSchema };
  const tokenizing = documented('The tokens of a prompt or a chat', schemas);
  app.post('/tokenize', tokenizing, async ({ body }, reply) => {
    refuseUnserved(body, { return_token_strs: [false] });
    const request = parseGenerationRequest(body);
    const { ids, context } = await host.track(clientGone(reply), (signal) =>
      host.generator.tokenize(request, signal),
    );
    return { count: ids.length, max_model_len: context, tokens: ids };
  });

  const detokenizing = documented('The text of tokens', {
    body: detokenizeSchema,
    reply: z.object({ prompt: z.string() }),
  });
  app.post('/detokenize', detokenizing, async ({ body }, reply) => {
    const { model, tokens: ids } = parseRequest(detokenizeSchema, body);
    const prompt = await host.track(clientGone(reply), (signal) =>
      host.generator.detokenize(model ?? undefined, ids, signal),
    );
    return { prompt };
  });
}
