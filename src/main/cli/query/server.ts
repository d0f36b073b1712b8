import { Agent, request, type Dispatcher } from 'undici';
import { z } from 'zod';
import { codeOf, messageOf, StagecoachError } from '../../../shared/errors.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';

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
