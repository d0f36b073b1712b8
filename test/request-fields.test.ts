import OpenAI from 'openai';
import { afterAll, describe, expect, test } from 'vitest';
import { withinReplyLimit } from '../src/main/tasks/text/logprobs.ts';
import { lengthsOf, parseGenerationRequest } from '../src/main/tasks/text/request.ts';
import { startHost } from './support/host.ts';
import { TEMPLATE } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { call, post, url, close } = await startHost();
afterAll(close);
// The tiny model, with a template that shows a setting only after the system message that names it.
const template = `{% if messages[0].content == 'effort' %}[{{ reasoning_effort }}]{% endif %}${TEMPLATE}{% if messages[0].content == 'switch' and enable_thinking is not false %}<think>{% endif %}`;
const source = tinyLlama({ 'tokenizer_config.json': { chat_template: template } });
await call('add', { source, name: 'tiny', quantize: 'none' });

const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });
const messages = [{ role: 'user' as const, content: 'Hi' }];
const chat = async (fields: object) =>
  (await post('/v1/chat/completions', { messages, max_tokens: 60, ...fields })).json();
const textOf = async (fields: object) => (await chat(fields)).choices[0].message.content;
const promptOf = async (fields: object) =>
  (await (await post('/generate', { echo: true, max_tokens: 0, ...fields })).json()).choices[0]
    .text;
const own = (fields: object) => ({
  ...parseGenerationRequest({ messages, ...fields }),
  givenNames: {},
});

describe("other servers' fields", () => {
  const schema = {
    type: 'object',
    properties: { a: { const: 7 } },
    required: ['a'],
    additionalProperties: false,
  };
  const grammar = 'root ::= "x" [0-9]';

  test.each([
    [{ guided_choice: ['a.b', 'c|d'] }, /^(a\.b|c\|d)$/],
    [{ guided_json: schema }, /^\{"a": ?7\}$/],
    [{ guided_regex: 'y{3}' }, /^yyy$/],
    [{ grammar }, /^x\d$/],
  ])('%j holds the answer', async (fields, form) => {
    expect(await textOf(fields)).toMatch(form);
  });

  test.each([
    [{ structured_outputs: { choice: ['a'], json: null } }, { guided_choice: ['a'] }],
    [{ structured_outputs: { json: JSON.stringify(schema) } }, { json_schema: schema }],
    [{ structured_outputs: { regex: 'a' } }, { regex: 'a' }],
    [{ structured_outputs: { grammar } }, { grammar }],
    [{ structured_outputs: { json_object: true } }, { response_format: { type: 'json_object' } }],
    [{ guided_json: {} }, { json_schema: {} }],
    [{ guided_grammar: grammar, ebnf: grammar }, { grammar }],
    [
      { response_format: { type: 'json_object', schema } },
      { response_format: { type: 'json_schema', json_schema: { schema } } },
    ],
    [
      { response_format: { type: 'json_object', value: schema } },
      { response_format: { type: 'json_object', schema } },
    ],
    [
      { sampling_params: { temperature: 0.5, ebnf: grammar, stop: null } },
      { temperature: 0.5, grammar },
    ],
    [
      { n_predict: 3, repeat_penalty: 1.2, n_probs: 2, n_cmpl: 2 },
      { max_tokens: 3, repetition_penalty: 1.2, top_logprobs: 2, n: 2 },
    ],
    [
      { include_stop_str_in_output: true, stop: [], stop_sequences: ['a'] },
      { no_stop_trim: true, stop: 'a' },
    ],
    [
      {
        n_predict: -1,
        seed: -1,
        grammar: '',
        functions: [],
        suffix: '',
        typical_p: 1,
        mirostat: 0,
      },
      {},
    ],
    [{ bad_words: [], parameters: {}, modalities: ['text'], store: true, made_up: 1 }, {}],
  ])('%j means %j', (given, meant) => {
    expect(own(given)).toEqual(own(meant));
  });

  test.each([
    [{ suffix: 'end' }, 'suffix'],
    [{ web_search_options: {} }, 'web_search_options'],
    [{ modalities: ['text', 'audio'] }, 'modalities'],
    [{ use_beam_search: true }, 'use_beam_search'],
    [{ prompt_logprobs: 0 }, 'prompt_logprobs'],
    [{ add_generation_prompt: false }, 'add_generation_prompt'],
    [{ prompt: 'a', add_special_tokens: false }, 'add_special_tokens'],
    [
      { structured_outputs: { regex: 'a', whitespace_pattern: ' ' } },
      'structured_outputs.whitespace_pattern',
    ],
    [{ sampling_params: { stop_regex: 'a' } }, 'stop_regex'],
    [{ sampling_params: { top_p: 7 } }, 'sampling_params.top_p'],
    [{ mirostat: 2 }, 'mirostat'],
    [{ repeat_penalty: 1.1, repeat_last_n: 64 }, 'repeat_last_n'],
    [{ parameters: { max_new_tokens: 1 } }, 'parameters'],
    [{ guided_choice: [1] }, 'guided_choice.0'],
    [{ guided_regex: '(a' }, 'guided_regex'],
    [{ guided_regex: 'a', regex: 'b' }, 'guided_regex'],
    [{ guided_regex: 'a', guided_json: schema }, 'guided_regex'],
    [{ grammar: 'root ::= (' }, 'grammar'],
    [{ function_call: { name: 'missing' } }, 'function_call'],
    [{ reasoning_effort: 'low' }, 'reasoning_effort'],
    [{ prompt: 'a', reasoning_effort: 'low' }, 'reasoning_effort'],
  ])('%j is refused by name', async (fields, param) => {
    expect((await chat(fields)).error).toMatchObject({ type: 'invalid_request_error', param });
  });

  test('reasoning_effort reaches a template that takes it, and "none" turns thoughts off', async () => {
    const after = (content: string, effort?: string) =>
      promptOf({ messages: [{ role: 'system', content }], reasoning_effort: effort });
    expect(await after('effort', 'high')).toMatch(/^\[high\]/);
    expect(await after('switch')).toMatch(/<think>$/);
    expect(await after('switch', 'none')).not.toContain('<think>');
  });

  test('functions are called, and answered, in their own form', async () => {
    const functions = [{ name: 'f', parameters: schema }];
    const request = { model: 'tiny', messages, functions, function_call: { name: 'f' } };
    const [whole] = (await client.chat.completions.create(request)).choices;
    const [streamed] = (await client.chat.completions.stream(request).finalChatCompletion())
      .choices;
    for (const { message, finish_reason } of [whole, streamed]) {
      const { name, arguments: values } = message.function_call!;
      expect([finish_reason, name, JSON.parse(values)]).toEqual(['function_call', 'f', { a: 7 }]);
      expect(message.tool_calls ?? []).toEqual([]);
    }
    const result = { role: 'function', name: 'f', content: 'sunny' };
    expect(await promptOf({ messages: [...messages, whole.message, result] })).toMatch(
      /<tool_call>.*"f".*<tool_response>\nsunny/s,
    );
  });
});

