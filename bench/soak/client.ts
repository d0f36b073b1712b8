import assert from 'node:assert/strict';
import { createParser } from 'eventsource-parser';
import type { Usage } from '../../src/main/api/openai/replies.ts';
import { StagecoachError } from '../../src/shared/errors.ts';
import type { Subject } from './journal.ts';

interface Reply {
  readonly choices?: readonly {
    index: number;
    text?: string;
    delta?: { content?: string };
    message?: { content: string | null };
  }[];
  readonly usage?: Usage;
  readonly error?: unknown;
}

export interface Generated {
  /** One for each choice. */
  readonly texts: readonly string[];
  readonly tokens: number;
}

function eventsOf(stream: string): Reply[] {
  const events: string[] = [];
  createParser({ onEvent: ({ data }) => events.push(data) }).feed(stream);
  return events.filter((data) => data !== '[DONE]').map((data) => JSON.parse(data) as Reply);
}

/** A chat if there are `messages`, or else a completion. A refusal is thrown with its code. */
export async function generate(
  { host, model }: Subject,
  fields: object,
  signal: AbortSignal,
): Promise<Generated> {
  const route = 'messages' in fields ? 'chat/completions' : 'completions';
  const body = JSON.stringify({ model, ...fields });
  const response = await fetch(`${host.url}/v1/${route}`, { method: 'POST', body, signal });
  const text = await response.text();
  const isStream = response.headers.get('content-type')?.includes('event-stream');
  const replies = isStream ? eventsOf(text) : [JSON.parse(text) as Reply];
  const last = replies.at(-1);
  if (last?.error) throw StagecoachError.fromBody(last.error);
  assert(last?.usage, 'The answer was cut short');
  const texts: string[] = [];
  for (const choice of replies.flatMap(({ choices }) => choices ?? [])) {
    const piece = choice.text ?? (choice.delta ?? choice.message)?.content ?? '';
    texts[choice.index] = (texts[choice.index] ?? '') + piece;
  }
  return { texts, tokens: last.usage.completion_tokens };
}
