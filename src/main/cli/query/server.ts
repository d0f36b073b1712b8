import { createParser } from 'eventsource-parser';
import { Agent, request, type Dispatcher } from 'undici';
import { z } from 'zod';
import { codeOf, messageOf, StagecoachError } from '../../../shared/errors.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';

const text = z.string().nullish();
const said = z.object({ content: text, reasoning_content: text, reasoning: text }).nullish();
const tokens = z.int().nonnegative().nullish();

const chunkSchema = z.object({
  model: text,
  choices: z.array(z.object({ text, delta: said, message: said, finish_reason: text })).nullish(),
  usage: z.object({ prompt_tokens: tokens, completion_tokens: tokens }).nullish(),
});
export type Chunk = z.infer<typeof chunkSchema>;

interface Event {
  readonly data: string;
  readonly isError: boolean;
}

const MAX_SHOWN_CHARACTERS = 1000;

export const MAX_REPLY_BYTES = 16 * MIB;

export type Reply = Dispatcher.ResponseData;

/** The server's own refusal, before any of an answer: another route may yet serve. */
export class ServerError extends StagecoachError {
  constructor(
    url: string,
    readonly status: number,
    readonly words: string,
  ) {
    const isAboutKey = status === 401 || status === 403;
    const how = status === 200 ? 'an error' : `HTTP ${status}`;
    super(
      isAboutKey ? 'unauthorized' : 'server_refused',
      `${url} answered with ${how}: ${words}`,
      isAboutKey ? 'Check --api-key.' : "Check --url and --model, and the server's log.",
    );
  }
}

