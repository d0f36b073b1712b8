import { Template } from '@huggingface/jinja';
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import type { Message, Tool } from './chat-fields.ts';
import { CALL_START, dialectOf, LISTED, TAGGED, type Dialect } from './tool-dialects.ts';

export const THINKING = { begin: '<think>', end: '</think>' };
/** Mistral's template refuses any other length of a call's id. */
const LISTED_ID_LENGTH = 9;
/** Shows where a message that is to be continued ends, and what closes it begins. */
const END_MARK = '\u{10FFFD}';

export interface Chat {
  readonly messages: readonly Message[];
  readonly tools: readonly Tool[];
  readonly continueFinal: boolean;
  readonly variables: Readonly<Record<string, unknown>>;
}

/** How a model writes what follows a prompt. */
export interface Manner {
  readonly dialect: Dialect;
  /** Whether it may begin with thoughts, or the prompt has begun them. */
  readonly thinking: 'never' | 'maybe' | 'begun';
}

const templatesSchema = z.union([
  z.string().transform((template) => [{ name: 'default', template }]),
  z.array(z.object({ name: z.string(), template: z.string() })),
]);
const specialTokenSchema = z.union([
  z.string(),
  z.object({ content: z.string() }).transform(({ content }) => content),
]);

function templateOf(config: Record<string, unknown>, hasTools: boolean): string | undefined {
  const templates = templatesSchema.safeParse(config.chat_template).data ?? [];
  const named = (wanted: string): string | undefined =>
    templates.find(({ name }) => name === wanted)?.template;
  return (hasTools ? named('tool_use') : undefined) ?? named('default');
}

/** `hasThinkingToken` tells of a model whose template says nothing of its thoughts. */
export function mannerOf(
  config: Record<string, unknown>,
  prompt: string,
  hasThinkingToken: boolean,
): Manner {
  const template = templateOf(config, true) ?? '';
  const dialect = dialectOf(template) ?? TAGGED;
  const end = prompt.trimEnd();
  if (end.endsWith(THINKING.begin)) return { dialect, thinking: 'begun' };
  const canThink = hasThinkingToken || template.includes(THINKING.end);
  return { dialect, thinking: canThink && !end.endsWith(THINKING.end) ? 'maybe' : 'never' };
}

export function render(config: Record<string, unknown>, chat: Chat): string {
  const { tools, continueFinal, variables } = chat;
  const source = templateOf(config, tools.length > 0);
  if (!source) {
    throw new StagecoachError(
      'no_chat_template',
      'This model has no chat template.',
      'Send a "prompt" to /v1/completions instead.',
      'messages',
    );
  }
  const specialTokens = Object.entries(config)
    .filter(([key]) => key.endsWith('_token'))
    .map(([key, value]) => [key, specialTokenSchema.safeParse(value).data] as const);
  const dialect = dialectOf(source);
  const messages = chat.messages.map((message, index) =>
    continueFinal && index === chat.messages.length - 1
      ? { ...message, content: message.content + END_MARK }
      : message,
  );
  const text = new Template(source).render({
    ...Object.fromEntries(specialTokens),
    ...variables,
    ...(dialect && tools.length > 0 && { tools }),
    messages: dialect
      ? messages.map((message) => forTemplate(message, dialect))
      : spelledOut({ ...chat, messages }),
    add_generation_prompt: !continueFinal,
  });
  if (!continueFinal) return text;
  if (!text.includes(END_MARK)) throw new Error('the last message does not appear in the prompt');
  return text.slice(0, text.lastIndexOf(END_MARK));
}

/** Templates take a call's arguments as an object, and ask whether a message has the key for calls. */
function forTemplate(
  { tool_calls: calls, tool_call_id: id, ...message }: Message,
  dialect: Dialect,
): object {
  const fitted = (whole: string): string =>
    dialect === LISTED ? whole.padStart(LISTED_ID_LENGTH, '0').slice(-LISTED_ID_LENGTH) : whole;
  const parsed = calls?.map((call) => ({
    id: fitted(call.id ?? ''),
    type: 'function',
    function: { name: call.function.name, arguments: parsedOrText(call.function.arguments) },
  }));
  return {
    ...message,
    ...(parsed?.length && { tool_calls: parsed }),
    ...(id && { tool_call_id: fitted(id) }),
  };
}

function parsedOrText(text: string): unknown {
  try {
    return JSON.parse(text || '{}');
  } catch {
    // A call that was cut short is still part of the conversation.
    return text;
  }
}

/** For a template without tools: they, the calls and the results become the text of plain messages. */
function spelledOut({ messages, tools }: Chat): Message[] {
  const { opening, closing, key } = TAGGED;
  const call = (name: string, values: string): string =>
    `${opening}${CALL_START}${name}", "${key}": ${values}}${closing}`;
  const plain: Message[] = [];
  for (const [index, { tool_calls: calls, ...message }] of messages.entries()) {
    if (message.role === 'tool') {
      // Many templates demand that roles alternate, so results share a message.
      const earlier = messages[index - 1]?.role === 'tool' ? `${plain.pop()?.content ?? ''}\n` : '';
      plain.push({
        role: 'user',
        content: `${earlier}<tool_response>\n${message.content}\n</tool_response>`,
      });
    } else {
      const written = (calls ?? []).map(({ function: called }) =>
        call(called.name, called.arguments),
      );
      plain.push({ ...message, content: [message.content, ...written].filter(Boolean).join('\n') });
    }
  }
  const [first, ...others] = plain;
  if (tools.length === 0 || !first) return plain;
  const guide = [
    'These tools are at your service:',
    ...tools.map((tool) => JSON.stringify(tool.function)),
    'When one would help, call it like this, and its result will follow:',
    call('NAME', '{"PARAMETER": VALUE}'),
  ].join('\n');
  // Some templates refuse a system message, so none is added.
  const content =
    first.role === 'system' ? `${first.content}\n\n${guide}` : `${guide}\n\n${first.content}`;
  return [{ ...first, content }, ...others];
}
