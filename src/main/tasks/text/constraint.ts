import type { Tool } from './chat-fields.ts';
import {
  anyOf,
  exactly,
  formatOfTag,
  inTurn,
  perhaps,
  type Format,
  type JsonSchema,
  type Tag,
} from './grammar/format.ts';
import { harmonyFormat } from './harmony.ts';
import type { Manner } from './manner.ts';
import { invalidField, type GenerationRequest } from './request.ts';
import type { Dialect, Phrase } from './tool-dialects.ts';

const DESCRIPTIVE = ['type', 'title', 'description', 'required', '$schema'];

/** What a request demands of its answers' form. */
export interface Demands {
  /** The format of an answer that calls no tool, and the request's field that asked for it. */
  readonly content: { readonly field: string; readonly format: Format } | undefined;
  /** The tools that may be called. */
  readonly tools: readonly Tool[];
  readonly mustCall: boolean;
  readonly callsOnce: boolean;
}

/** Throws if the request's fields contradict each other. */
export function demandsOf(request: GenerationRequest): Demands {
  const { tools, tool_choice: choice } = request;
  const content = contentOf(request);
  const callsOnce = !request.parallel_tool_calls;
  const wrongChoice = (how: string): Error => invalidField('tool_choice', `"tool_choice" ${how}.`);
  if (typeof choice === 'string') {
    const mustCall = choice === 'required';
    if (mustCall && tools.length === 0)
      throw wrongChoice('demands a call, but the request has no "tools"');
    return { content, tools: choice === 'none' ? [] : tools, mustCall, callsOnce };
  }
  const toolOf = ({ function: { name } }: Tool): Tool => {
    const tool = tools.find((candidate) => candidate.function.name === name);
    if (tool) return tool;
    throw wrongChoice(`names "${name}", which is not among the "tools"`);
  };
  if (choice.type === 'function')
    return { content, tools: [toolOf(choice)], mustCall: true, callsOnce: true };
  const allowed = new Set(choice.allowed_tools.tools.map(toolOf));
  const mustCall = choice.allowed_tools.mode === 'required';
  return { content, tools: [...allowed], mustCall, callsOnce };
}

function contentOf(request: GenerationRequest): Demands['content'] {
  const { response_format: response, json_schema: schema, regex, structural_tag: tag } = request;
  const json = (json_schema: JsonSchema): Format => ({ type: 'json_schema', json_schema });
  const formats: Record<string, Format | undefined | false> = {
    response_format:
      (response?.type === 'json_object' && json({ type: 'object' })) ||
      (response?.type === 'json_schema' && json(response.json_schema.schema)) ||
      (response?.type === 'structural_tag' && formatOfTag(response)),
    json_schema: schema && json(schema),
    regex: regex !== undefined && { type: 'regex', pattern: regex },
    structural_tag: tag && formatOfTag(tag),
  };
  const [first, second] = Object.entries(formats).flatMap(([field, format]) =>
    format ? [{ field, format }] : [],
  );
  if (!first || !second) return first;
  const message = `An answer can follow "${first.field}" or "${second.field}", not both.`;
  throw invalidField(second.field, message);
}

/** A tool that lists no parameters takes none. */
export function argumentsSchemaOf({ function: { parameters } }: Tool): JsonSchema {
  const { properties, ...rest } = parameters ?? { properties: {} };
  const listsNone =
    JSON.stringify(properties) === '{}' &&
    Object.keys(rest).every((keyword) => DESCRIPTIVE.includes(keyword)) &&
    [rest.required ?? []].flat().length === 0;
  return { ...parameters, type: 'object', ...(listsNone && { maxProperties: 0 }) };
}

/** The form of a whole answer, thoughts and calls included. Undefined if any text will do. */
export function formatOf(demands: Demands, manner: Manner): Format | undefined {
  const { content, tools, mustCall } = demands;
  const calls = tools.length > 0 ? callsFormat(demands, manner.dialect) : undefined;
  if (!calls && !content) return undefined;
  if (manner.hasChannels) return harmonyFormat(calls, content?.format, mustCall);
  // Until the first call any text is allowed, and so are thoughts.
  if (calls && !content && !mustCall)
    return inTurn({ type: 'any_text', excludes: [...manner.dialect.triggers] }, perhaps(calls));
  const answers = [calls, mustCall ? undefined : content?.format];
  return afterThoughts(anyOf(...answers.filter((answer) => answer !== undefined)), manner);
}

function afterThoughts(answer: Format, { thoughts, thinking }: Manner): Format {
  if (thinking === 'never' || thinking === 'unlikely') return answer;
  const { end, beforeAnswer = '' } = thoughts;
  const begin = thinking === 'begun' ? '' : thoughts.begin;
  const thought = inTurn(
    { type: 'tag', begin, content: { type: 'any_text' }, end },
    { type: 'regex', pattern: '\\n{0,2}' },
    perhaps(exactly(beforeAnswer)),
  );
  return inTurn(thinking === 'begun' ? thought : perhaps(thought), answer);
}

function phraseFormat(phrase: Phrase): Format {
  return typeof phrase === 'string' ? exactly(phrase) : { type: 'regex', pattern: phrase.pattern };
}

function callsFormat({ tools, callsOnce }: Demands, dialect: Dialect): Format {
  const { opening, header, notation, separator, closing } = dialect;
  const tags = tools.map((tool): Tag => {
    const [json_schema, is_loose] = [argumentsSchemaOf(tool), !tool.function.strict];
    const values: Format = { type: 'json_schema', json_schema, is_loose, notation };
    const content = inTurn(phraseFormat(header), values);
    return { type: 'tag', begin: tool.function.name, content, end: '' };
  });
  const calls: Format =
    callsOnce || separator === null
      ? anyOf(...tags)
      : {
          type: 'tags_with_separator',
          tags,
          separator: phraseFormat(separator),
          at_least_one: true,
        };
  return inTurn(phraseFormat(opening), calls, phraseFormat(closing));
}
