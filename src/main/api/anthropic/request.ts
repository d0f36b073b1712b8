// A request of Anthropic's Messages API, and the chat that it stands for.
import { z } from 'zod';
import { EFFORTS, type Effort, type Reasoning } from '../../../shared/conversations.ts';
import { toolNameSchema, valuesSchema } from '../../tasks/text/chat-fields.ts';
import type { GenerationRequest } from '../../tasks/text/request.ts';
import type { Unserved } from '../../tasks/text/unserved.ts';
import {
  chatToolOf,
  generationRequestOf,
  inParagraphs,
  NAMING_THE_TYPE,
  picturePart,
  textOrList,
  textPart,
  type ChatMessage,
  type Part,
} from '../translated-requests.ts';
import { thoughtsIn } from './signatures.ts';

export const UNSERVED: Unserved = { container: [], mcp_servers: [] };

const NAMES = {
  stop: 'stop_sequences',
  reasoning_effort: 'output_config.effort',
  response_format: 'output_config.format',
};

/** Claude Code begins its system prompt with this note for Anthropic. It varies, and would void the prefix cache. */
const BILLING_NOTE = 'x-anthropic-billing-header:';

const textSchema = z.object({ type: z.literal('text'), text: z.string() });
const imageSchema = z.object({
  type: z.literal('image'),
  source: z.discriminatedUnion(
    'type',
    [z.object({ type: z.literal('base64'), data: z.string() })],
    NAMING_THE_TYPE,
  ),
});
const plainSchema = z.discriminatedUnion('type', [textSchema, imageSchema], NAMING_THE_TYPE);
const documentSchema = z.object({
  type: z.literal('document'),
  source: z.discriminatedUnion(
    'type',
    [
      z.object({ type: z.literal('text'), data: z.string() }),
      z.object({ type: z.literal('content'), content: textOrList(plainSchema, textPart) }),
    ],
    'a PDF, a URL or a file is not served; send its text',
  ),
  title: z.string().nullish(),
  context: z.string().nullish(),
  citations: z
    .object({ enabled: z.literal(false, 'citations are not served').nullish() })
    .nullish(),
});
const searchResultSchema = z.object({
  type: z.literal('search_result'),
  title: z.string(),
  source: z.string(),
  content: z.array(textSchema),
  citations: documentSchema.shape.citations,
});
const shown = [textSchema, imageSchema, documentSchema, searchResultSchema] as const;
const resultPartSchema = z.discriminatedUnion(
  'type',
  [...shown, z.object({ type: z.literal('tool_reference'), tool_name: z.string() })],
  NAMING_THE_TYPE,
);

const toolSchema = z.discriminatedUnion(
  'type',
  [
    z.object({
      type: z.literal('custom').nullish(),
      name: toolNameSchema,
      description: z.string().nullish(),
      input_schema: valuesSchema,
      strict: z.boolean().nullish(),
      defer_loading: z.boolean().nullish(),
    }),
  ],
  NAMING_THE_TYPE,
);
type Tool = z.infer<typeof toolSchema>;

const blockSchema = z.discriminatedUnion(
  'type',
  [
    ...shown,
    z.object({
      type: z.literal('thinking'),
      thinking: z.string(),
      signature: z.string().nullish(),
    }),
    z.object({ type: z.literal('redacted_thinking') }),
    z.object({
      type: z.literal('tool_use'),
      id: z.string(),
      name: z.string(),
      input: valuesSchema,
    }),
    z.object({
      type: z.literal('tool_result'),
      tool_use_id: z.string(),
      content: textOrList(resultPartSchema, textPart).nullish(),
      is_error: z.boolean().nullish(),
    }),
    z.object({
      type: z.enum(['tool_addition', 'tool_removal']),
      tool: z.discriminatedUnion(
        'type',
        [
          z.object({ type: z.literal('tool_reference'), name: z.string() }),
          z.object({ type: z.literal('tool_definition'), definition: toolSchema }),
        ],
        NAMING_THE_TYPE,
      ),
    }),
  ],
  NAMING_THE_TYPE,
);
type Block = z.infer<typeof blockSchema>;

