// Hugging Face's inference API: one address for each model, which does that model's task.
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { messageOf } from '../../../shared/errors.ts';
import { JSON_LIMITS } from '../../../shared/json-limits.ts';
import { parameterFromText, replyOf, type TaskResults } from '../../../shared/tasks.ts';
import type { Host } from '../../host.ts';
import { readPayload, type Payload } from '../../tasks/payload.ts';
import type { Task } from '../../tasks/task.ts';
import { taskOf, tasksOf } from '../../tasks/tasks.ts';
import { BODY_LIMITS, bytesOfBody, checkJson, invalid, takeBytes, tooLarge } from '../bodies.ts';
import { BYTES, documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';
import { generateText } from './text-generation.ts';

const NOTES_HEADER = 'x-stagecoach-notes';

interface Route {
  Params: { '*': string };
  Querystring: Record<string, string | string[]>;
}

const OPTIONS = documented("Does a model's task, as Hugging Face's inference API does", {
  path: '/v1/tasks/:model',
  body: {
    'application/json': z.object({
      inputs: z.unknown().describe('A text, an object or a file in base64; or a list of them'),
      parameters: z.record(z.string(), z.unknown()).optional(),
    }),
    'text/plain': z.string(),
    ...BYTES,
  },
  reply: { 'application/json': z.unknown(), 'audio/*': z.unknown() },
  replyHeaders: z.object({
    [NOTES_HEADER]: z.string().optional().describe('Says, for example, that an input was cut'),
  }),
});

/** No picture and no sound starts with a brace, so the declared type need not be right. */
const isJsonObject = (body: Buffer): boolean => /^\uFEFF?\s*\{/.test(body.toString('utf8', 0, 256));

function textOf(body: Buffer): string {
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(body);
  } catch {
    throw invalid('The body is not UTF-8 text, and this model takes text.');
  }
}

function jsonOf(body: Buffer): unknown {
  checkJson(body, JSON_LIMITS.message);
  const text = textOf(body);
  try {
    return JSON.parse(text);
  } catch (error) {
    const remedy = 'Send {"inputs": …}, or a bare text as text/plain.';
    throw invalid(`The body is not valid JSON: ${messageOf(error)}.`, remedy);
  }
}

function payloadOf(http: FastifyRequest<Route>, task: Pick<Task, 'takes'>): Payload {
  const body = bytesOfBody(http);
  const takesText = task.takes === 'text';
  if (body.length === 0) throw invalid('The request has no body.');
  if (takesText && body.length > BODY_LIMITS.json) throw tooLarge('The body', 'a task on texts');
  const type = http.headers['content-type'] ?? '';
  // A browser's fetch declares any string as text/plain, JSON included.
  const isBare = !isJsonObject(body) && (!takesText || type.startsWith('text/plain'));
  if (type.startsWith('multipart/'))
    throw invalid('This route takes no forms.', "Send the file's bytes as the body.");
  const payload = isBare
    ? { inputs: [takesText ? textOf(body) : body], isList: false }
    : readPayload(task, jsonOf(body));
  const inUrl = Object.entries(http.query).map(([key, value]): [string, unknown] => [
    key,
    Array.isArray(value) ? value : parameterFromText(value),
  ]);
  return { ...payload, parameters: { ...Object.fromEntries(inUrl), ...payload.parameters } };
}

export function taskRoutes(app: FastifyInstance, host: Host): void {
  takeBytes(app);
  // A wildcard, because a name may have slashes.
  app.post<Route>('/v1/tasks/*', OPTIONS, (http, reply) =>
    host.track(clientGone(reply), async (signal) => {
      const model = await host.library.model(http.params['*'], signal);
      if (!taskOf(model.manifest) && tasksOf(model.manifest).includes('text-generation')) {
        const asker = { client: `${http.ip} `, signal };
        return generateText(host, model.name, payloadOf(http, { takes: 'text' }), asker);
      }
      const found = await host.tasks.find(model.name, signal);
      const payload = payloadOf(http, found.task);
      if (found.task.name === 'text-to-speech' && payload.isList)
        throw invalid(
          'The reply is one recording, so "inputs" must be one text.',
          undefined,
          'inputs',
        );
      const results: TaskResults = await host.tasks.run(found, payload, { signal });
      if (results.notes.length > 0)
        reply.header(NOTES_HEADER, results.notes.join(' ').replace(/[^ -~]/gu, '?'));
      const [speech] = results.task === 'text-to-speech' ? results.results : [];
      if (!speech) return replyOf(results, payload.isList);
      reply.type(speech.content_type);
      return Buffer.from(speech.audio.buffer, speech.audio.byteOffset, speech.audio.length);
    }),
  );
}
