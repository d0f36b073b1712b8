// A request of OpenAI's Responses API, and the chat that it stands for.
import { z } from 'zod';
import { toolNameSchema, valuesSchema } from '../../tasks/text/chat-fields.ts';
import type { GenerationRequest } from '../../tasks/text/request.ts';
import { unserved, type Unserved } from '../../tasks/text/unserved.ts';
import {
  chatToolOf,
  generationRequestOf,
  inParagraphs,
  NAMING_THE_TYPE,
  readRequest,
  textOrList,
  textPart,
  type ChatMessage,
  type Part,
} from '../translated-requests.ts';

const UNSERVED: Unserved = {
  background: [false],
  context_management: [],
  conversation: [],
  moderation: [],
  prompt: [],
  'reasoning.mode': ['standard'],
  'text.verbosity': ['medium'],
  top_logprobs: [0],
};

const NAMES = {
  messages: 'input',
  max_tokens: 'max_output_tokens',
  reasoning_effort: 'reasoning.effort',
  response_format: 'text.format',
};

/** A custom tool takes any text. Models call only functions, so it becomes one with this parameter. */
const CUSTOM_PARAMETERS = {
  type: 'object',
  properties: { input: { type: 'string' } },
  required: ['input'],
  additionalProperties: false,
};

const described = { name: toolNameSchema, description: z.string().nullish() };
const callables = [
  z.object({
    type: z.literal('function'),
    ...described,
    parameters: valuesSchema.nullish(),
    strict: z.boolean().nullish(),
  }),
  z.object({
    type: z.literal('custom'),
    ...described,
    format: z
      .object({ type: z.literal('text', "a custom tool's grammar is not served") })
      .nullish(),
  }),
] as const;
const callableSchema = z.discriminatedUnion('type', callables, NAMING_THE_TYPE);

const toolSchema = z.discriminatedUnion(
  'type',
  [
    ...callables,
    z.object({ type: z.literal('namespace'), ...described, tools: z.array(callableSchema) }),
    // Codex offers a search of the server's own copy of the web by default. There is none, so it is never called.
    z.object({
      type: z.literal('web_search'),
      external_web_access: z.literal(false, 'the tool "web_search" is not served'),
    }),
  ],
  NAMING_THE_TYPE,
);

const namedSchema = z.object({
  type: z.enum(['function', 'custom']),
  name: z.string(),
  namespace: z.string().nullish(),
});
const toolChoiceSchema = z.union(
  [
    z.enum(['none', 'auto', 'required']),
    namedSchema,
    z.object({
      type: z.literal('allowed_tools'),
      mode: z.enum(['auto', 'required']),
      tools: z.array(namedSchema),
    }),
  ],
  'expected "none", "auto", "required", a function, a custom tool or "allowed_tools"',
);

const partSchema = z.discriminatedUnion(
  'type',
  [
    z.object({ type: z.enum(['input_text', 'output_text', 'text']), text: z.string() }),
    z.object({ type: z.literal('refusal'), refusal: z.string() }),
    z.object({
      type: z.literal('input_image'),
      image_url: z.string('expected a data URL; a "file_id" is not served'),
      detail: z.string().nullish(),
    }),
  ],
  NAMING_THE_TYPE,
);
const contentSchema = textOrList(partSchema, (text) => ({ type: 'input_text', text }));
const textsSchema = z.array(z.object({ text: z.string() })).nullish();
const call = { call_id: z.string(), name: z.string(), namespace: z.string().nullish() };

export const itemSchema = z.discriminatedUnion(
  'type',
  [
    z.object({
      type: z.literal('message').optional(),
      role: z.enum(['user', 'assistant', 'system', 'developer']),
      content: contentSchema,
    }),
    z.object({ type: z.literal('reasoning'), summary: textsSchema, content: textsSchema }),
    z.object({ type: z.literal('function_call'), ...call, arguments: z.string() }),
    z.object({ type: z.literal('custom_tool_call'), ...call, input: z.string() }),
    z.object({
      type: z.enum(['function_call_output', 'custom_tool_call_output']),
      call_id: z.string(),
      output: contentSchema,
    }),
    z.object({ type: z.literal('additional_tools'), tools: z.array(toolSchema) }),
    z.object({ type: z.literal('item_reference'), id: z.string() }),
  ],
  NAMING_THE_TYPE,
);
export type Item = z.infer<typeof itemSchema>;

const formatSchema = z.discriminatedUnion(
  'type',
  [
    z.object({ type: z.enum(['text', 'json_object']) }),
    z.looseObject({ type: z.literal('json_schema'), schema: valuesSchema }),
  ],
  NAMING_THE_TYPE,
);