const messageSchema = z.object({
  role: z.enum(['user', 'assistant', 'system']),
  content: textOrList(blockSchema, textPart).nullish(),
  clear_at: z.enum(['next_user_message', 'never']).nullish(),
});
type Message = z.infer<typeof messageSchema>;

const parallel = { disable_parallel_tool_use: z.boolean().nullish() };
const formatSchema = z.object({ type: z.literal('json_schema'), schema: valuesSchema }).nullish();

export const countRequestSchema = z.object({
  model: z.string(),
  messages: z.array(messageSchema).min(1),
  system: textOrList(textSchema, textPart).nullish(),
  tools: z.array(toolSchema).nullish(),
  tool_choice: z
    .discriminatedUnion(
      'type',
      [
        z.object({ type: z.enum(['auto', 'any', 'none']), ...parallel }),
        z.object({ type: z.literal('tool'), name: z.string(), ...parallel }),
      ],
      NAMING_THE_TYPE,
    )
    .nullish(),
  thinking: z
    .object({
      type: z.enum(['enabled', 'adaptive', 'between_tools', 'disabled']),
      display: z.string().nullish(),
    })
    .nullish(),
  output_config: z.object({ effort: z.enum(EFFORTS).nullish(), format: formatSchema }).nullish(),
  output_format: formatSchema.describe('The earlier name of output_config.format'),
  // The model's template decides which earlier thoughts it reads, so that edit has nothing to do.
  context_management: z
    .object({
      edits: z
        .array(
          z.object({
            type: z.string().startsWith('clear_thinking', 'only "clear_thinking" is served'),
          }),
        )
        .nullish(),
    })
    .nullish(),
});

export const messagesRequestSchema = countRequestSchema.extend({
  max_tokens: z.int().positive(),
  stop_sequences: z.array(z.string()).nullish(),
  temperature: z.number().nullish(),
  top_k: z.int().nullish(),
  top_p: z.number().nullish(),
  stream: z.boolean().nullish(),
  metadata: z.object({ user_id: z.string().nullish() }).nullish(),
  cache_salt: z.string().nullish(),
});
export type MessagesRequest = z.infer<typeof messagesRequestSchema>;
export type CountRequest = z.infer<typeof countRequestSchema> & Partial<MessagesRequest>;

/** What the model reads of a block in a message's own words. */
function partsOf(block: Block | z.infer<typeof resultPartSchema>): Part[] {
  const texts = (...given: (string | null | undefined)[]): Part[] =>
    given.flatMap((text) => (text ? [textPart(text)] : []));
  if (block.type === 'text') return texts(block.text);
  if (block.type === 'image') return [picturePart(block.source.data)];
  if (block.type === 'tool_reference') return texts(`You can now call ${block.tool_name}.`);
  if (block.type === 'search_result')
    return [...texts(block.title, block.source), ...block.content.flatMap(partsOf)];
  if (block.type !== 'document') return [];
  const { title, context, source } = block;
  const content = source.type === 'text' ? texts(source.data) : source.content.flatMap(partsOf);
  return [...texts(title, context), ...content];
}

/** Results are blocks of the user's message here, and messages of their own in a chat. */
function messagesOf(role: Message['role'], blocks: readonly Block[]): ChatMessage[] {
  const message: ChatMessage = { role, content: blocks.flatMap(partsOf) };
  const results: ChatMessage[] = [];
  for (const block of blocks) {
    if (block.type === 'thinking')
      message.reasoning_content = (message.reasoning_content ?? '') + thoughtsIn(block);
    if (block.type === 'tool_use') {
      const called = { name: block.name, arguments: block.input };
      (message.tool_calls ??= []).push({ id: block.id, function: called });
    }
    if (block.type === 'tool_result') {
      const parts = (block.content ?? []).flatMap(partsOf);
      const content = block.is_error ? [textPart('The call failed.'), ...parts] : parts;
      results.push({ role: 'tool', tool_call_id: block.tool_use_id, content });
    }
  }
  const saysNothing = message.content.length === 0 && !message.tool_calls;
  const isNeeded = role === 'user' && results.length === 0;
  return saysNothing && !isNeeded ? results : [...results, message];
}

