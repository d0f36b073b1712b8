// Ollama's API: the routes that run a model.
import type { FastifyInstance, FastifyReply } from 'fastify';
import { z } from 'zod';
import { codeOf } from '../../../shared/errors.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Host } from '../../host.ts';
import { currentBatch } from '../../placement/batch-context.ts';
import { embed, EMBEDDING, type Embeddings } from '../../tasks/embedding.ts';
import { MAX_INPUTS } from '../../tasks/task.ts';
import { BODY_LIMITS } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone, failWith } from '../responses.ts';
import { answerWith } from '../translated-answers.ts';
import { readRequest } from '../translated-requests.ts';
import { keepAlive, keepAliveSchema } from './keep-alive.ts';
import { nameOf, ollamaModelRoutes } from './models.ts';
import {
  chatOf,
  chatOfTurns,
  chatRequestSchema,
  completionOf,
  generateRequestSchema,
  UNSERVED,
  turnsOf,
  type CommonRequest,
} from './request.ts';
import {
  chatLineSchema,
  failureSchema as failure,
  generateLineSchema,
  LineWriter,
  nanosecondsOf,
  NDJSON,
} from './writer.ts';

const named = z.object({ model: z.string(), keep_alive: keepAliveSchema });
const embedRequestSchema = named.extend({
  input: z
    .union(
      [z.string().transform((text) => (text ? [text] : [])), z.array(z.string()).max(MAX_INPUTS)],
      `expected a text, or a list of up to ${MAX_INPUTS}`,
    )
    .nullish(),
  truncate: z.boolean().nullish(),
  dimensions: z.int().nonnegative().nullish(),
});
const embedReplySchema = z.object({
  model: z.string(),
  embeddings: z.array(z.array(z.number())),
  total_duration: z.int(),
  prompt_eval_count: z.int(),
});
const embeddingsRequestSchema = named.extend({ prompt: z.string().nullish() });

export function ollamaRoutes(app: FastifyInstance, host: Host): void {
  app.setErrorHandler((thrown, request, reply) =>
    reply.send({ error: failWith(thrown, request, reply).error.message }),
  );
  ollamaModelRoutes(app, host);
  generationRoutes(app, host);
  embeddingRoutes(app, host);
}

/** Gives `work` our name of a request's model, and afterwards does what its `keep_alive` asks. */
async function withModel<Result>(
  host: Host,
  request: z.infer<typeof named>,
  work: (model: string) => Promise<Result>,
): Promise<Result> {
  const model = await nameOf(host, request.model);
  try {
    return await work(model);
  } finally {
    await keepAlive(host, model, request.keep_alive).catch(ignore);
  }
}

/** A request without a text only loads its model; or with a `keep_alive` of 0, unloads it. */
async function loadOnly(
  host: Host,
  request: z.infer<typeof named>,
  reply: FastifyReply,
): Promise<'load' | 'unload'> {
  const unloads = request.keep_alive === 0;
  await withModel(host, request, (model) =>
    host.track<unknown>(clientGone(reply), (signal) =>
      unloads
        ? host.library.model(model, signal)
        : host.load({ model }, { signal, onProgress: ignore }),
    ),
  );
  return unloads ? 'unload' : 'load';
}

/** Ollama streams unless it is told not to, but a batch has no streams. */
function forModel<Request extends CommonRequest>(request: Request, model: string): Request {
  return { ...request, model, ...(currentBatch() && { stream: false }) };
}

function generationRoutes(app: FastifyInstance, host: Host): void {
  const optionsOf = (summary: string, body: z.ZodType, line: z.ZodType): object => ({
    ...documented(summary, { body, reply: { 'application/json': line, [NDJSON]: line }, failure }),
    bodyLimit: BODY_LIMITS.chat,
  });

  const chatting = optionsOf('Answers a chat', chatRequestSchema, chatLineSchema);
  app.post('/api/chat', chatting, async ({ body }, reply) => {
    const request = readRequest(chatRequestSchema, body, UNSERVED);
    const writer = new LineWriter('chat', request.model);
    if (!request.messages?.length) return writer.only(await loadOnly(host, request, reply));
    return withModel(host, request, (model) =>
      answerWith(host, chatOf(forModel(request, model)), reply, writer),
    );
  });

  const generating = optionsOf('Answers a prompt', generateRequestSchema, generateLineSchema);
  app.post('/api/generate', generating, async ({ body }, reply) => {
    const request = readRequest(generateRequestSchema, body, UNSERVED);
    const plainWriter = new LineWriter('generate', request.model);
    if (!request.prompt && !request.images?.length)
      return plainWriter.only(await loadOnly(host, request, reply));
    return withModel(host, request, (model) => {
      const own = forModel(request, model);
      const complete = (): Promise<unknown> =>
        answerWith(host, completionOf(own), reply, plainWriter);
      if (request.raw) return complete();
      const turns = turnsOf(own);
      const writer = new LineWriter('generate', request.model, turns);
      return answerWith(host, chatOfTurns(own, turns), reply, writer).catch((error: unknown) => {
        if (codeOf(error) === 'no_chat_template') return complete();
        throw error;
      });
    });
  });
}

function embeddingRoutes(app: FastifyInstance, host: Host): void {
  const vectorsOf = async (
    request: z.infer<typeof named>,
    wanted: Parameters<typeof embed>[1],
    reply: FastifyReply,
  ): Promise<Pick<Embeddings, 'vectors' | 'tokenCount'>> => {
    if (wanted.inputs.length === 0) {
      await loadOnly(host, request, reply);
      return { vectors: [], tokenCount: 0 };
    }
    return withModel(host, request, (model) =>
      host.track(clientGone(reply), (signal) =>
        host.tasks.withModel(EMBEDDING, model, { signal }, (job) => embed(job, wanted)),
      ),
    );
  };

  const schemas = { body: embedRequestSchema, reply: embedReplySchema, failure };
  app.post('/api/embed', documented('Vectors of length 1', schemas), async ({ body }, reply) => {
    const startMs = performance.now();
    const request = readRequest(embedRequestSchema, body);
    const { input, truncate, dimensions } = request;
    const wanted = {
      ...{ inputs: input ?? [], normalize: true, truncate: truncate ?? undefined },
      dimensions: dimensions === 0 ? undefined : (dimensions ?? undefined),
    };
    const { vectors, tokenCount } = await vectorsOf(request, wanted, reply);
    return {
      model: request.model,
      embeddings: vectors.map((vector) => [...vector]),
      total_duration: nanosecondsOf(performance.now() - startMs),
      prompt_eval_count: tokenCount,
    };
  });

  const one = documented("One text's vector, as the model makes it", {
    ...{ body: embeddingsRequestSchema, failure },
    reply: z.object({ embedding: z.array(z.number()) }),
  });
  app.post('/api/embeddings', one, async ({ body }, reply) => {
    const request = readRequest(embeddingsRequestSchema, body);
    const inputs = request.prompt ? [request.prompt] : [];
    const { vectors } = await vectorsOf(request, { inputs }, reply);
    return { embedding: [...(vectors[0] ?? [])] };
  });
}
