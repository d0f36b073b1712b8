// Anthropic's Messages API.
import type { FastifyInstance, FastifyReply } from 'fastify';
import { z } from 'zod';
import type { Host } from '../../host.ts';
import type { GenerationRequest } from '../../tasks/text/request.ts';
import { BODY_LIMITS } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone, failWith } from '../responses.ts';
import { answerWith, promptTokensOf } from '../translated-answers.ts';
import { readRequest } from '../translated-requests.ts';
import {
  chatOf,
  countRequestSchema,
  messagesRequestSchema,
  nearestEffort,
  UNSERVED,
  type CountRequest,
} from './request.ts';
import { eventSchema, failureOf, failureSchema, messageSchema, MessageWriter } from './writer.ts';

export function messageRoutes(app: FastifyInstance, host: Host): void {
  app.setErrorHandler((thrown, request, reply) => {
    const failure = failWith(thrown, request, reply);
    return reply.send(failureOf(failure, reply.statusCode));
  });
  const bodyLimit = BODY_LIMITS.chat;
  const chatFor = async (
    request: CountRequest,
    reply: FastifyReply,
  ): Promise<GenerationRequest> => {
    const wanted = request.output_config?.effort;
    if (!wanted) return chatOf(request, undefined);
    const reasoning = await host.track(clientGone(reply), (signal) =>
      host.generator.reasoningOf(request.model, signal),
    );
    return chatOf(request, nearestEffort(wanted, reasoning));
  };

  const creating = documented('Answers a conversation', {
    body: messagesRequestSchema,
    reply: { 'application/json': messageSchema, 'text/event-stream': eventSchema },
    failure: failureSchema,
  });
  app.post('/v1/messages', { ...creating, bodyLimit }, async ({ body }, reply) => {
    const request = readRequest(messagesRequestSchema, body, UNSERVED);
    return answerWith(host, await chatFor(request, reply), reply, new MessageWriter(request));
  });

  const counting = documented("Counts a request's tokens", {
    body: countRequestSchema,
    reply: z.object({ input_tokens: z.int() }),
    failure: failureSchema,
  });
  app.post('/v1/messages/count_tokens', { ...counting, bodyLimit }, async ({ body }, reply) => {
    const chat = await chatFor(readRequest(countRequestSchema, body, UNSERVED), reply);
    return { input_tokens: await promptTokensOf(host, chat, reply) };
  });
}
