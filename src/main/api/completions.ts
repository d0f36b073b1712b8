import { randomUUID } from 'node:crypto';
import type { FastifyInstance, FastifyReply } from 'fastify';
import type { Generation } from '../generate/generator.ts';
import { parseGenerationRequest, type GenerationRequest } from '../generate/request.ts';
import type { Host } from '../host.ts';
import { httpError } from './http-errors.ts';
import { clientGone, startStream, write } from './streaming.ts';

/** How chat and plain completions differ on the wire. */
interface Form {
  readonly idPrefix: string;
  readonly object: string;
  readonly chunkObject: string;
  readonly whole: (text: string) => object;
  readonly piece: (text: string) => object;
  readonly opening?: object;
  readonly closing: object;
}

const CHAT: Form = {
  idPrefix: 'chatcmpl',
  object: 'chat.completion',
  chunkObject: 'chat.completion.chunk',
  whole: (content) => ({ message: { role: 'assistant', content } }),
  piece: (content) => ({ delta: { content } }),
  opening: { delta: { role: 'assistant', content: '' } },
  closing: { delta: {} },
};

const TEXT: Form = {
  idPrefix: 'cmpl',
  object: 'text_completion',
  chunkObject: 'text_completion',
  whole: (text) => ({ text }),
  piece: (text) => ({ text }),
  closing: { text: '' },
};

export function completionRoutes(app: FastifyInstance, host: Host): void {
  const serve = (form: Form, request: GenerationRequest, reply: FastifyReply): Promise<unknown> => {
    const id = request.request_id ?? request.id ?? `${form.idPrefix}-${randomUUID()}`;
    const head = { id, created: Math.floor(Date.now() / 1000) };
    return host.track(clientGone(reply), async (signal) => {
      if (request.stream) return stream(host, form, head, request, reply, signal);
      const generation = await host.generator.generate(request, {
        signal,
        onText: () => undefined,
      });
      const { text, finish_reason, output_ids, model } = generation;
      const choices = [{ ...choice(form.whole(text), finish_reason), output_ids }];
      return {
        ...head,
        object: form.object,
        model,
        choices,
        usage: usageOf(generation),
        meta_info: metaOf(generation),
      };
    });
  };
  app.post('/v1/chat/completions', ({ body }, reply) =>
    serve(CHAT, parseGenerationRequest(body), reply),
  );
  app.post('/v1/completions', ({ body }, reply) =>
    serve(TEXT, parseGenerationRequest(body), reply),
  );
  app.post('/generate', ({ body }, reply) =>
    serve(TEXT, { ...parseGenerationRequest(body), stream: false }, reply),
  );
}

async function stream(
  host: Host,
  form: Form,
  head: object,
  request: GenerationRequest,
  reply: FastifyReply,
  signal: AbortSignal,
): Promise<undefined> {
  let model = '';
  const event = (data: object): Promise<void> => write(reply, `data: ${JSON.stringify(data)}\n\n`);
  const chunk = (fields: object): Promise<void> =>
    event({ ...head, object: form.chunkObject, model, ...fields });
  try {
    const generation = await host.generator.generate(request, {
      signal,
      // Not before: until then a failure can still have its own HTTP status.
      onStart(name) {
        model = name;
        startStream(reply, 'text/event-stream; charset=utf-8');
        if (form.opening) void chunk({ choices: [choice(form.opening, null)] });
      },
      onText: (text) => chunk({ choices: [choice(form.piece(text), null)] }),
    });
    const usage = usageOf(generation);
    const last = {
      choices: [choice(form.closing, generation.finish_reason)],
      meta_info: metaOf(generation),
    };
    const usageAlone = request.stream_options?.include_usage === true;
    await chunk(usageAlone ? last : { ...last, usage });
    if (usageAlone) await chunk({ choices: [], usage });
  } catch (error) {
    if (!reply.raw.headersSent) throw error;
    await event(httpError(error).body);
  }
  reply.raw.end('data: [DONE]\n\n');
  return undefined;
}

function choice(content: object, finishReason: string | null): object {
  return { index: 0, ...content, logprobs: null, finish_reason: finishReason };
}

function usageOf({ prompt_tokens, output_ids }: Generation): object {
  return {
    prompt_tokens,
    completion_tokens: output_ids.length,
    total_tokens: prompt_tokens + output_ids.length,
    prompt_tokens_details: { cached_tokens: 0 },
  };
}

function metaOf({ route, ttft_ms, tokens_per_s }: Generation): object {
  const stages = route.map(({ name, layers, device, peer }) => ({ name, layers, device, peer }));
  return { route: stages, ttft_ms, tokens_per_s };
}
