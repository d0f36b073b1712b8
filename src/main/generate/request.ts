import { z } from 'zod';
import { MOST_NAMED_TOKENS, MOST_TOP_TOKENS, tokenId } from '../../shared/decoder/step.ts';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess } from '../../shared/json-limits.ts';
import { samplingDefaultsSchema } from '../models/manifest.ts';
import { messageSchema, toolChoiceSchema, toolsSchema, valuesSchema } from './chat-fields.ts';
import { jsonSchemaSchema, structuralTagSchema } from './grammar/format.ts';

/** Of all a request's prompts together. */
export const MOST_CHOICES = 128;
/** They travel in a frame's header, which the sequences of a batch share. */
const MOST_BIASES = 1024;
/** What may be the start of one is held back, and searched again at each token. */
const LONGEST_STOP = 1024;
const REMEDY = 'See docs/generation.md.';

const tokenIds = z.array(tokenId).min(1);
const length = z.int().nonnegative().optional();
const penalty = z.number().min(-2).max(2).default(0);
const topCount = z.int().min(0).max(MOST_TOP_TOKENS);
const stop = z.string().max(LONGEST_STOP);
const flag = z.boolean().default(false);

/** An object, or the same as JSON in a string. */
function orJson<Output>(schema: z.ZodType<Output>): z.ZodType<Output> {
  const parsed = (value: unknown, context: z.RefinementCtx): unknown => {
    if (typeof value !== 'string') return value;
    const excess = jsonExcess(Buffer.from(value), JSON_LIMITS.message);
    try {
      if (excess === undefined) return JSON.parse(value);
      context.addIssue(excess);
    } catch {
      context.addIssue('the string holds no JSON');
    }
    return z.NEVER;
  };
  return z
    .union([z.looseObject({}), z.string()], 'expected an object, or JSON in a string')
    .transform(parsed)
    .pipe(schema);
}

const responseFormatSchema = z.discriminatedUnion('type', [
  z.object({ type: z.literal('text') }),
  z.object({ type: z.literal('json_object') }),
  z.object({ type: z.literal('json_schema'), json_schema: z.object({ schema: jsonSchemaSchema }) }),
  structuralTagSchema.safeExtend({ type: z.literal('structural_tag') }),
]);

/** The body of the three generation routes, once its null fields are gone. */
export const requestSchema = z.object({
  model: z.string().optional(),
  input_ids: tokenIds.optional(),
  prompt: z
    .union(
      [z.string(), tokenIds, z.array(z.union([z.string(), tokenIds])).min(1)],
      'expected a string or token ids, or a list of them',
    )
    .optional(),
  text: z.string().optional(),
  messages: z.array(messageSchema).min(1).optional(),
  continue_final_message: flag,
  chat_template_kwargs: valuesSchema.default({}),
  max_completion_tokens: length,
  max_tokens: length,
  max_new_tokens: length,
  min_completion_tokens: length,
  min_tokens: length,
  min_new_tokens: length,
  ...samplingDefaultsSchema.shape,
  // Clients send -1 for "no limit".
  top_k: z.int().min(-1).optional(),
  // Not z.int(), which refuses most seeds of 64 bits.
  seed: z.number().refine(Number.isInteger, 'expected an integer').optional(),
  n: z.int().min(1).max(MOST_CHOICES).default(1),
  frequency_penalty: penalty,
  presence_penalty: penalty,
  logit_bias: z
    .record(z.string().regex(/^\d+$/), z.number().min(-100).max(100))
    .refine(
      (bias) => Object.keys(bias).length <= MOST_BIASES,
      `expected up to ${MOST_BIASES} tokens`,
    )
    .default({}),
  stop: z
    .union(
      [stop.transform((text) => [text]), z.array(stop).max(64)],
      `expected a string, or up to 64, of up to ${LONGEST_STOP} characters`,
    )
    .default([]),
  stop_token_ids: z.array(tokenId).max(MOST_NAMED_TOKENS).default([]),
  ignore_eos: flag,
  no_stop_trim: flag,
  skip_special_tokens: z.boolean().default(true),
  spaces_between_special_tokens: flag,
  response_format: responseFormatSchema.optional(),
  json_schema: orJson(jsonSchemaSchema).optional(),
  regex: z.string().min(1).optional(),
  structural_tag: orJson(structuralTagSchema).optional(),
  tools: toolsSchema.default([]),
  tool_choice: toolChoiceSchema.default('auto'),
  parallel_tool_calls: z.boolean().default(true),
  logprobs: z
    .union([z.boolean(), topCount], `expected true, false or a number up to ${MOST_TOP_TOKENS}`)
    .optional(),
  return_logprob: flag,
  top_logprobs: topCount.optional(),
  top_logprobs_num: topCount.optional(),
  token_ids_logprob: z.array(tokenId).max(MOST_NAMED_TOKENS).default([]),
  echo: flag,
  return_hidden_states: flag,
  cache_prompt: z.boolean().optional(),
  speculation: z.boolean().optional(),
  request_id: z.string().max(200).optional(),
  id: z.string().max(200).optional(),
  user: z.string().optional(),
  stream: flag,
  stream_options: z.object({ include_usage: z.boolean().nullish() }).optional(),
});
export type GenerationRequest = z.infer<typeof requestSchema>;

/** Known fields that are not served, each with the value that asks for nothing. */
const UNSERVED = new Map<string, unknown>([
  ['best_of', 1],
  ['custom_logit_processor', null],
  ['lora_path', null],
  ['bootstrap_host', null],
  ['bootstrap_port', null],
  ['bootstrap_room', null],
]);

const MAXIMA = ['max_completion_tokens', 'max_tokens', 'max_new_tokens'] as const;
const MINIMA = ['min_completion_tokens', 'min_tokens', 'min_new_tokens'] as const;

export function invalidField(field: string, message: string): StagecoachError {
  return new StagecoachError('invalid_request', message, REMEDY, field);
}

/** The fewest and the most tokens that the request wants of an answer. */
export function lengthsOf(request: GenerationRequest): { least: number; most: number } {
  const first = (fields: typeof MAXIMA | typeof MINIMA): number | undefined =>
    fields.map((field) => request[field]).find((value) => value !== undefined);
  return { least: first(MINIMA) ?? 0, most: first(MAXIMA) ?? Infinity };
}

/** Reads the body of a chat or a completion. Null means absent, and unknown fields are ignored. */
export function parseGenerationRequest(body: unknown): GenerationRequest {
  const failure = { code: 'invalid_request', subject: 'The request', remedy: REMEDY } as const;
  const fields = Object.entries(parseOrThrow(z.looseObject({}), body, failure)).filter(
    ([, value]) => value !== null && value !== undefined,
  );
  for (const [field, value] of fields) {
    if (!UNSERVED.has(field) || UNSERVED.get(field) === value) continue;
    throw new StagecoachError(
      'unsupported_field',
      `The field "${field}" is not served.`,
      'Leave it out.',
      field,
    );
  }
  const request = parseOrThrow(requestSchema, Object.fromEntries(fields), failure);
  const { least, most } = lengthsOf(request);
  const [maximum = '', minimum = ''] = [MAXIMA, MINIMA].map((names) =>
    names.find((name) => request[name] !== undefined),
  );
  if (most === 0 && !request.echo)
    throw invalidField(maximum, `"${maximum}" can be 0 only with "echo".`);
  if (least > most)
    throw invalidField(minimum, `"${minimum}" is ${least}, but "${maximum}" is ${most}.`);
  return request;
}