export const responsesRequestSchema = z.object({
  model: z.string().nullish(),
  input: textOrList(itemSchema, (content) => ({ role: 'user', content })).nullish(),
  instructions: z.string().nullish(),
  previous_response_id: z.string().nullish(),
  tools: z.array(toolSchema).nullish(),
  tool_choice: toolChoiceSchema.nullish(),
  parallel_tool_calls: z.boolean().nullish(),
  text: z.object({ format: formatSchema.nullish() }).nullish(),
  reasoning: z.object({ effort: z.string().nullish(), summary: z.string().nullish() }).nullish(),
  max_output_tokens: z.int().positive().nullish(),
  temperature: z.number().nullish(),
  top_p: z.number().nullish(),
  include: z.array(z.string()).nullish(),
  metadata: z
    .record(z.string().max(64), z.string().max(512))
    .refine((pairs) => Object.keys(pairs).length <= 16, 'expected up to 16 keys')
    .nullish(),
  store: z.boolean().nullish(),
  stream: z.boolean().nullish(),
  user: z.string().nullish(),
  safety_identifier: z.string().nullish(),
  cache_salt: z.string().nullish(),
});
export type ResponsesRequest = z.infer<typeof responsesRequestSchema>;

export function responsesRequestOf(body: unknown): ResponsesRequest {
  const request = readRequest(responsesRequestSchema, body, UNSERVED);
  if (request.include?.includes('message.output_text.logprobs'))
    throw unserved('include', ' with "message.output_text.logprobs"');
  return request;
}

export type Callable = z.infer<typeof callableSchema> & { readonly namespace?: string };

/** What the model calls a tool. */
function fullNameOf({ name, namespace }: { name: string; namespace?: string | null }): string {
  return namespace ? `${namespace}.${name}` : name;
}

function callablesOf({ tools }: ResponsesRequest, items: readonly Item[]): Callable[] {
  const added = items.flatMap((item) => (item.type === 'additional_tools' ? item.tools : []));
  return [...(tools ?? []), ...added].flatMap((tool) => {
    if (tool.type === 'web_search') return [];
    if (tool.type !== 'namespace') return [tool];
    return tool.tools.map((inner) => ({ ...inner, namespace: tool.name }));
  });
}

function partsOf(content: z.infer<typeof contentSchema>): Part[] {
  return content.map((part) => {
    if (part.type !== 'input_image') return textPart('text' in part ? part.text : part.refusal);
    return { type: 'image_url', image_url: { url: part.image_url, detail: part.detail } };
  });
}

/** The thoughts, words and calls of one answer are items of their own here, and one message in a chat. */
function messagesOf(items: readonly Item[]): ChatMessage[] {
  const messages: ChatMessage[] = [];
  const answer = (): ChatMessage => {
    const last = messages.at(-1);
    if (last?.role === 'assistant') return last;
    const next = { role: 'assistant', content: [] };
    messages.push(next);
    return next;
  };
  for (const item of items) {
    if ('role' in item) {
      const parts = partsOf(item.content);
      if (item.role !== 'assistant') messages.push({ role: item.role, content: parts });
      else for (const part of parts) answer().content.push(part);
    } else if (item.type === 'reasoning') {
      const texts = (item.content?.length ? item.content : item.summary) ?? [];
      const thoughts = texts.map(({ text }) => text).join('\n\n');
      if (thoughts) answer().reasoning_content = (answer().reasoning_content ?? '') + thoughts;
    } else if ('name' in item) {
      const values = 'input' in item ? { input: item.input } : item.arguments;
      const called = { name: fullNameOf(item), arguments: values };
      (answer().tool_calls ??= []).push({ id: item.call_id, function: called });
    } else if ('output' in item)
      messages.push({ role: 'tool', tool_call_id: item.call_id, content: partsOf(item.output) });
  }
  return messages.map(inParagraphs);
}

function choiceOf({ tool_choice: choice }: ResponsesRequest): unknown {
  const named = (tool: z.infer<typeof namedSchema>): object =>
    chatToolOf({ name: fullNameOf(tool) });
  if (!choice || typeof choice === 'string') return choice;
  if (choice.type !== 'allowed_tools') return named(choice);
  return {
    type: choice.type,
    allowed_tools: { mode: choice.mode, tools: choice.tools.map(named) },
  };
}

/** `items` is the whole conversation. `tools` has the request's tools by the names that the model calls. */
export function chatOf(
  request: ResponsesRequest,
  items: readonly Item[],
): { chat: GenerationRequest; tools: ReadonlyMap<string, Callable> } {
  const { model, instructions, temperature, top_p, parallel_tool_calls, stream } = request;
  const { user, safety_identifier, cache_salt } = request;
  const tools = callablesOf(request, items).map((tool) => [fullNameOf(tool), tool] as const);
  const format = request.text?.format;
  const fields = {
    ...{ model, temperature, top_p, parallel_tool_calls, stream },
    ...{ user, safety_identifier, cache_salt },
    messages: [
      ...(instructions ? [{ role: 'system', content: instructions }] : []),
      ...messagesOf(items),
    ],
    tools: tools.map(([name, tool]) =>
      chatToolOf({
        ...tool,
        name,
        ...(tool.type === 'custom' && { parameters: CUSTOM_PARAMETERS }),
      }),
    ),
    tool_choice: choiceOf(request),
    response_format:
      format?.type === 'json_schema' ? { type: format.type, json_schema: format } : format,
    reasoning_effort: request.reasoning?.effort,
    max_tokens: request.max_output_tokens,
  };
  return { chat: generationRequestOf(fields, NAMES), tools: new Map(tools) };
}
