import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { samplingDefaultsSchema } from '../models/manifest.ts';

const tokenId = z.int().nonnegative();
const length = z.int().positive().optional();
const minimum = z.int().nonnegative().optional();
const penalty = z.number().min(-2).max(2).default(0);

const contentSchema = z.union(
  [
    z.string(),
    z
      .array(z.object({ type: z.enum(['text', 'input_text']), text: z.string() }))
      .transform((parts) => parts.map(({ text }) => text).join('')),
  ],
  'expected a string, or parts of the type "text"',
);

const messageSchema = z.looseObject({
  role: z.string().transform((role) => (role === 'developer' ? 'system' : role)),
  content: contentSchema.nullish().transform((content) => content ?? ''),
});
export type Message = z.infer<typeof messageSchema>;

const tokenIds = z.array(tokenId).min(1);

const requestSchema = z.object({
  model: z.string().optional(),
  input_ids: tokenIds.optional(),
  prompt: z
    .union(
      [z.string(), z.tuple([z.string()]).transform(([text]) => text), tokenIds],
      'expected one string, or one list of token ids',
    )
    .optional(),
  text: z.string().optional(),
  messages: z.array(messageSchema).min(1).optional(),
  continue_final_message: z.boolean().default(false),
  chat_template_kwargs: z.record(z.string(), z.unknown()).default({}),
  max_completion_tokens: length,
  max_tokens: length,
  max_new_tokens: length,
  min_completion_tokens: minimum,
  min_tokens: minimum,
  min_new_tokens: minimum,
  ...samplingDefaultsSchema.shape,
  // Clients send -1 for "no limit".
  top_k: z.int().min(-1).optional(),
  seed: z.number().optional(),
  frequency_penalty: penalty,
  presence_penalty: penalty,
  logit_bias: z.record(z.string().regex(/^\d+$/), z.number().min(-100).max(100)).default({}),
  stop: z.union([z.string().transform((text) => [text]), z.array(z.string()).max(64)]).default([]),
  stop_token_ids: z.array(tokenId).default([]),
  ignore_eos: z.boolean().default(false),
  skip_special_tokens: z.boolean().default(true),
  request_id: z.string().max(200).optional(),
  id: z.string().max(200).optional(),
  stream: z.boolean().default(false),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).optional(),
});
export type GenerationRequest = z.infer<typeof requestSchema>;

/** Known fields that are not served, each with the values that ask for nothing. */
const UNSERVED: Record<string, unknown[]> = {
  n: [1],
  best_of: [1],
  tools: [[]],
  tool_choice: ['none', 'auto'],
  response_format: [{ type: 'text' }],
  json_schema: [],
  regex: [],
  structural_tag: [],
  logprobs: [false],
  return_logprob: [false],
  top_logprobs: [0],
  top_logprobs_num: [0],
  token_ids_logprob: [[]],
  echo: [false],
  return_hidden_states: [false],
  no_stop_trim: [false],
  custom_logit_processor: [],
  lora_path: [],
  bootstrap_host: [],
  bootstrap_port: [],
  bootstrap_room: [],
};

/** Reads the body of a chat or a completion. Null means absent, and unknown fields are ignored. */
export function parseGenerationRequest(body: unknown): GenerationRequest {
  const failure = {
    code: 'invalid_request',
    subject: 'The request',
    remedy: 'See docs/api.md.',
  } as const;
  const fields = Object.entries(parseOrThrow(z.looseObject({}), body, failure)).filter(
    ([, value]) => value !== null,
  );
  for (const [field, value] of fields) {
    const harmless = Object.hasOwn(UNSERVED, field) ? UNSERVED[field] : undefined;
    if (!harmless || harmless.some((other) => JSON.stringify(other) === JSON.stringify(value)))
      continue;
    throw new StagecoachError(
      'unsupported_field',
      `The field "${field}" is not served.`,
      'Leave it out.',
      field,
    );
  }
  return parseOrThrow(requestSchema, Object.fromEntries(fields), failure);
}
