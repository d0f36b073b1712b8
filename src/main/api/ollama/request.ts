// The requests of Ollama's /api/chat and /api/generate, and the chat or completion that each stands for.
import { z } from 'zod';
import { EFFORTS } from '../../../shared/conversations.ts';
import { valuesSchema } from '../../tasks/text/chat-fields.ts';
import type { GenerationRequest } from '../../tasks/text/request.ts';
import { unserved, type Unserved } from '../../tasks/text/unserved.ts';
import { invalid } from '../bodies.ts';
import {
  generationRequestOf,
  picturePart,
  textPart,
  type ChatMessage,
} from '../translated-requests.ts';
import { keepAliveSchema } from './keep-alive.ts';

export const UNSERVED: Unserved = {
  _debug_render_only: [false],
  'options.mirostat': [0],
  'options.tfs_z': [1],
  'options.typical_p': [1],
  suffix: [],
  template: [],
};

const number = z.number().nullish();
/** The others say how to load a model, which is the owner's to decide here. */
const optionsSchema = z.object({
  temperature: number,
  top_k: number,
  top_p: number,
  min_p: number,
  seed: number,
  frequency_penalty: number,
  presence_penalty: number,
  repeat_penalty: number,
  repeat_last_n: number,
  num_predict: z.int().nullish(),
  stop: z.array(z.string()).nullish(),
});

const NAMES = {
  ...Object.fromEntries(Object.keys(optionsSchema.shape).map((name) => [name, `options.${name}`])),
  repetition_penalty: 'options.repeat_penalty',
  reasoning_effort: 'think',
  response_format: 'format',
};

const imagesSchema = z.array(z.string()).nullish();
const common = z.object({
  model: z.string(),
  stream: z.boolean().nullish(),
  format: z
    .union([z.enum(['', 'json']), valuesSchema], 'expected "json" or a JSON schema')
    .nullish(),
  think: z.union([z.boolean(), z.enum(EFFORTS)], 'expected true, false or a level').nullish(),
  options: optionsSchema.nullish(),
  keep_alive: keepAliveSchema,
  logprobs: z.boolean().nullish(),
  top_logprobs: z.int().nullish(),
  cache_salt: z.string().nullish(),
});
export type CommonRequest = z.infer<typeof common>;

const messageSchema = z.object({
  role: z.string(),
  content: z.string().nullish(),
  thinking: z.string().nullish(),
  images: imagesSchema,
  tool_calls: z
    .array(
      z.object({
        id: z.string().nullish(),
        function: z.object({ name: z.string(), arguments: valuesSchema.nullish() }),
      }),
    )
    .nullish(),
  tool_name: z.string().nullish(),
  tool_call_id: z.string().nullish(),
});
type Message = z.infer<typeof messageSchema>;

export const chatRequestSchema = common.extend({
  messages: z.array(messageSchema).nullish(),
  tools: z.array(valuesSchema).nullish(),
});
type ChatRequest = z.infer<typeof chatRequestSchema>;

export const generateRequestSchema = common.extend({
  prompt: z.string().nullish(),
  system: z.string().nullish(),
  images: imagesSchema,
  raw: z.boolean().nullish(),
  context: z.array(z.int()).nullish(),
});
export type GenerateRequest = z.infer<typeof generateRequestSchema>;

function requestOf(request: CommonRequest, input: object): GenerationRequest {
  const { model, stream, format, think, logprobs, top_logprobs, cache_salt } = request;
  const { num_predict: most, repeat_penalty: penalty, ...options } = request.options ?? {};
  const fields = {
    ...{ ...input, ...options, model, logprobs, top_logprobs, cache_salt },
    stream: stream ?? true,
    max_tokens: most && most > 0 ? most : undefined,
    // A window of no tokens turns the penalty off.
    repetition_penalty: options.repeat_last_n === 0 ? 1 : penalty,
    // As in Ollama, true is refused by a model that can't think, and false is met where it can be.
    ...(think === false ? { enable_thinking: false } : { reasoning_effort: levelOf(think) }),
    response_format: formatOf(format),
  };
  return generationRequestOf(fields, NAMES);
}

function levelOf(think: CommonRequest['think']): CommonRequest['think'] {
  return think === true ? 'medium' : think;
}

function formatOf(format: CommonRequest['format']): object | undefined {
  if (!format) return undefined;
  if (format === 'json') return { type: 'json_object' };
  return { type: 'json_schema', json_schema: { schema: format } };
}

/** Clients often send no ids. A result then answers the first open call of the tool that it names. */
function messagesOf(messages: readonly Message[]): ChatMessage[] {
  let open = new Map<string, string[]>();
  return messages.map((message, place) => {
    const { content, thinking, images, tool_name: toolName } = message;
    const calls = (message.tool_calls ?? []).map(({ id, function: called }, index) => ({
      id: id ?? `call_${place}_${index}`,
      function: { name: called.name, arguments: called.arguments ?? {} },
    }));
    if (calls.length > 0) open = new Map();
    for (const { id, function: called } of calls.toReversed()) {
      const ids = open.get(called.name) ?? [];
      ids.push(id);
      open.set(called.name, ids);
    }
    return {
      role: message.role.toLowerCase(),
      content: [...(images ?? []).map(picturePart), textPart(content ?? '')],
      ...(thinking && { reasoning_content: thinking }),
      ...(calls.length > 0 && { tool_calls: calls }),
      tool_call_id: message.tool_call_id ?? open.get(toolName ?? '')?.pop(),
    };
  });
}

export function chatOf(request: ChatRequest): GenerationRequest {
  const messages = messagesOf(request.messages ?? []);
  const last = request.messages?.at(-1);
  return requestOf(request, {
    messages,
    tools: request.tools?.map((tool) => (tool.type ? tool : { type: 'function', ...tool })),
    // A last message of the assistant's is the start of the answer.
    continue_final_message: last?.role === 'assistant' && !last.tool_calls?.length,
  });
}

const turnsSchema = z.array(z.object({ role: z.string(), content: z.string() }));
export type Turns = z.infer<typeof turnsSchema>;

/** Ollama's `context` is a list of numbers that clients only send back. Ours is the bytes of the turns as JSON. */
export function contextOf(turns: Turns): number[] {
  return [...Buffer.from(JSON.stringify(turns))];
}

function turnsIn(context: readonly number[]): Turns {
  try {
    return turnsSchema.parse(JSON.parse(Buffer.from(context).toString()));
  } catch {
    throw invalid('This "context" was not made by this server.', 'Leave it out.', 'context');
  }
}

/** The conversation that a prompt goes on with. A new system message takes the place of the old one. */
export function turnsOf({ context, system, prompt }: GenerateRequest): Turns {
  const earlier = context?.length ? turnsIn(context) : [];
  const others = earlier.filter(({ role }) => role !== 'system');
  const before = system ? [{ role: 'system', content: system }, ...others] : earlier;
  return [...before, { role: 'user', content: prompt ?? '' }];
}

export function chatOfTurns(request: GenerateRequest, turns: Turns): GenerationRequest {
  const withImages = turns.map((turn) =>
    turn === turns.at(-1) ? { ...turn, images: request.images } : turn,
  );
  return requestOf(request, { messages: messagesOf(withImages) });
}

export function completionOf(request: GenerateRequest): GenerationRequest {
  const needsTemplate = (['system', 'context', 'images'] as const).find(
    (field) => request[field]?.length,
  );
  if (needsTemplate) throw unserved(needsTemplate, ' with "raw", or without a chat template');
  return requestOf(request, { prompt: request.prompt });
}
