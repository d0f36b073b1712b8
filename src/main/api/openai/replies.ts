// The replies of the generation routes: first their schemas, then how a generation is put into them.
import { z } from 'zod';
import { sum } from '../../../shared/lists.ts';
import { CHAT as CHAT_TASK } from '../../tasks/chat.ts';
import { COMPLETION } from '../../tasks/completion.ts';
import type { Generation } from '../../tasks/generator.ts';
import type { FinishedChoice, Growth } from '../../tasks/text/choice.ts';
import type { TokenLogprobs } from '../../tasks/text/logprobs.ts';
import type { Piece } from '../../tasks/text/message-parser.ts';
import type { TextTask } from '../../tasks/text/prompt.ts';

const count = z.int().nonnegative();
const finishReason = z.enum(['stop', 'length', 'tool_calls', 'function_call']);

const usageSchema = z.object({
  prompt_tokens: count,
  completion_tokens: count,
  total_tokens: count,
  prompt_tokens_details: z.object({ cached_tokens: count }),
  completion_tokens_details: z.object({ reasoning_tokens: count }),
});
export type Usage = z.infer<typeof usageSchema>;

const metaInfoSchema = z.object({
  route: z.array(
    z.object({
      name: z.string(),
      layers: z.tuple([count, count]).readonly().nullable(),
      device: z.string(),
      peer: z.object({ id: z.string(), name: z.string() }).nullable(),
    }),
  ),
  queue_ms: z.number(),
  ttft_ms: z.number(),
  total_ms: z.number(),
  tokens_per_s: z.number().nullable(),
  guessed_tokens: count,
  accepted_tokens: count,
});
export type MetaInfo = z.infer<typeof metaInfoSchema>;

const ratedSchema = z.object({
  id: count,
  token: z.string(),
  bytes: z.array(count),
  logprob: z.number().nullable(),
});

const chatLogprobsSchema = z.object({
  content: z.array(
    ratedSchema.extend({
      top_logprobs: z.array(ratedSchema),
      token_ids_logprobs: z.array(ratedSchema).optional(),
    }),
  ),
  refusal: z.null(),
});
type ChatLogprobs = z.infer<typeof chatLogprobsSchema>;

const textLogprobsSchema = z.object({
  tokens: z.array(z.string()),
  token_ids: z.array(count),
  token_logprobs: z.array(z.number().nullable()),
  top_logprobs: z.array(z.record(z.string(), z.number().nullable()).nullable()),
  token_ids_logprobs: z.array(z.array(ratedSchema)).optional(),
  text_offset: z.array(count),
});
type TextLogprobs = z.infer<typeof textLogprobsSchema>;

const functionSchema = z.object({ name: z.string(), arguments: z.string() });
const callSchema = z.object({
  id: z.string(),
  type: z.literal('function'),
  function: functionSchema,
});

const messageSchema = z.object({
  role: z.literal('assistant'),
  content: z.string().nullable(),
  refusal: z.null(),
  reasoning_content: z.string().optional(),
  tool_calls: z.array(callSchema).readonly().optional(),
  function_call: functionSchema.optional().describe('For a request with "functions"'),
});

const deltaSchema = messageSchema
  .omit({ refusal: true })
  .extend({
    function_call: functionSchema.partial(),
    tool_calls: z.array(
      callSchema.partial().extend({ index: count, function: functionSchema.partial() }),
    ),
  })
  .partial();
type Delta = z.infer<typeof deltaSchema>;

const chatBody = z.object({ message: messageSchema, logprobs: chatLogprobsSchema.nullable() });
const chatChunkBody = z.object({ delta: deltaSchema, logprobs: chatLogprobsSchema.nullable() });
const textBody = z.object({ text: z.string(), logprobs: textLogprobsSchema.nullable() });
type ChoiceBody = z.infer<typeof chatBody | typeof textBody>;
type ChunkBody = z.infer<typeof chatChunkBody | typeof textBody>;

const anyChoice = { index: count, hidden_states: z.array(z.number()).optional() };
const whole = { ...anyChoice, finish_reason: finishReason, output_ids: z.array(count) };
const partial = { ...anyChoice, finish_reason: finishReason.nullable() };

const head = z.object({ id: z.string(), created: count, model: z.string() });
const reply = head.extend({ usage: usageSchema, meta_info: metaInfoSchema });
const chunk = reply.partial({ usage: true, meta_info: true });

export const chatCompletionSchema = reply.extend({
  object: z.literal('chat.completion'),
  choices: z.array(chatBody.extend(whole)),
});
export const chatCompletionChunkSchema = chunk.extend({
  object: z.literal('chat.completion.chunk'),
  choices: z.array(chatChunkBody.extend(partial)),
});
export const completionSchema = reply.extend({
  object: z.literal('text_completion'),
  choices: z.array(textBody.extend(whole)),
});
export const completionChunkSchema = chunk.extend({
  object: z.literal('text_completion'),
  choices: z.array(textBody.extend(partial)),
});

