import type { Tool } from './chat-fields.ts';
import type { Manner } from './chat-template.ts';
import { formatOfTag, type Format, type JsonSchema, type Tag } from './grammar/format.ts';
import { invalidField, type GenerationRequest } from './request.ts';
import { CALL_START, THINKING, type Dialect } from './tool-dialects.ts';

const DESCRIPTIVE = ['type', 'title', 'description', 'required', '$schema'];

const or = (...elements: Format[]): Format => ({ type: 'or', elements });
const sequence = (...elements: Format[]): Format => ({ type: 'sequence', elements });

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
function argumentsSchemaOf({ function: { parameters } }: Tool): JsonSchema {
  const { properties, ...rest } = parameters ?? { properties: {} };
  const listsNone =
    JSON.stringify(properties) === '{}' &&
    Object.keys(rest).every((keyword) => DESCRIPTIVE.includes(keyword)) &&
    [rest.required ?? []].flat().length === 0;
  return { ...parameters, type: 'object', ...(listsNone && { maxProperties: 0 }) };
}

/** What follows `CALL_START`, up to the arguments. */
export function callHeader({ function: { name } }: Tool, { key }: Dialect): string {
  return `${name}", "${key}": `;
}

/** The form of a whole answer, thoughts and calls included. Undefined if any text will do. */
export function formatOf(demands: Demands, { dialect, thinking }: Manner): Format | undefined {
  const { content, tools, mustCall } = demands;
  const calls = tools.length > 0 ? callsFormat(demands, dialect) : undefined;
  if (calls && !content && !mustCall) {
    // Until the first call any text is allowed, and so are thoughts.
    const triggers = [dialect.trigger];
    return { type: 'triggered_tags', triggers, tags: [calls], stop_after_first: true };
  }
  const either = calls && content && or(calls, content.format);
  const answer = mustCall ? calls : (either ?? content?.format);
  if (!answer || thinking === 'never') return answer;
  const begin = thinking === 'begun' ? '' : THINKING.begin;
  const thoughts = sequence(
    { type: 'tag', begin, content: { type: 'any_text' }, end: THINKING.end },
    { type: 'regex', pattern: '\\n{0,2}' },
  );
  if (thinking === 'begun') return sequence(thoughts, answer);
  return sequence(or(thoughts, { type: 'const_string', value: '' }), answer);
}

function callsFormat({ tools, callsOnce }: Demands, dialect: Dialect): Tag {
  const tags = tools.map((tool): Tag => {
    const [json_schema, is_loose] = [argumentsSchemaOf(tool), !tool.function.strict];
    const content: Format = { type: 'json_schema', json_schema, is_loose };
    return { type: 'tag', begin: callHeader(tool, dialect), content, end: '}' };
  });
  const separator = `${dialect.separator}${CALL_START}`;
  const content: Format =
    callsOnce || dialect.separator === null
      ? or(...tags)
      : { type: 'tags_with_separator', tags, separator, at_least_one: true };
  return { type: 'tag', begin: dialect.opening + CALL_START, content, end: dialect.closing };
}
