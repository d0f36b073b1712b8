import http from 'node:http';
import OpenAI from 'openai';
import { afterAll, describe, expect, onTestFinished, test } from 'vitest';
import { httpBridge } from '../src/shared/http-bridge.ts';
import { SAMPLE } from './support/folders.ts';
import { openHost, startHost } from './support/host.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { host, call, post, url, status, greedy, close } = await startHost();
afterAll(close);
await call('add', { source: SAMPLE });
await call('add', { source: tinyLlama(), quantize: 'none' });

const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });
const messages = [{ role: 'user' as const, content: 'Héllo' }];
const bytes = (text: string) => [...Buffer.from(text)];
/** What the tiny model's template makes of `messages`. Its tokens are bytes. */
const TEMPLATED = [256, ...bytes('user\nHéllo'), 257, 10, 256, ...bytes('assistant\n')];
const complete = async (body: object) =>
  (await post('/v1/completions', { model: 'tiny', temperature: 0, ...body })).json();
const idsOf = async (body: object) =>
  (await complete({ prompt: 'Hi', max_tokens: 16, ignore_eos: true, ...body })).choices[0]
    .output_ids;

describe('generation', () => {
  test("chat goes through the model's own template and tokenizer", async () => {
    const reply = await client.chat.completions.create({
      model: 'tiny',
      messages,
      max_tokens: 12,
      temperature: 0,
    });
    const ids = await greedy('tiny', TEMPLATED, 12);
    expect(reply).toMatchObject({
      object: 'chat.completion',
      model: 'tiny',
      choices: [{ output_ids: ids, finish_reason: 'length', message: { role: 'assistant' } }],
      usage: {
        prompt_tokens: TEMPLATED.length,
        completion_tokens: 12,
        total_tokens: TEMPLATED.length + 12,
      },
    });
    expect(reply.choices[0].message.content).toBe(
      Buffer.from(ids.filter((id) => id < 256)).toString(),
    );
  });

  test('a stream has the role first, the same text, and the usage last', async () => {
    const request = { model: 'tiny', messages, max_tokens: 60, temperature: 1, seed: 5 };
    const whole = await client.chat.completions.create(request);
    const chunks = [];
    const stream = await client.chat.completions.create({
      ...request,
      stream: true,
      stream_options: { include_usage: true },
    });
    for await (const chunk of stream) chunks.push(chunk);
    expect(chunks[0].choices[0].delta.role).toBe('assistant');
    expect(chunks.map(({ choices }) => choices[0]?.delta.content ?? '').join('')).toBe(
      whole.choices[0].message.content,
    );
    expect(chunks.at(-2)!.choices[0].finish_reason).toBe(whole.choices[0].finish_reason);
    expect(chunks.at(-1)).toMatchObject({ choices: [], usage: whole.usage });
  });

  test('a completion streams too, echoes request_id, and ends with [DONE]', async () => {
    const response = await post('/v1/completions', {
      prompt: 'Hi',
      max_tokens: 3,
      stream: true,
      request_id: 'mine',
    });
    const events = (await response.text())
      .trim()
      .split('\n\n')
      .map((event) => event.replace('data: ', ''));
    expect(events.at(-1)).toBe('[DONE]');
    expect(JSON.parse(events.at(-2)!)).toMatchObject({
      id: 'mine',
      object: 'text_completion',
      usage: { prompt_tokens: 2 },
    });
  });

  test('a seed repeats, and another seed differs', async () => {
    const [first, again, other] = [
      await idsOf({ temperature: 1, seed: 1 }),
      await idsOf({ temperature: 1, seed: 1 }),
      await idsOf({ temperature: 1, seed: 2 }),
    ];
    expect(again).toEqual(first);
    expect(other).not.toEqual(first);
  });

  test('end tokens, stop tokens and stop strings end an answer, but not before min_tokens', async () => {
    const stopped = await complete({
      input_ids: SHORT.prompt_ids,
      stop_token_ids: [SHORT.output_ids[2]],
      ignore_eos: true,
    });
    expect(stopped.choices[0]).toMatchObject({
      finish_reason: 'stop',
      output_ids: SHORT.output_ids.slice(0, 3),
    });
    const eager = { prompt: 'Hi', logit_bias: { 257: 100, 97: 50 } };
    expect((await complete(eager)).choices[0]).toMatchObject({ text: '', finish_reason: 'stop' });
    expect((await complete({ ...eager, min_tokens: 4 })).choices[0].text).toBe('aaaa');
    expect((await complete({ ...eager, min_tokens: 4, stop: 'aa' })).choices[0]).toMatchObject({
      text: '',
      output_ids: [97, 97],
    });
    expect((await complete({ ...eager, min_tokens: 4, stop: ['ab'] })).choices[0].text).toBe(
      'aaaa',
    );
  });

  test('penalties keep a token from coming back', async () => {
    const repeats = (ids: number[]) => ids.length - new Set(ids).size;
    const long = { max_tokens: 60 };
    expect(repeats(await idsOf(long))).toBeGreaterThan(5);
    for (const penalty of [
      { presence_penalty: 2 },
      { frequency_penalty: 2 },
      { repetition_penalty: 5 },
    ]) {
      expect(repeats(await idsOf({ ...long, ...penalty }))).toBeLessThan(
        repeats(await idsOf(long)) / 2,
      );
    }
  });

  test('an answer ends where the context does', async () => {
    const { usage, choices } = await complete({ input_ids: Array(1020).fill(7), ignore_eos: true });
    expect([usage.total_tokens, choices[0].finish_reason]).toEqual([1024, 'length']);
  });

  test('no_stop_trim keeps what ended the answer, and special tokens can be kept and spaced', async () => {
    const eager = {
      prompt: 'Hi',
      logit_bias: { 257: 100, 97: 50 },
      min_tokens: 3,
      no_stop_trim: true,
    };
    const textOf = async (body: object) => (await complete({ ...eager, ...body })).choices[0].text;
    expect(await textOf({ stop: 'aa' })).toBe('aa');
    expect(await textOf({})).toBe('aaa');
    expect(await textOf({ skip_special_tokens: false })).toBe('aaa<|end|>');
    expect(await textOf({ skip_special_tokens: false, spaces_between_special_tokens: true })).toBe(
      'aaa <|end|>',
    );
  });

  test("the model's generation config gives the defaults, and each of its end tokens ends it", async () => {
    const config = { do_sample: true, temperature: 1.5, top_k: 5, eos_token_id: [258, 259] };
    await call('add', {
      source: tinyLlama({ 'generation_config.json': config }),
      name: 'own',
      quantize: 'none',
    });
    const own = { model: 'own', temperature: null, seed: 3 };
    expect(await idsOf(own)).toEqual(await idsOf({ temperature: 1.5, top_k: 5, seed: 3 }));
    expect(await idsOf(own)).not.toEqual(await idsOf({}));
    for (const end of [257, 258, 259])
      expect(await idsOf({ ...own, ignore_eos: false, logit_bias: { [end]: 100 } })).toEqual([end]);
    await call('remove', { model: 'own' });
  });

  test('the tokens that the generation config suppresses are never chosen', async () => {
    const [best] = await idsOf({});
    const source = tinyLlama({ 'generation_config.json': { suppress_tokens: [best] } });
    const { notes } = await call('add', { source, name: 'own', quantize: 'none' });
    expect(notes.join()).not.toContain('suppress_tokens');
    expect(await idsOf({ model: 'own' })).toEqual(await idsOf({ logit_bias: { [best]: -100 } }));
    await call('remove', { model: 'own' });
  });

  test('a client that leaves frees its sequence', async () => {
    const leaving = new AbortController();
    const before = (await call('load', { model: 'tiny' })).stages[0].runs;
    const response = await post(
      '/v1/completions',
      { prompt: 'Hi', ignore_eos: true, stream: true },
      { signal: leaving.signal },
    );
    await response.body!.getReader().read();
    leaving.abort();
    await expect.poll(async () => (await status()).stages[0].active_sequences).toBe(0);
    expect((await status()).stages[0].runs - before).toBeLessThan(1000);
  });

  test('a worker that keeps dying in mid-stream gives an error event, and the next request is served', async () => {
    const stream = await client.chat.completions.create({
      model: 'tiny',
      messages,
      stream: true,
      logit_bias: { 257: -100 },
    });
    const killed = new Set<number>();
    const killer = setInterval(() => {
      for (const { pid, runs } of host.stages.list().map((stage) => stage.status()))
        if (runs > 0 && !killed.has(pid) && killed.add(pid)) process.kill(pid, 'SIGKILL');
    }, 5);
    onTestFinished(() => clearInterval(killer));
    await expect(stream.toReadableStream().pipeTo(new WritableStream())).rejects.toThrow(
      /The worker \d+/,
    );
    clearInterval(killer);
    expect(await greedy('tiny', SHORT.prompt_ids, 24)).toEqual(SHORT.output_ids);
  });
});

