// The replies of the generation and embedding routes.
import { z } from 'zod';

const count = z.int().nonnegative();
const finishReason = z.enum(['stop', 'length', 'tool_calls', 'function_call']);

export const errorReplySchema = z.object({
  error: z.object({
    message: z.string(),
    type: z.string(),
    param: z.string().nullable(),
    code: z.string(),
  }),
});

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
export type ChatLogprobs = z.infer<typeof chatLogprobsSchema>;

const textLogprobsSchema = z.object({
  tokens: z.array(z.string()),
  token_ids: z.array(count),
  token_logprobs: z.array(z.number().nullable()),
  top_logprobs: z.array(z.record(z.string(), z.number().nullable()).nullable()),
  token_ids_logprobs: z.array(z.array(ratedSchema)).optional(),
  text_offset: z.array(count),
});
export type TextLogprobs = z.infer<typeof textLogprobsSchema>;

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
export type Delta = z.infer<typeof deltaSchema>;

const chatBody = z.object({ message: messageSchema, logprobs: chatLogprobsSchema.nullable() });
const chatChunkBody = z.object({ delta: deltaSchema, logprobs: chatLogprobsSchema.nullable() });
const textBody = z.object({ text: z.string(), logprobs: textLogprobsSchema.nullable() });
export type ChoiceBody = z.infer<typeof chatBody | typeof textBody>;
export type ChunkBody = z.infer<typeof chatChunkBody | typeof textBody>;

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
/** Of /generate too. */
export const completionSchema = reply.extend({
  object: z.literal('text_completion'),
  choices: z.array(textBody.extend(whole)),
});
export const completionChunkSchema = chunk.extend({
  object: z.literal('text_completion'),
  choices: z.array(textBody.extend(partial)),
});

export const embeddingsReplySchema = z.object({
  object: z.literal('list'),
  model: z.string(),
  data: z.array(
    z.object({
      object: z.literal('embedding'),
      index: count,
      embedding: z.union([z.array(z.number()), z.base64()]),
      truncated: z.literal(true).optional(),
    }),
  ),
  usage: z.object({ prompt_tokens: count, total_tokens: count }),
});
