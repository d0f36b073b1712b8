// What a batch of the API does: it sends each line to this server's own route, and makes OpenAI's files of the replies.
import { createHash, randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { ErrorCode } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { asWritten } from '../../../shared/written-json.ts';
import { ItemError, type Work, type WorkOptions } from '../../batches/attempts.ts';
import { listed, type Item } from '../../batches/items.ts';
import { linesIn } from '../../batches/output.ts';
import { invalid, parseRequest } from '../bodies.ts';
import { errorReplySchema } from '../responses.ts';

const QUEUE_FULL_PAUSE_MS = 1_000;

const namedSchema = z.object({ custom_id: z.string().min(1).max(512) });
const lineSchema = namedSchema.extend({
  method: z.literal('POST').optional(),
  url: z.string().optional(),
  body: z.looseObject({
    stream: z.literal(false, "a batch's replies are not streamed").nullish(),
  }),
});

interface Response {
  readonly status_code: number;
  readonly request_id: string;
  readonly body: unknown;
}

/** A line of the batch's own output. */
interface Stored {
  readonly input: string | null;
  readonly result?: Response;
  readonly response?: Response;
  readonly error?: { readonly code: string; readonly message: string };
}

export interface RequestsParts {
  readonly app: FastifyInstance;
  readonly apiKey: () => string | null;
  /** Stands for a client's address, so that the batch has its own turns and its own prefix cache. */
  readonly id: string;
  readonly file: string;
  readonly endpoint: string;
  /** Throws if there is no room for further results. */
  readonly checkRoom: () => void;
}

/** Each item is named by its `custom_id`. A line that repeats an earlier one's fails. */
export async function* requestsIn(file: string): AsyncGenerator<Item> {
  const seen = new Set<string>();
  for await (const item of listed(file)) {
    const { content } = item;
    const input = namedSchema.safeParse(content.kind === 'line' && content.value).data?.custom_id;
    const error = invalid('An earlier line has the same "custom_id".', 'Give each its own.');
    const isRepeated = input !== undefined && seen.size === seen.add(input).size;
    yield {
      ...item,
      input: input ?? null,
      content: isRepeated ? { kind: 'fault', error } : content,
    };
  }
}

export function requestsWork(parts: RequestsParts): Work {
  return {
    items: () => requestsIn(parts.file),
    isSmall: () => false,
    neverStops: true,
    run: async (items, options) => [await send(parts, at(items, 0), options)],
  };
}

async function send(
  { app, apiKey, id, endpoint, checkRoom }: RequestsParts,
  { content }: Item,
  { signal }: WorkOptions,
): Promise<Response> {
  checkRoom();
  const value = content.kind === 'line' && content.value;
  const { url = endpoint } = parseRequest(lineSchema, value, 'The line');
  if (url !== endpoint) throw invalid(`The line's "url" is not the batch's endpoint, ${endpoint}.`);
  const headers = { authorization: `Bearer ${apiKey() ?? ''}`, 'content-type': 'application/json' };
  const payload = asWritten((value as { body: unknown }).body);
  for (;;) {
    const reply = await app.inject({ method: 'POST', url, headers, payload, remoteAddress: id });
    signal.throwIfAborted();
    const { statusCode, rawPayload } = reply;
    if (statusCode === 429) {
      await sleep(QUEUE_FULL_PAUSE_MS, undefined, { signal });
      continue;
    }
    const type = String(reply.headers['content-type']);
    const body: unknown = type.includes('json')
      ? reply.json()
      : { content_type: type, data: rawPayload.toString('base64') };
    const response = { status_code: statusCode, request_id: `req_${randomUUID()}`, body };
    if (statusCode < 300) return response;
    const { code = 'invalid_request', message = reply.body } =
      errorReplySchema.safeParse(body).data?.error ?? {};
    throw new ItemError(code as ErrorCode, message, { response });
  }
}

/** The lines of OpenAI's output file, or of its error file. */
export async function* linesFor(kind: 'output' | 'error', results: string): AsyncGenerator<string> {
  for await (const { text, end, isEnded } of linesIn(results)) {
    if (!isEnded) return;
    const { input, result, response = result ?? null, error } = JSON.parse(text) as Stored;
    if ((kind === 'error') !== (error !== undefined)) continue;
    const id = `batch_req_${createHash('sha256').update(`${results}:${end}`).digest('hex').slice(0, 24)}`;
    const reason = error && !response ? { code: error.code, message: error.message } : null;
    yield `${JSON.stringify({ id, custom_id: input, response, error: reason })}\n`;
  }
}
