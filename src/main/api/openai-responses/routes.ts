// OpenAI's Responses API.
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { Host } from '../../host.ts';
import { refuseUnserved } from '../../tasks/text/unserved.ts';
import { BODY_LIMITS } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { failWith } from '../responses.ts';
import { answerWith, promptTokensOf } from '../translated-answers.ts';
import { chatOf, responsesRequestOf, responsesRequestSchema } from './request.ts';
import { ResponseStore } from './store.ts';
import { eventSchema, inOpenAisWords, responseSchema, ResponseWriter } from './writer.ts';

const countSchema = z.object({ object: z.literal('response.input_tokens'), input_tokens: z.int() });
const deletedSchema = z.object({
  id: z.string(),
  object: z.literal('response'),
  deleted: z.literal(true),
});

interface ById {
  Params: { id: string };
}

export function responseRoutes(app: FastifyInstance, host: Host): void {
  const store = new ResponseStore();
  app.setErrorHandler((thrown, request, reply) => {
    const { error } = failWith(thrown, request, reply);
    return reply.send({ error: { ...error, code: inOpenAisWords(error.code) } });
  });
  const bodyLimit = BODY_LIMITS.chat;

  const creating = documented('Answers a conversation', {
    body: responsesRequestSchema,
    reply: { 'application/json': responseSchema, 'text/event-stream': eventSchema },
  });
  app.post('/v1/responses', { ...creating, bodyLimit }, ({ body }, reply) => {
    const request = responsesRequestOf(body);
    const items = store.conversationOf(request);
    const { chat, tools } = chatOf(request, items);
    const writer = new ResponseWriter(request, tools, (response) => {
      if (request.store !== false) store.put({ items, response });
    });
    return answerWith(host, chat, reply, writer);
  });

  const schemas = { body: responsesRequestSchema, reply: countSchema };
  const counting = documented("Counts a request's tokens", schemas);
  app.post('/v1/responses/input_tokens', { ...counting, bodyLimit }, async ({ body }, reply) => {
    const request = responsesRequestOf(body);
    const { chat } = chatOf(request, store.conversationOf(request));
    const count = await promptTokensOf(host, chat, reply);
    return { object: 'response.input_tokens', input_tokens: count };
  });

  const getting = documented('A stored response', { reply: responseSchema });
  app.get<ById>('/v1/responses/:id', getting, ({ params, query }) => {
    refuseUnserved(query, { stream: ['false'] });
    return store.get(params.id).response;
  });
  const deleting = documented('Forgets a response', { reply: deletedSchema });
  app.delete<ById>('/v1/responses/:id', deleting, ({ params: { id } }) => {
    store.delete(id);
    return { id, object: 'response', deleted: true };
  });
}