describe("a reply's size", () => {
  const named = [...Array(256).keys()];
  const within = (fields: object, lengths = [1000], tokenBytes = 4) =>
    withinReplyLimit(
      own(fields),
      lengths.map((length) => ({ ids: Array(length).fill(1), text: undefined })),
      32_768,
      async (ids) => ids.map(() => Array(tokenBytes).fill(97)),
    );

  test('is limited before anything is computed', async () => {
    const fields = { input_ids: Array(1000).fill(7), echo: true, n: 128, logprobs: 20 };
    expect((await chat({ ...fields, token_ids_logprob: named })).error).toMatchObject({
      param: 'n',
      message: expect.stringContaining('the limit is 1048576'),
    });
  });

  test.each([
    ['echoed text', { echo: true, n: 128, max_tokens: 1 }, [30_000], 4],
    ['a list of prompts', { echo: true, logprobs: 20, max_tokens: 0 }, Array(128).fill(1000), 4],
    ['long answers', { n: 128, logprobs: 20, max_tokens: 4000 }, [1], 4],
    ['a least length', { n: 128, logprobs: 20, min_tokens: 4000 }, [1], 4],
    ['long named tokens', { token_ids_logprob: named, max_tokens: 1000 }, [1], 256],
  ])('counts %s', async (_, fields, lengths, tokenBytes) => {
    await expect(within(fields, lengths, tokenBytes)).rejects.toThrow(/the limit is/);
  });

  test('ends an answer of no stated length where the limit is, and leaves plain ones alone', async () => {
    const mostOf = async (fields: object) => lengthsOf(await within(fields)).most;
    expect(await mostOf({ n: 128, logprobs: 15 })).toBe(2 ** 20 / 128 / 16);
    expect(await mostOf({ logprobs: 20, max_tokens: 1e9 })).toBe(1e9);
    expect(await mostOf({ n: 128 })).toBe(Infinity);
  });
});