/** How chat and plain completions differ on the wire. */
export interface Form {
  readonly idPrefix: string;
  readonly object: string;
  readonly chunkObject: string;
  readonly task: TextTask;
  readonly schemas: { readonly whole: z.ZodType; readonly chunk: z.ZodType };
  /** The finish reason of an answer that calls a tool. */
  readonly callReason?: 'tool_calls' | 'function_call';
  readonly whole: (choice: FinishedChoice) => ChoiceBody;
  readonly chunks: (growth: Growth) => ChunkBody[];
  readonly opening?: ChunkBody;
  readonly closing: ChunkBody;
}

/** `hasFunctions` gives the older form, in which a message has one `function_call`. */
function chatForm(hasFunctions: boolean): Form {
  const callsOf = (calls: FinishedChoice['calls']): object =>
    hasFunctions ? { function_call: calls[0]?.function } : { tool_calls: calls };
  const inForm = ({ tool_calls: calls, ...delta }: Delta): Delta =>
    hasFunctions
      ? { ...delta, function_call: calls?.[0]?.function }
      : { ...delta, tool_calls: calls };
  return {
    idPrefix: 'chatcmpl',
    object: 'chat.completion',
    chunkObject: 'chat.completion.chunk',
    task: CHAT_TASK,
    schemas: { whole: chatCompletionSchema, chunk: chatCompletionChunkSchema },
    callReason: hasFunctions ? 'function_call' : 'tool_calls',
    whole: ({ content, reasoning, calls, logprobs }) => ({
      message: {
        role: 'assistant',
        content: content === '' && calls.length > 0 ? null : content,
        refusal: null,
        ...(reasoning !== '' && { reasoning_content: reasoning }),
        ...(calls.length > 0 && callsOf(calls)),
      },
      logprobs: logprobs ? chatLogprobs(logprobs) : null,
    }),
    chunks: ({ pieces, logprobs }) =>
      (pieces.length > 0 ? pieces.map(deltaOf) : [{}]).map((delta, index) => ({
        delta: inForm(delta),
        logprobs: index === 0 && logprobs.length > 0 ? chatLogprobs(logprobs) : null,
      })),
    opening: { delta: { role: 'assistant', content: '' }, logprobs: null },
    closing: { delta: {}, logprobs: null },
  };
}

export const CHAT = chatForm(false);
export const CHAT_WITH_FUNCTIONS = chatForm(true);

export const TEXT: Form = {
  idPrefix: 'cmpl',
  object: 'text_completion',
  chunkObject: 'text_completion',
  task: COMPLETION,
  schemas: { whole: completionSchema, chunk: completionChunkSchema },
  whole: ({ content, logprobs }) => ({
    text: content,
    logprobs: logprobs ? textLogprobs(logprobs) : null,
  }),
  chunks: ({ pieces, logprobs }) => [
    {
      text: pieces.map((piece) => (piece.kind === 'content' ? piece.text : '')).join(''),
      logprobs: logprobs.length > 0 ? textLogprobs(logprobs) : null,
    },
  ],
  closing: { text: '', logprobs: null },
};

function deltaOf(piece: Piece): Delta {
  switch (piece.kind) {
    case 'content':
      return { content: piece.text };
    case 'reasoning':
      return { reasoning_content: piece.text };
    case 'call': {
      const { index, id, name } = piece;
      return { tool_calls: [{ index, id, type: 'function', function: { name, arguments: '' } }] };
    }
    case 'arguments':
      return { tool_calls: [{ index: piece.index, function: { arguments: piece.text } }] };
  }
}

function chatLogprobs(tokens: readonly TokenLogprobs[]): ChatLogprobs {
  return { content: tokens.map((token) => ({ ...token, offset: undefined })), refusal: null };
}

function textLogprobs(tokens: readonly TokenLogprobs[]): TextLogprobs {
  const hasNamed = tokens.some((token) => token.token_ids_logprobs);
  return {
    tokens: tokens.map(({ token }) => token),
    token_ids: tokens.map(({ id }) => id),
    token_logprobs: tokens.map(({ logprob }) => logprob),
    // As in OpenAI's API, each list has the chosen token, even if that is not among the likeliest.
    top_logprobs: tokens.map((own) =>
      own.logprob === null
        ? null
        : Object.fromEntries(
            [...own.top_logprobs, own].map(({ token, logprob }) => [token, logprob]),
          ),
    ),
    token_ids_logprobs: hasNamed
      ? tokens.map((token) => token.token_ids_logprobs ?? [])
      : undefined,
    text_offset: tokens.map(({ offset }) => offset),
  };
}

export function usageOf(generation: Generation): Usage {
  const { prompt_tokens, cached_tokens, choices } = generation;
  const completionTokens = sum(choices.map(({ ids }) => ids.length));
  return {
    prompt_tokens,
    completion_tokens: completionTokens,
    total_tokens: prompt_tokens + completionTokens,
    prompt_tokens_details: { cached_tokens },
    completion_tokens_details: {
      reasoning_tokens: sum(choices.map(({ reasoningTokens }) => reasoningTokens)),
    },
  };
}

export function metaOf(generation: Generation): MetaInfo {
  const { queue_ms, ttft_ms, total_ms, tokens_per_s, guessed_tokens, accepted_tokens } = generation;
  const route = generation.route.map(({ name, layers, device, peer }) => ({
    name,
    layers,
    device,
    peer,
  }));
  return { route, queue_ms, ttft_ms, total_ms, tokens_per_s, guessed_tokens, accepted_tokens };
}
