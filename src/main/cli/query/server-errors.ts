import { z } from 'zod';

const MAX_SHOWN_CHARACTERS = 1000;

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
