import type { Tool } from './chat-fields.ts';
import type { Manner } from './chat-template.ts';
import { formatOfTag, type Format, type JsonSchema } from './grammar/format.ts';
import { invalidField, type GenerationRequest } from './request.ts';
import { CALL_START, THINKING, type Dialect } from './tool-dialects.ts';

const DESCRIPTIVE = ['type', 'title', 'description', 'required', '$schema'];

/** What a request demands of its answers' form. */
export interface Demands {
  /** The form of an answer that is no call, and the field that gave it. */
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
  if (choice === 'required' && tools.length === 0) {
    throw invalidField(
      'tool_choice',
      '"tool_choice" demands a call, but the request has no "tools".',
    );
  }
  if (typeof choice === 'string') {
    return {
      content,
      tools: choice === 'none' ? [] : tools,
      mustCall: choice === 'required',
      callsOnce,
    };
  }
  const { mode, tools: named } =
    choice.type === 'function' ? { mode: 'required', tools: [choice] } : choice.allowed_tools;
  const allowed = named.map(({ function: { name } }) => {
    const tool = tools.find((candidate) => candidate.function.name === name);
    if (tool) return tool;
    throw invalidField(
      'tool_choice',
      `"tool_choice" names "${name}", which is not among the "tools".`,
    );
  });
  return {
    content,
    tools: [...new Set(allowed)],
    mustCall: mode === 'required',
    callsOnce: callsOnce || choice.type === 'function',
  };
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
  if (first && second) {
    throw invalidField(
      second.field,
      `An answer can follow "${first.field}" or "${second.field}", not both.`,
    );
  }
  return first;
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
    return {
      type: 'triggered_tags',
      triggers: [dialect.trigger],
      tags: [calls],
      stop_after_first: true,
    };
  }
  const either: Format | undefined = calls &&
    content && { type: 'or', elements: [calls, content.format] };
  const answer = mustCall ? calls : (either ?? content?.format);
  if (!answer || thinking === 'never') return answer;
  const thoughts: Format = {
    type: 'sequence',
    elements: [
      {
        type: 'tag',
        begin: thinking === 'begun' ? '' : THINKING.begin,
        content: { type: 'any_text' },
        end: THINKING.end,
      },
      { type: 'regex', pattern: '\\n{0,2}' },
    ],
  };
  const nothing: Format = { type: 'const_string', value: '' };
  const before: Format =
    thinking === 'begun' ? thoughts : { type: 'or', elements: [thoughts, nothing] };
  return { type: 'sequence', elements: [before, answer] };
}

function callsFormat({ tools, callsOnce }: Demands, dialect: Dialect): Format & { type: 'tag' } {
  const { opening, separator, closing } = dialect;
  const tags = tools.map((tool): Format & { type: 'tag' } => ({
    type: 'tag',
    begin: callHeader(tool, dialect),
    content: {
      type: 'json_schema',
      json_schema: argumentsSchemaOf(tool),
      is_loose: !tool.function.strict,
    },
    end: '}',
  }));
  const content: Format =
    callsOnce || separator === null
      ? { type: 'or', elements: tags }
      : {
          type: 'tags_with_separator',
          tags,
          separator: separator + CALL_START,
          at_least_one: true,
        };
  return { type: 'tag', begin: opening + CALL_START, content, end: closing };
}
