import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess } from '../../../shared/json-limits.ts';
import { asWritten, parseWritten } from '../../../shared/written-json.ts';
import type { Message, Tool } from './chat-fields.ts';
import { dumps, loads } from './jinja/printing.ts';
import { strip } from './jinja/strings.ts';
import { readTemplate } from './jinja/template.ts';
import { asDict } from './jinja/values.ts';
import { KEPT_TOKENIZERS } from './limits.ts';
import { namedTokens, type TokenizerConfig } from './tokenizer-config.ts';
import { CALL_START, dialectOf, LISTED, TAGGED, THINKING, type Dialect } from './tool-dialects.ts';

/** Mistral's template refuses any other length of a call's id. */
const LISTED_ID_LENGTH = 9;
/** Put after a message that is to be continued, so that the prompt can be cut before the template closes it. */
const END_MARK = 'THE_MESSAGE_GOES_ON_HERE';
const COMPACT = { comma: ',', colon: ':', indent: undefined, isAscii: false, sortsKeys: false };
/** The names under which clients send a message's thoughts. */
const THOUGHT_FIELDS = ['reasoning_content', 'thinking', 'reasoning'];

export interface Chat {
  readonly messages: readonly Message[];
  readonly tools: readonly Tool[];
  readonly continueFinal: boolean;
  readonly variables: Readonly<Record<string, unknown>>;
  /** Variables that count where `variables` has none of that name. */
  readonly defaults?: Readonly<Record<string, unknown>>;
}

/** A message as a template gets it. */
type Turn = { content: string } & Record<string, unknown>;

/** How a model writes what follows a prompt. */
export interface Manner {
  readonly dialect: Dialect;
  /** Whether it may begin with thoughts, or the prompt has begun them. */
  readonly thinking: 'never' | 'maybe' | 'begun';
}

/** A config has one template, or several by their names, in a list or an object. */
const templatesSchema = z.union([
  z.string().transform((template): Record<string, string> => ({ default: template })),
  z
    .array(z.object({ name: z.string(), template: z.string() }))
    .transform((list) => Object.fromEntries(list.map(({ name, template }) => [name, template]))),
  z.record(z.string(), z.string()),
]);

/** A model may have two templates: one with tools and one without. */
const templates = new LRUCache({ max: 2 * KEPT_TOKENIZERS, memoMethod: readTemplate });

function templateOf(config: TokenizerConfig, hasTools: boolean): string | undefined {
  const { default: usual, tool_use: forTools } =
    templatesSchema.safeParse(config.chat_template).data ?? {};
  if (!hasTools || forTools === undefined) return usual;
  // If we can't read the calls that the tool template teaches, the usual template gets the tools as text.
  return dialectOf(forTools) ? forTools : (usual ?? forTools);
}

/** `hasThinkingToken` shows that a model thinks even if its template doesn't mention thoughts. */
export function mannerOf(
  config: TokenizerConfig,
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

/** The prompt that transformers' `apply_chat_template` makes. */
export function render(config: TokenizerConfig, chat: Chat): string {
  const { tools, continueFinal, variables, defaults = {} } = chat;
  const source = templateOf(config, tools.length > 0);
  if (!source) {
    throw new StagecoachError(
      'no_chat_template',
      'This model has no chat template.',
      'Have it continue a text instead: use "stagecoach complete", or send a "prompt" to /v1/completions.',
      'messages',
    );
  }
  const template = templates.memo(source);
  const dialect = dialectOf(source);
  const messages = dialect
    ? chat.messages.map((message) => withCalls(message, dialect))
    : spelledOut(chat);
  const last = messages.at(-1);
  // The space shows whether the template trims a message.
  if (continueFinal && last) last.content += `${END_MARK} `;
  // Of two variables with one name, the later counts.
  const layers = [
    Object.fromEntries(Array.from(namedTokens(config), ([name, { content }]) => [name, content])),
    { tools: null, documents: null, add_generation_prompt: true },
    defaults,
    variables,
    {
      messages: messages.map(forTemplate),
      ...(dialect && tools.length > 0 && { tools }),
      ...(continueFinal && { add_generation_prompt: false }),
    },
  ];
  const text = template(new Map(layers.flatMap((layer) => [...asDict(loads(asWritten(layer)))])));
  if (!continueFinal) return text;
  const end = text.lastIndexOf(END_MARK);
  if (end < 0) throw new Error('the last message does not appear in the prompt');
  return text.startsWith(`${END_MARK} `, end)
    ? text.slice(0, end)
    : strip(text.slice(0, end), 'right');
}

/** As in transformers, a null field is left out, and thoughts go by both names that templates read. */
function forTemplate(message: Record<string, unknown>): object {
  const fields = Object.fromEntries(Object.entries(message).filter(([, value]) => value !== null));
  const thoughts = THOUGHT_FIELDS.map((name) => fields[name]).find((value) => value !== undefined);
  if (thoughts === undefined) return fields;
  return { thinking: thoughts, ...fields, reasoning_content: thoughts };
}

/** Templates take a call's arguments as an object, and ask whether a message has the key for calls. */
function withCalls(message: Message, dialect: Dialect): Turn {
  const { tool_calls: calls, tool_call_id: id } = message;
  const fitted = (whole?: string | null): string | undefined =>
    dialect === LISTED
      ? (whole ?? '').padStart(LISTED_ID_LENGTH, '0').slice(-LISTED_ID_LENGTH)
      : (whole ?? undefined);
  const parsed = calls?.map((call) => ({
    id: fitted(call.id),
    type: 'function',
    function: { name: call.function.name, arguments: parsedOrText(call.function.arguments) },
  }));
  const tool_calls = parsed?.length ? parsed : null;
  return { ...message, tool_calls, tool_call_id: id ? fitted(id) : null };
}

function parsedOrText(text: string): unknown {
  // A call that was cut short, or is nested too deeply to walk, is still part of the conversation.
  if (jsonExcess(Buffer.from(text), JSON_LIMITS.message) !== undefined) return text;
  try {
    return parseWritten(text || '{}');
  } catch {
    return text;
  }
}

/** For a template that knows no tools: writes the tools, calls and results as the text of plain messages. */
function spelledOut({ messages, tools }: Chat): Message[] {
  const { opening, closing, key } = TAGGED;
  const call = (name: string, values: string): string =>
    `${opening}${CALL_START}${name}", "${key}": ${values}}${closing}`;
  const plain: Message[] = [];
  for (const [index, { tool_calls: calls, ...message }] of messages.entries()) {
    if (message.role === 'tool') {
      // Many templates demand that roles alternate, so results share a message.
      const earlier = messages[index - 1]?.role === 'tool' ? `${plain.pop()?.content ?? ''}\n` : '';
      const content = `${earlier}<tool_response>\n${message.content}\n</tool_response>`;
      plain.push({ role: 'user', content });
    } else {
      const written = (calls ?? []).map((one) => call(one.function.name, one.function.arguments));
      plain.push({ ...message, content: [message.content, ...written].filter(Boolean).join('\n') });
    }
  }
  const [first, ...others] = plain;
  if (tools.length === 0 || !first) return plain;
  const guide = [
    'These tools are at your service:',
    ...tools.map((tool) => dumps(loads(asWritten(tool.function)), COMPACT)),
    'When one would help, call it like this, and its result will follow:',
    call('NAME', '{"PARAMETER": VALUE}'),
  ].join('\n');
  // Some templates refuse a system message, so none is added.
  const content =
    first.role === 'system' ? `${first.content}\n\n${guide}` : `${guide}\n\n${first.content}`;
  return [{ ...first, content }, ...others];
}