/** Completes what people type: a bare `host:port`, a server's root, or one of its routes. */
export function baseUrlOf(typed: string): string {
  const text = /^[a-z][a-z\d+.-]*:\/\//i.test(typed.trim()) ? typed : `http://${typed.trim()}`;
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !['http:', 'https:'].includes(url.protocol)) {
    const message = `"${typed}" is no HTTP address.`;
    throw new StagecoachError('invalid_request', message, 'Give one such as 127.0.0.1:7878.');
  }
  const path = url.pathname.replace(/(\/(chat\/completions|completions|models))?\/*$/, '');
  return url.origin + (path || '/v1');
}

/** A reply's whole body, as far as it comes and can be of use. */
export async function textOf(body: AsyncIterable<Buffer>): Promise<string> {
  const pieces: Buffer[] = [];
  let bytes = 0;
  for await (const piece of body) {
    pieces.push(piece);
    if ((bytes += piece.length) > MAX_REPLY_BYTES) break;
  }
  return Buffer.concat(pieces).toString();
}

const modelsSchema = z.object({ data: z.array(z.object({ id: z.string() })) });

/** An OpenAI-compatible server. Redirects are not followed, so the key goes nowhere else. */
export class Server {
  /** The caller's signal is the only deadline. */
  private readonly dispatcher = new Agent({ headersTimeout: 0, bodyTimeout: 0 });

  constructor(
    readonly baseUrl: string,
    private readonly apiKey: string | undefined,
    private readonly signal: AbortSignal,
  ) {}

  /** Resolves when the headers of a good reply have come. */
  async send(route: string, body?: object): Promise<Reply> {
    const { dispatcher, signal, apiKey } = this;
    const url = this.baseUrl + route;
    const reply = await request(url, {
      ...{ dispatcher, signal },
      method: body ? 'POST' : 'GET',
      headers: {
        'content-type': body && 'application/json',
        authorization: apiKey && `Bearer ${apiKey}`,
      },
      body: body && JSON.stringify(body),
    }).catch((error: unknown) => {
      signal.throwIfAborted();
      const message = `${url} can't be reached: ${messageOf(error) || String(codeOf(error))}.`;
      throw new StagecoachError('host_unreachable', message, 'Start the server, or correct --url.');
    });
    if (reply.statusCode < 300) return reply;
    const { location } = reply.headers;
    const text = await textOf(reply.body).catch(() => '');
    const words = location ? `It has moved to ${String(location)}.` : serverWords(text);
    throw new ServerError(url, reply.statusCode, words);
  }

  /** Resolves at any reply at all, with whether it was a Stagecoach's. */
  async ping(): Promise<boolean> {
    const { dispatcher, signal } = this;
    const reply = await request(`${this.baseUrl}/models`, {
      dispatcher,
      signal,
      method: 'OPTIONS',
    });
    void reply.body.dump().catch(ignore);
    return reply.headers.server === 'stagecoach';
  }

  async firstModel(): Promise<string> {
    const text = await textOf((await this.send('/models')).body);
    const json = jsonIn(text);
    if (isFailure(json)) throw new ServerError(`${this.baseUrl}/models`, 200, serverWords(text));
    const first = modelsSchema.safeParse(json).data?.data[0]?.id;
    if (first !== undefined) return first;
    const message = `${this.baseUrl}/models lists no model.`;
    throw new StagecoachError(
      'model_not_found',
      message,
      'Name one with --model, or correct --url.',
    );
  }

  close(): Promise<void> {
    return this.dispatcher.destroy();
  }
}

/** OpenAI nests a message; others give a string, or FastAPI's `detail` with a list of faults. */
function wordsIn(value: unknown, depth = 0): string | undefined {
  if (typeof value === 'string') return value.trim() || undefined;
  if (depth > 4 || !(value instanceof Object)) return undefined;
  if (Array.isArray(value))
    return value.flatMap((item) => wordsIn(item, depth + 1) ?? []).join('; ') || undefined;
  const fields = value as Record<string, unknown>;
  const words = ['error', 'message', 'detail', 'msg', 'errors']
    .map((key) => wordsIn(fields[key], depth + 1))
    .filter((text) => text !== undefined);
  const place = z.array(z.coerce.string()).safeParse(fields.loc).data?.join('.');
  return [...new Set([place ?? [], words].flat())].join(': ') || undefined;
}

export function jsonIn(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** A server's own words for a failure, from JSON in any usual form, a web page or plain text. */
export function serverWords(body: string): string {
  const bare = /^\s*</.test(body) ? body.replace(/<[^<>]*>/g, ' ') : body;
  const words = (wordsIn(jsonIn(body)) ?? bare).replace(/\s+/g, ' ').trim();
  return words.slice(0, MAX_SHOWN_CHARACTERS) || '(no reason given)';
}

/** Whether JSON that came with a good status tells of a failure. */
export function isFailure(json: unknown): boolean {
  if (!(json instanceof Object)) return false;
  const { error, detail, object, type } = json as Record<string, unknown>;
  return Boolean(error) || Boolean(detail) || object === 'error' || type === 'error';
}

/** The events of a stream. A server that does not stream gives its whole reply as the only one. */
async function* eventsOf({ headers, body }: Reply): AsyncGenerator<Event> {
  const events: Event[] = [];
  const parser = createParser({
    onEvent: ({ event, data }) => events.push({ data, isError: event === 'error' }),
    onError({ field, value }) {
      // llama.cpp's older way, which is no field of the standard.
      if (field === 'error') events.push({ data: value ?? '', isError: true });
    },
  });
  const decoder = new TextDecoder();
  const declaresStream = String(headers['content-type']).includes('event-stream');
  const pieces = declaresStream
    ? (body as AsyncIterable<Buffer>)
    : [Buffer.from(await textOf(body))];
  let pendingBytes = 0;
  for await (const piece of pieces) {
    const content = decoder.decode(piece, { stream: true });
    if (!declaresStream && !/^(data|event):/m.test(content)) {
      yield { data: content, isError: false };
      return;
    }
    parser.feed(content);
    pendingBytes = events.length > 0 ? 0 : pendingBytes + piece.length;
    if (pendingBytes > MAX_REPLY_BYTES)
      throw new Error(`an event has over ${MAX_REPLY_BYTES} bytes`);
    yield* events.splice(0);
  }
  // Some servers leave out the empty line after their last event. Half an event means that the stream was cut.
  parser.feed('\n\n');
  yield* events.filter(({ data }) => data === '[DONE]' || jsonIn(data) !== undefined);
}

/** The chunks of an answer. Throws the server's error, and unless the answer comes to its end. */
export async function* chunksOf(url: string, reply: Reply): AsyncGenerator<Chunk> {
  const cutShort = (how: string): StagecoachError =>
    new StagecoachError(
      'stream_cut',
      `The answer from ${url} was cut short: ${how}.`,
      "See the server's log, and that of any proxy before it.",
    );
  let isFinished = false;
  try {
    for await (const { data, isError } of eventsOf(reply)) {
      if (data.trim() === '[DONE]') return;
      if (data.trim() === '' && !isError) continue;
      const json = jsonIn(data);
      const chunk = chunkSchema.safeParse(json).data;
      if (isError || isFailure(json) || !chunk) throw new ServerError(url, 200, serverWords(data));
      const reason = chunk.choices?.[0]?.finish_reason;
      if (reason === 'abort' || reason === 'error') throw cutShort(`it ended with "${reason}"`);
      isFinished ||= Boolean(reason);
      yield chunk;
    }
  } catch (error) {
    throw error instanceof StagecoachError ? error : cutShort(messageOf(error));
  }
  if (!isFinished) throw cutShort('it has neither a finish reason nor [DONE]');
}