describe('refusals', () => {
  test.each([
    [{ model: 'other' }, 404, 'model', /no model "other".*"find-edges", "tiny"/],
    [{ model: 'find-edges' }, 400, 'model', /not a language model/],
    [{ temperature: 'hot' }, 400, 'temperature', /expected number/],
    [{ messages: [{ role: 'user', content: 5 }] }, 400, 'messages.0.content', /expected a string/],
    [{ messages: null }, 400, 'messages', /none of/],
    [{ input_ids: [260] }, 400, 'input_ids', /outside the vocabulary/],
    [{ input_ids: Array(1500).fill(1), stream: true }, 400, null, /1500 tokens.*1024/],
    [{ prompt: 'a'.repeat(7_000_000) }, 400, null, /7000000 characters.*1024 tokens/],
    [{ lora_path: 'x' }, 404, 'lora_path', /no adapter/],
    [{ n: 0 }, 400, 'n', /at least 1/],
    [{ seed: 0.5 }, 400, 'seed', /integer/],
    [{ max_tokens: 0 }, 400, 'max_tokens', /only with "echo"/],
    [{ min_tokens: 5, max_new_tokens: 4 }, 400, 'min_tokens', /is 5.*is 4/],
    [{ logit_bias: { 999: 1 } }, 400, 'logit_bias', /999.*vocabulary of 260/],
    [{ top_logprobs: 21 }, 400, 'top_logprobs', /at most 20/],
    [{ regex: '(a', stream: true }, 400, 'regex', /parenthesis is not closed/],
    [{ regex: 'a', json_schema: {} }, 400, 'regex', /not both/],
    [{ json_schema: '{"type"' }, 400, 'json_schema', /no JSON/],
    [{ json_schema: { type: 'text' } }, 400, 'json_schema', /schema is invalid/],
    [{ json_schema: { $dynamicRef: '#a' } }, 400, 'json_schema', /"\$dynamicRef" can't/],
    [{ structural_tag: {} }, 400, 'structural_tag', /expected "format"/],
    [{ tool_choice: 'required' }, 400, 'tool_choice', /no "tools"/],
    [{ tool_choice: { type: 'function', function: { name: 'f' } } }, 400, 'tool_choice', /"f"/],
    [{ prompt: 'a'.repeat(9_000_000) }, 413, null, /larger than the 8.0 MiB/],
  ])('case %#', async (changes, code, param, message) => {
    const response = await post('/v1/chat/completions', {
      model: 'tiny',
      messages,
      n: 1,
      user: 'ignored',
      ...changes,
    });
    expect([response.status, (await response.json()).error]).toMatchObject([
      code,
      { param, message: expect.stringMatching(message) },
    ]);
  });

  test('a body that is no JSON gets an error in the same form', async () => {
    const response = await post('/v1/completions', null, { body: '{"prompt": ' });
    expect([response.status, (await response.json()).error.code]).toEqual([400, 'invalid_request']);
  });

  test.each([
    [undefined, /chat template/, 'messages'],
    ["{{ raise_exception('roles must alternate') }}", /roles must alternate/, null],
    ['{% for i in range(1000000000) %}x{% endfor %}', /tokenizer or template/, null],
  ])('the template %s fails alone', async (template, message, param) => {
    await call('add', {
      source: tinyLlama({ 'tokenizer_config.json': { chat_template: template } }),
      name: 'odd',
    });
    const response = await post('/v1/chat/completions', { model: 'odd', messages });
    expect([response.status, (await response.json()).error]).toMatchObject([
      400,
      { message: expect.stringMatching(message), param },
    ]);
    await call('remove', { model: 'odd' });
    expect(await idsOf({})).toHaveLength(16);
  });
});

describe('access', () => {
  const get = (base: string, route: string, headers = {}) =>
    new Promise((resolve) =>
      http.get(base + route, { headers }, (response) => resolve(response.resume().statusCode)),
    );

  test('language models are listed first, and readiness follows what can be served', async () => {
    expect((await client.models.list()).data.map(({ id }) => id)).toEqual(['tiny', 'find-edges']);
    const empty = await openHost();
    expect([
      await get(url, '/readiness'),
      await get(empty.url, '/readiness'),
      await get(empty.url, '/health'),
    ]).toEqual([200, 503, 200]);
  });

  test('a key that is set is required at once, on loopback too', async () => {
    const statuses = (headers = {}) =>
      Promise.all(['/v1/models', '/v2', '/metrics', '/health'].map((to) => get(url, to, headers)));
    await call('config_set', { key: 'api_key', value: 'sesame' });
    expect(await statuses()).toEqual([401, 401, 401, 401]);
    expect(await statuses({ authorization: 'Bearer guess' })).toEqual([401, 401, 401, 401]);
    expect(await statuses({ authorization: 'Bearer sesame' })).toEqual([200, 200, 200, 200]);
    await call('config_set', { key: 'api_key', value: null });
    expect(await statuses()).toEqual([200, 200, 200, 200]);
  });

  test("another site's Host or Origin is refused, unless it has the API key", async () => {
    const keyed = await openHost({ api_key: 'sesame' });
    expect(await get(keyed.url, '/v1/models', { host: 'evil.example' })).toBe(403);
    expect(await get(keyed.url, '/v1/models', { origin: 'http://evil.example' })).toBe(403);
    expect(
      await get(keyed.url, '/v1/models', { host: 'docker.example', authorization: 'Bearer guess' }),
    ).toBe(403);
    expect(
      await get(keyed.url, '/v1/models', {
        host: 'docker.example',
        authorization: 'Bearer sesame',
      }),
    ).toBe(200);
    await expect(httpBridge(keyed.url, 'sesame')('status', {})).rejects.toMatchObject({
      code: 'unauthorized',
    });
  });
});