/** As the API has it, messages of one role in a row are one turn. */
function turnsOf(messages: readonly Message[]): [role: Message['role'], blocks: Block[]][] {
  const lastOfUser = messages.findLastIndex(({ role }) => role === 'user');
  const turns: [Message['role'], Block[]][] = [];
  for (const [index, { role, content, clear_at: clearAt }] of messages.entries()) {
    if (clearAt === 'next_user_message' && index < lastOfUser) continue;
    if (turns.at(-1)?.[0] !== role) turns.push([role, []]);
    for (const block of content ?? []) turns.at(-1)?.[1].push(block);
  }
  return turns;
}

/** The tools that the model has at the end of the conversation. A deferred one comes when a block names it. */
function toolsOf({ tools, messages }: CountRequest): Tool[] {
  const known = new Map((tools ?? []).map((tool) => [tool.name, tool]));
  const given = new Map([...known].filter(([, tool]) => !tool.defer_loading));
  const add = (name: string): void => {
    const tool = known.get(name);
    if (tool) given.set(name, tool);
  };
  for (const block of messages.flatMap(({ content }) => content ?? [])) {
    if (block.type === 'tool_result')
      for (const part of block.content ?? []) if ('tool_name' in part) add(part.tool_name);
    if (!('tool' in block)) continue;
    const { tool } = block;
    const name = 'name' in tool ? tool.name : tool.definition.name;
    if ('definition' in tool) known.set(name, tool.definition);
    if (block.type === 'tool_addition') add(name);
    else given.delete(name);
  }
  return [...given.values()];
}

function choiceOf({ tool_choice: choice }: CountRequest): unknown {
  if (choice?.type === 'tool') return chatToolOf(choice);
  return choice?.type === 'any' ? 'required' : choice?.type;
}

/** Claude Code asks every model for an effort. So one without levels ignores it, and another takes its nearest. */
export function nearestEffort(wanted: Effort, reasoning: Reasoning): Effort | undefined {
  const distance = (effort: Effort): number =>
    Math.abs(EFFORTS.indexOf(effort) - EFFORTS.indexOf(wanted));
  const levels = reasoning.has_levels ? reasoning.efforts : [];
  return levels.toSorted((a, b) => distance(a) - distance(b))[0];
}

export function chatOf(request: CountRequest, effort: Effort | undefined): GenerationRequest {
  const { model, max_tokens, temperature, top_k, top_p, stream, cache_salt, thinking } = request;
  const system = (request.system ?? []).filter(({ text }) => !text.startsWith(BILLING_NOTE));
  const turns = [['system', system] as const, ...turnsOf(request.messages)];
  const messages = turns.flatMap(([role, blocks]) => messagesOf(role, blocks)).map(inParagraphs);
  const last = messages.at(-1);
  const format = request.output_config?.format ?? request.output_format;
  const fields = {
    ...{ model, max_tokens, temperature, top_k, top_p, stream, cache_salt, messages },
    // A last message of the assistant's is the start of the answer.
    continue_final_message: last?.role === 'assistant' && !last.tool_calls,
    tools: toolsOf(request).map((tool) => chatToolOf({ ...tool, parameters: tool.input_schema })),
    tool_choice: choiceOf(request),
    parallel_tool_calls: !request.tool_choice?.disable_parallel_tool_use,
    response_format: format && { type: format.type, json_schema: format },
    enable_thinking: thinking && thinking.type !== 'disabled',
    reasoning_effort: effort,
    stop: request.stop_sequences,
    user: request.metadata?.user_id,
  };
  return generationRequestOf(fields, NAMES);
}
