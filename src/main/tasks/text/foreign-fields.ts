// Other servers' names for what is served here. A request is put into our own fields before it is parsed.
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { isEmpty, refuseUnserved, unserved, UNSERVED_BY_GENERATION } from './unserved.ts';

export const REMEDY = 'See docs/generation.md.';
export const REQUEST_FAILURE = {
  code: 'invalid_request',
  subject: 'The request',
  remedy: REMEDY,
} as const;

type Fields = Record<string, unknown>;

/** Maps each of our fields to the name under which the client sent it, if that was another. */
export type GivenNames = Readonly<Record<string, string>>;

/** Our field's name, and a schema that converts the foreign value. A result of undefined sets nothing. */
type Synonym = readonly [own: string, value?: z.ZodType];

const grammar: Synonym = [
  'structural_tag',
  z.string().transform((text) => ({ format: { type: 'grammar', grammar: text } })),
];
const choice: Synonym = [
  'structural_tag',
  z.array(z.string()).transform((texts) => ({
    format: { type: 'or', elements: texts.map((value) => ({ type: 'const_string', value })) },
  })),
];
const asFunction = (described: unknown): object => ({ type: 'function', function: described });
const functionCall = z.union(
  [z.enum(['none', 'auto']), z.object({ name: z.string() }).transform(asFunction)],
  'expected "none", "auto" or an object with a "name"',
);
const anyJson = z.boolean().transform((isOn) => (isOn ? { type: 'json_object' } : undefined));
const unlessIs = (harmless: unknown): z.ZodType =>
  z.unknown().transform((value) => (value === harmless ? undefined : value));

const SYNONYMS: Readonly<Record<string, Synonym>> = {
  // OpenAI's older form of tools
  functions: ['tools', z.array(z.unknown().transform(asFunction))],
  function_call: ['tool_choice', functionCall],
  // vLLM
  guided_choice: choice,
  guided_grammar: grammar,
  guided_json: ['json_schema'],
  guided_regex: ['regex'],
  include_stop_str_in_output: ['no_stop_trim', unlessIs(false)],
  logprob_token_ids: ['token_ids_logprob'],
  'structured_outputs.choice': choice,
  'structured_outputs.grammar': grammar,
  'structured_outputs.json': ['json_schema'],
  'structured_outputs.json_object': ['response_format', anyJson],
  'structured_outputs.regex': ['regex'],
  'structured_outputs.structural_tag': ['structural_tag'],
  // SGLang
  ebnf: grammar,
  sampling_seed: ['seed'],
  // llama.cpp
  grammar,
  n_cmpl: ['n', unlessIs(1)],
  n_predict: ['max_tokens', unlessIs(-1)],
  n_probs: ['top_logprobs', unlessIs(0)],
  repeat_penalty: ['repetition_penalty'],
  // TGI
  return_full_text: ['echo', unlessIs(false)],
  stop_sequences: ['stop'],
  top_n_tokens: ['top_logprobs', unlessIs(0)],
};

const nestedSchema = z.looseObject({
  sampling_params: z.looseObject({}).nullish(),
  structured_outputs: z.looseObject({}).nullish(),
});

/** Throws if the body asks for what is not served, or for one thing in two ways. Nulls are dropped. */
export function inOwnFields(body: unknown): { fields: Fields; givenNames: GivenNames } {
  const { sampling_params: sampling, ...given } = parseOrThrow(nestedSchema, body, REQUEST_FAILURE);
  const fields = new Map<string, unknown>();
  const givenNames = new Map<string, string>();
  const set = (own: string, value: unknown, name: string): void => {
    if (value === null || value === undefined) return;
    if (fields.has(own) && !isDeepStrictEqual(fields.get(own), value)) {
      const message = `A request can have "${givenNames.get(own) ?? own}" or "${name}", not both.`;
      throw new StagecoachError('invalid_request', message, REMEDY, name);
    }
    fields.set(own, value);
    if (name !== own) givenNames.set(own, name);
  };
  for (const [name, value] of Object.entries(given)) set(name, value, name);
  for (const [name, value] of Object.entries(sampling ?? {}))
    set(name, value, `sampling_params.${name}`);
  const flat = Object.fromEntries(fields);
  refuseUnserved(flat, UNSERVED_BY_GENERATION);
  // Even an empty object here asks for a search, so the table can't hold this field.
  if (flat.web_search_options) throw unserved('web_search_options');

  for (const [name, [own, schema = z.unknown()]] of Object.entries(SYNONYMS)) {
    const [outer = '', inner] = name.split('.');
    const value = inner ? (flat[outer] as Fields | undefined)?.[inner] : flat[outer];
    // An empty schema asks for any JSON.
    if (own === 'json_schema' ? (value ?? '') === '' : isEmpty(value)) continue;
    if (isEmpty(fields.get(own)) && own !== 'json_schema') fields.delete(own);
    const named = parseOrThrow(z.object({ [name]: schema }), { [name]: value }, REQUEST_FAILURE);
    set(own, named[name], name);
  }
  if (Array.isArray(flat.messages)) fields.set('messages', withToolCalls(flat.messages));
  return { fields: Object.fromEntries(fields), givenNames: Object.fromEntries(givenNames) };
}

/** Converts OpenAI's older messages: one has a `function_call`, and the next with the role "function" answers. */
function withToolCalls(messages: readonly unknown[]): unknown[] {
  let id = 'call_0';
  return messages.map((message, index) => {
    if (!(message instanceof Object)) return message;
    const { function_call: call, ...others } = message as Fields;
    if (others.role === 'function') return { ...others, role: 'tool', tool_call_id: id };
    if (isEmpty(call) || !isEmpty(others.tool_calls)) return message;
    id = `call_${index}`;
    return { ...others, tool_calls: [{ id, function: call }] };
  });
}

/** Rewrites an error about one of our fields, so that it uses the name that the client sent. */
export function inGivenNames(error: unknown, givenNames: GivenNames): unknown {
  if (!(error instanceof StagecoachError) || error.param === undefined) return error;
  const rename = (field: string): string =>
    Object.hasOwn(givenNames, field) ? (givenNames[field] ?? field) : field;
  const message = error.message.replace(/(?<=")\w+(?=[".])/g, rename);
  const param = error.param.replace(/^\w+/, rename);
  return new StagecoachError(error.code, message, error.remedy, param);
}
