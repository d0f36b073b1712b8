// A request's messages and tools as Python's values: read from what a client sent, and written as a template wants them.
import { createHash } from 'node:crypto';
import { JSON_LIMITS, jsonExcess } from '../../../shared/json-limits.ts';
import { asWritten } from '../../../shared/written-json.ts';
import type { Message, Tool } from './chat-fields.ts';
import { loads } from './jinja/printing.ts';
import { asDict, isDict, isList, type Dict, type Value } from './jinja/values.ts';
import { partsOf, withPictureMarks, withPlaceholders, type PictureForm } from './picture-marks.ts';
import { asJson, idLengthOf, type Call, type Dialect } from './tool-dialects.ts';

/** The names under which clients send a message's thoughts, and templates read them. */
const THOUGHT_FIELDS = ['reasoning_content', 'thinking', 'reasoning'];
const OWN_FIELDS = ['role', 'content', 'attachments', 'tool_calls', 'tool_call_id'];

export interface Turn {
  readonly role: string;
  readonly content: string;
  readonly thoughts?: string;
  readonly calls: readonly Call[];
  /** Of a result, the id of its call. */
  readonly callId?: string;
  /** The message's further fields, such as `name`. */
  readonly others?: Dict;
}

export interface Conversation {
  readonly turns: readonly Turn[];
  readonly tools: readonly Dict[];
}

/** Each keeps control tokens from being found in a text. */
export interface Escapers {
  readonly all: (text: string) => string;
  /** Spares the tags for thoughts and calls, which programs write into instructions and answers. */
  readonly butTags: (text: string) => string;
}

/** As in transformers, a field without a value is left out. */
export function dictOf(fields: Record<string, Value | undefined>): Dict {
  return new Map(
    Object.entries(fields).flatMap(([name, value]): [Value, Value][] =>
      value === undefined || value === null ? [] : [[name, value]],
    ),
  );
}

export function functionOf(tool: Dict): Dict {
  return asDict(tool.get('function') ?? null);
}

function withTexts(value: Value, change: (text: string) => string): Value {
  const inner = (one: Value): Value => withTexts(one, change);
  if (isList(value)) return value.map(inner);
  if (isDict(value)) return new Map(Array.from(value, ([key, one]) => [inner(key), inner(one)]));
  return typeof value === 'string' ? change(value) : value;
}

function parsedOrText(text: string): Value {
  // A call that was cut short, or is nested too deeply to walk, is still part of the conversation.
  if (jsonExcess(Buffer.from(text), JSON_LIMITS.message) !== undefined) return text;
  try {
    JSON.parse(text || '{}');
    return loads(text || '{}');
  } catch {
    return text;
  }
}

function turnOf(message: Message, index: number, { all, butTags }: Escapers): Turn {
  const { role, tool_calls: calls, tool_call_id: callId } = message;
  const thoughts = THOUGHT_FIELDS.map((name) => message[name]).filter(
    (value) => typeof value === 'string',
  );
  const thought = thoughts.find(Boolean) ?? thoughts[0];
  const others = Object.entries(message).filter(
    ([name, value]) => value !== null && !OWN_FIELDS.includes(name),
  );
  return {
    role: all(role),
    content: withPictureMarks(
      message,
      index,
      role === 'system' || role === 'assistant' ? butTags : all,
    ),
    thoughts: thought && all(thought),
    calls: (calls ?? []).map(({ id, function: called }) => ({
      id: id ? all(id) : undefined,
      name: all(called.name),
      values: withTexts(parsedOrText(called.arguments), all),
    })),
    callId: callId ? all(callId) : undefined,
    others: asDict(withTexts(loads(asWritten(Object.fromEntries(others))), all)),
  };
}

/** Splits turns into groups: one with calls and the results that follow it, or any other alone. */
export function roundsOf(turns: readonly Turn[]): [turn: Turn, results: Turn[]][] {
  const rounds: [Turn, Turn[]][] = [];
  for (const turn of turns) {
    const [asker, results] = rounds.at(-1) ?? [];
    if (turn.role === 'tool' && asker?.calls.length) results?.push(turn);
    else rounds.push([turn, []]);
  }
  return rounds;
}

/**
 * Most templates show no ids, so a model tells by their order which result answers which call. Clients
 * send results as they finish. Some send no ids, by which other templates look up a result's tool.
 */
