import { z } from 'zod';
import { EFFORTS } from '../../../shared/conversations.ts';
import { MOST_NAMED_TOKENS, MOST_TOP_TOKENS, tokenId } from '../../../shared/decoder/step.ts';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { JSON_LIMITS, jsonExcess } from '../../../shared/json-limits.ts';
import { samplingDefaultsSchema } from '../../models/manifest.ts';
import { messageSchema, toolChoiceSchema, toolsSchema, valuesSchema } from './chat-fields.ts';
import {
  inGivenNames,
  inOwnFields,
  REMEDY,
  REQUEST_FAILURE,
  type GivenNames,
} from './foreign-fields.ts';
import { jsonSchemaSchema, structuralTagSchema } from './grammar/format.ts';
import { isEmpty, unserved } from './unserved.ts';

/** The most answers to one request, for all its prompts together. */
export const MOST_CHOICES = 128;
/** Biases travel in a frame's header, whose limited size all sequences of a batch share. */
const MOST_BIASES = 1024;
/** Text that may be the start of a stop string is held back, and searched again at each token. */
const LONGEST_STOP = 1024;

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
  // llama.cpp takes a schema here as `schema`, and TGI as `value`.
  z
    .object({
      type: z.literal('json_object'),
      schema: jsonSchemaSchema.nullish(),
      value: orJson(jsonSchemaSchema).nullish(),
    })
    .transform(({ type, schema, value }) => {
      const given = schema ?? value;
      if (!given || isEmpty(given)) return { type };
      return { type: 'json_schema' as const, json_schema: { schema: given } };
    }),
  z.object({ type: z.literal('json_schema'), json_schema: z.object({ schema: jsonSchemaSchema }) }),
  structuralTagSchema.safeExtend({ type: z.literal('structural_tag') }),
]);

/** The body of the three generation routes, once its null fields are gone. */
export const requestSchema = z.object({
  model: z.string().optional(),
  /** As in SGLang, but only ever the name of an adapter that has been added. */
  lora_path: z.preprocess(
    (value) => (isEmpty(value) ? undefined : value),
    z.string("expected an adapter's name").optional(),
  ),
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
  enable_thinking: z.boolean().optional(),
  reasoning_effort: z.enum(EFFORTS).optional(),
  add_generation_prompt: z.boolean().optional(),
  add_special_tokens: z.boolean().optional(),
  max_completion_tokens: length,
  max_tokens: length,
  max_new_tokens: length,
  min_completion_tokens: length,
  min_tokens: length,
  min_new_tokens: length,
  ...samplingDefaultsSchema.shape,
  do_sample: z.boolean().optional(),
  repeat_last_n: z.int().optional(),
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
  cache_salt: z.string().optional(),
  extra_key: z.string().optional(),
  speculation: z.boolean().optional(),
  request_id: z.string().max(200).optional(),
  id: z.string().max(200).optional(),
  user: z.string().optional(),
  safety_identifier: z.string().optional(),
  stream: flag,
  stream_options: z.object({ include_usage: z.boolean().nullish() }).optional(),
});
export type GenerationRequest = z.infer<typeof requestSchema> & { givenNames: GivenNames };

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

/** Whether the request has its tools as OpenAI's older `functions`, and so expects a `function_call`. */
export function usesFunctions({ givenNames }: GenerationRequest): boolean {
  return givenNames.tools === 'functions';
}

/**
 * Reads the body of a chat or a completion. Null means absent, and unknown fields are ignored.
 * A dialect that has made the body of its own fields gives their `names`.
 */
export function parseGenerationRequest(body: unknown, names: GivenNames = {}): GenerationRequest {
  let givenNames = names;
  try {
    const { fields, givenNames: synonyms } = inOwnFields(body);
    givenNames = { ...synonyms, ...names };
    const request = { ...parseOrThrow(requestSchema, fields, REQUEST_FAILURE), givenNames };
    checkLengths(request);
    refuseUnservedValues(request);
    const { do_sample: samples, temperature, seed } = request;
    return {
      ...request,
      temperature: samples === false ? 0 : (temperature ?? (samples ? 1 : undefined)),
      // llama.cpp and vLLM take -1 for "any".
      seed: seed === -1 ? undefined : seed,
      parallel_tool_calls: request.parallel_tool_calls && !usesFunctions(request),
    };
  } catch (error) {
    throw inGivenNames(error, givenNames);
  }
}

/** Whether these fields ask for something that is not served depends on the request's other fields. */
function refuseUnservedValues(request: GenerationRequest): void {
  const isChat = (request.input_ids ?? request.prompt ?? request.text) === undefined;
  if (isChat && request.add_generation_prompt === request.continue_final_message)
    throw unserved('add_generation_prompt', ', except as the opposite of "continue_final_message"');
  if (!request.input_ids && request.add_special_tokens === isChat)
    throw unserved('add_special_tokens', `, except as ${!isChat}`);
  if (!isChat && (request.reasoning_effort ?? 'none') !== 'none')
    throw unserved('reasoning_effort', ' without "messages"');
  if ((request.repeat_last_n ?? -1) !== -1 && (request.repetition_penalty ?? 1) !== 1)
    throw unserved('repeat_last_n', ': the repetition penalty counts every token');
}

function checkLengths(request: GenerationRequest): void {
  const { least, most } = lengthsOf(request);
  const [maximum = '', minimum = ''] = [MAXIMA, MINIMA].map((names) =>
    names.find((name) => request[name] !== undefined),
  );
  if (most === 0 && !request.echo)
    throw invalidField(maximum, `"${maximum}" can be 0 only with "echo".`);
  if (least > most)
    throw invalidField(minimum, `"${minimum}" is ${least}, but "${maximum}" is ${most}.`);
}