function paired([asker, results]: [Turn, Turn[]], round: number): Turn[] {
  if (results.length === 0) return [asker];
  const calls = asker.calls.map((call, index) => ({
    ...call,
    id: call.id ?? results[index]?.callId ?? `call_${round}_${index}`,
  }));
  const places = new Map(calls.map(({ id }, index) => [id, index]));
  const placeOf = ({ callId = '' }: Turn): number => places.get(callId) ?? calls.length;
  const named = results.map((one, index) => ({ ...one, callId: one.callId ?? calls[index]?.id }));
  return [{ ...asker, calls }, ...named.sort((a, b) => placeOf(a) - placeOf(b))];
}

export function conversationOf(
  messages: readonly Message[],
  tools: readonly Tool[],
  escapers: Escapers,
): Conversation {
  return {
    turns: roundsOf(messages.map((message, index) => turnOf(message, index, escapers))).flatMap(
      paired,
    ),
    tools: tools.map((tool) => asDict(withTexts(loads(asWritten(tool)), escapers.all))),
  };
}

function fittedId(id: string | undefined, length: number | undefined): string | undefined {
  if (length === undefined || (id?.length === length && /^[a-z\d]+$/i.test(id))) return id;
  return createHash('sha256')
    .update(id ?? '')
    .digest('hex')
    .slice(0, length);
}

/** What a template wants of its messages, where templates differ. */
export interface Wants {
  readonly idLength: number | undefined;
  /** Templates for models that also see pictures may take content only as a list of parts. */
  readonly parts: boolean;
  /** Mistral's first templates for thoughts take them as a part of the content. */
  readonly thoughtsAsPart: boolean;
  /** Gemma 4's first templates know no role "tool", and take results in the message that has the calls. */
  readonly resultsWithCalls: boolean;
  /** Phi-4-mini's takes the tools as JSON in a field of the system message. */
  readonly toolsInSystem: boolean;
  readonly pictures?: PictureForm;
}

/** `parts` can only be found out by trying the template. */
export function wantsOf(template: string, dialect: Dialect): Wants {
  const has = (text: string): boolean => template.includes(text);
  return {
    idLength: idLengthOf(dialect),
    parts: false,
    thoughtsAsPart: has('[THINK]') && has("['thinking']") && !has('reasoning_content'),
    resultsWithCalls: has('tool_responses') && !has('tool_call_id'),
    toolsInSystem: has("message['tools']"),
  };
}

/** Templates take a call's arguments as an object, and ask whether a message has the key for calls. */
function messageOf(turn: Turn, wants: Wants): Dict {
  const { role, thoughts, calls, callId, others = [] } = turn;
  const content = withPlaceholders(turn.content, wants.pictures);
  // Most templates refuse or drop a picture that is not the user's.
  const withPictures = role === 'user' && wants.pictures?.asPart && partsOf(turn.content);
  const written = calls.map(({ id, name, values }) =>
    dictOf({
      id: fittedId(id, wants.idLength),
      type: 'function',
      function: dictOf({ name, arguments: values }),
    }),
  );
  const parts = (withPictures || [{ type: 'text', text: content }]).map(dictOf);
  if (thoughts && wants.thoughtsAsPart)
    parts.unshift(dictOf({ type: 'thinking', thinking: thoughts }));
  const own = dictOf({
    role,
    content: wants.parts || withPictures || parts.length > 1 ? parts : content,
    tool_calls: calls.length > 0 ? written : undefined,
    tool_call_id: role === 'tool' ? fittedId(callId, wants.idLength) : callId,
    ...Object.fromEntries(THOUGHT_FIELDS.map((name) => [name, thoughts])),
  });
  return new Map([...own, ...[...others].filter(([name]) => !own.has(name))]);
}

/** A template's variables `messages` and `tools`. */
export function variablesOf({ turns, tools }: Conversation, wants: Wants): Dict {
  const write = (turn: Turn): Dict => messageOf(turn, wants);
  const messages = roundsOf(turns).flatMap(([turn, results]) => {
    if (!wants.resultsWithCalls || results.length === 0) return [turn, ...results].map(write);
    const responses = results.map(({ callId, content }) =>
      dictOf({
        name: turn.calls.find(({ id }) => id === callId)?.name,
        response: withPlaceholders(content, wants.pictures),
      }),
    );
    return [write(turn).set('tool_responses', responses)];
  });
  if (wants.toolsInSystem && tools.length > 0) {
    if (turns[0]?.role !== 'system') messages.unshift(dictOf({ role: 'system', content: '' }));
    messages[0]?.set('tools', asJson(tools.map(functionOf)));
  }
  return dictOf({ messages, tools: tools.length > 0 ? [...tools] : undefined });
}
