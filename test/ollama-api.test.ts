// Ollama's API. full/clients.test.ts has the official clients, and a published model.
import { expect, test } from 'vitest';
import { dialectHost, WEATHER } from './support/dialect-host.ts';
import { folderWith, SAMPLE } from './support/folders.ts';
import { tinySeer } from './support/picture-chats.ts';
import { plainPicture } from './support/pictures.ts';
import { denseEncoder } from './support/tiny-encoder.ts';

const { host, url, call, post, ask, lastPrompt, stall, addReciter } = await dialectHost();
const weather = { type: 'function', function: { name: 'weather', parameters: WEATHER } };
const HI = { role: 'user', content: 'Hi' };
const TALK = { model: 'talker:latest', messages: [HI], stream: false };
const CALL = { ...TALK, model: 'caller', tools: [weather] };
const get = async (route: string) => (await fetch(url + route)).json();
const linesOf = async (body: object, route = '/api/chat') =>
  (await (await post(route, { ...body, stream: undefined })).text())
    .trimEnd()
    .split('\n')
    .map((line) => JSON.parse(line));

test('a chat streams its thoughts and words, then its calls whole, then its figures', async () => {
  const text = await (await post('/api/chat', CALL)).text();
  expect(text).toContain('"arguments":{"city": "Bern", "day": 12.50}');
  const tool_calls = [{ function: { name: 'weather', arguments: { city: 'Bern' } } }];
  const whole = JSON.parse(text);
  expect(whole).toMatchObject({
    message: { role: 'assistant', thinking: 'Let me see.', content: 'One moment.', tool_calls },
    ...{ model: 'caller', done: true, done_reason: 'stop', eval_count: 9 },
  });
  const { load_duration, prompt_eval_duration, eval_duration } = whole;
  expect(load_duration + prompt_eval_duration + eval_duration).toBeCloseTo(
    whole.total_duration,
    -1,
  );

  const lines = await linesOf(CALL);
  const joined = (field: string) => lines.map(({ message }) => message[field] ?? '').join('');
  expect([joined('thinking'), joined('content')]).toEqual(['Let me see.', 'One moment.']);
  expect(lines.slice(-2)).toMatchObject([
    { done: false, message: { tool_calls } },
    { done: true, prompt_eval_cached_count: whole.prompt_eval_count - 2 },
  ]);
  const cut = await ask('/api/chat', { ...CALL, options: { num_predict: 7 } });
  expect([cut.done_reason, cut.message.tool_calls]).toEqual(['length', undefined]);
});

test('results without ids are put in the order of their calls by tool_name', async () => {
  const tool_calls = ['a', 'b'].map((name) => ({ function: { name, arguments: {} } }));
  const results = ['b', 'a'].map((name) => ({
    role: 'tool',
    tool_name: name,
    content: `of ${name}`,
  }));
  const messages = [HI, { role: 'assistant', thinking: 'Hm.', tool_calls }, ...results];
  await ask('/api/chat', { ...TALK, messages });
  expect(await lastPrompt()).toMatch(/<think>Hm\..*"a".*"b".*of a.*of b/s);
});

test('options, format, think and logprobs are served', async () => {
  const options = { stop: [' mom'], num_predict: -1, num_ctx: 99_999, num_gpu: 1, mirostat: 0 };
  const { message, logprobs } = await ask('/api/chat', {
    ...TALK,
    options,
    logprobs: true,
    top_logprobs: 2,
  });
  expect(message.content).toBe('One');
  expect(logprobs[0]).toMatchObject({ token: '<think>', top_logprobs: [{ token: '<think>' }, {}] });
  const format = {
    type: 'object',
    properties: { sky: { const: 'blue' } },
    required: ['sky'],
    additionalProperties: false,
  };
  const bound = await ask('/api/chat', { ...TALK, format, think: false });
  expect([JSON.parse(bound.message.content), bound.message.thinking]).toEqual([
    { sky: 'blue' },
    undefined,
  ]);
  expect(await ask('/api/chat', { ...TALK, think: true })).toMatchObject({
    message: { thinking: 'Let me see.' },
  });
});

test('generate goes on from its context, and uses no template if it is raw or the model has none', async () => {
  const prompt = { model: 'talker', prompt: 'Hi', stream: false };
  const first = await ask('/api/generate', { ...prompt, system: 'Be kind.' });
  expect(first).toMatchObject({ response: 'One moment.', thinking: 'Let me see.' });
  await ask('/api/generate', { ...prompt, prompt: 'Más?', context: first.context });
  expect(await lastPrompt()).toMatch(
    /system\nBe kind\..*user\nHi.*assistant\nOne moment\..*user\nMás\?/s,
  );
  await addReciter('base:1b', ['Yes.'], '');
  for (const fields of [{ raw: true }, { model: 'base:1b' }]) {
    const lines = await linesOf({ ...prompt, prompt: 'Hi\n', ...fields }, '/api/generate');
    expect([await lastPrompt(), lines.at(-1).done_reason]).toEqual(['Hi\n', 'stop']);
  }
});

test('a picture is the same tokens in every dialect', async () => {
  await call('add', { source: tinySeer(), name: 'seer' });
  const data = (await plainPicture('red', 80, 40).png().toBuffer()).toString('base64');
  const image_url = `data:image/png;base64,${data}`;
  const inParts = (picture: object) => [
    { role: 'user', content: [picture, { type: 'text', text: 'Hi' }] },
  ];
  const common = { model: 'seer', temperature: 0, max_tokens: 5 };
  const chat = await ask('/v1/chat/completions', {
    ...common,
    messages: inParts({ type: 'image_url', image_url }),
  });
  const expected = [chat.choices[0].message.content, chat.usage.prompt_tokens - 2];
  expect(chat.usage.prompt_tokens).toBeGreaterThan(50);

  const options = { temperature: 0, num_predict: 5 };
  const ollama = await ask('/api/generate', {
    model: 'seer',
    prompt: 'Hi',
    images: [data],
    options,
    stream: false,
  });
  expect([ollama.response, ollama.prompt_eval_cached_count]).toEqual(expected);
  const source = { type: 'base64', media_type: 'image/png', data };
  const message = await ask('/v1/messages', {
    ...common,
    messages: inParts({ type: 'image', source }),
  });
  expect([message.content[0].text, message.usage.cache_read_input_tokens]).toEqual(expected);
  const input = inParts({ type: 'input_image', image_url });
  const { output, usage } = await ask('/v1/responses', { ...common, max_output_tokens: 5, input });
  expect([output[0].content[0].text, usage.input_tokens_details.cached_tokens]).toEqual(expected);
  expect((await ask('/api/show', { model: 'seer' })).capabilities).toContain('vision');
});

test("embed scales the model's vectors to length 1, and embeddings leaves them", async () => {
  await call('add', { source: folderWith(denseEncoder()), name: 'encoder:latest' });
  const { data } = await ask('/v1/embeddings', { model: 'encoder:latest', input: ['a', 'bc'] });
  const own = data.map(({ embedding }) => embedding);
  expect(Math.abs(own[0][0])).not.toBeCloseTo(1);
  expect(await ask('/api/embed', { model: 'encoder', input: ['a', 'bc'] })).toMatchObject({
    embeddings: own.map(([value]) => [Math.sign(value)]),
    prompt_eval_count: 3,
  });
  expect((await ask('/api/embeddings', { model: 'encoder', prompt: 'a' })).embedding).toEqual(
    own[0],
  );
  expect((await ask('/api/show', { name: 'encoder' })).capabilities).toEqual(['embedding']);
});

test('the list has tags, and only models that chat or embed', async () => {
  await call('add', { source: SAMPLE, name: 'graph' });
  const names = (await get('/api/tags')).models.map(({ name }) => name);
  expect(names).toEqual(expect.arrayContaining(['talker:latest', 'caller:latest']));
  expect(names.join()).not.toMatch(/graph|latest:/);
  const { capabilities, model_info: info } = await ask('/api/show', { model: 'talker:latest' });
  expect(capabilities).toEqual(['completion', 'tools', 'thinking']);
  expect(info[`${info['general.architecture']}.context_length`]).toBe(1024);
});

test('keep_alive says how long a model stays, unless its owner keeps it', async () => {
  const minutesLeft = async (keep_alive: unknown, fields = {}) => {
    await ask('/api/chat', { ...TALK, messages: [], keep_alive, ...fields });
    const loaded = (await get('/api/ps')).models.find(({ name }) => name === 'talker:latest');
    return loaded && Math.round((Date.parse(loaded.expires_at) - Date.now()) / 60_000);
  };
  expect(await minutesLeft('1h30m')).toBe(90);
  await host.routes.unloadUnused(0);
  expect(host.routes.has('talker')).toBe(true);
  expect(await minutesLeft(120)).toBe(2);
  expect(await minutesLeft(-1)).toBeGreaterThan(1e6);
  expect(await minutesLeft(undefined)).toBe(15);
  expect(await minutesLeft('0s', { messages: [HI] })).toBeUndefined();
  await call('load', { model: 'talker', keep: true });
  expect(await minutesLeft(0)).toBeGreaterThan(1e6);
});

test.each<[string, object, number, RegExp]>([
  ['chat', { model: 'other:latest' }, 404, /no model "other"/],
  ['chat', { keep_alive: '5 minutes' }, 400, /"keep_alive"/],
  ['chat', { options: { mirostat: 2 } }, 400, /"options.mirostat" is not served/],
  ['chat', { options: { top_p: 2 } }, 400, /"options.top_p"/],
  ['generate', { prompt: 'a', suffix: 'b' }, 400, /"suffix" is not served/],
  ['generate', { prompt: 'a', context: [1, 2] }, 400, /"context" was not made by this server/],
  ['embed', { input: 'a' }, 400, /talker/],
  ['pull', { model: 'llama3' }, 403, /stagecoach add/],
  ['copy', {}, 403, /stagecoach rename/],
])("/api/%s refuses %j in Ollama's form", async (route, fields, status, message) => {
  const error = expect.stringMatching(message);
  expect(await ask(`/api/${route}`, { ...TALK, ...fields })).toEqual({ status, error });
});

test('a model that is here can be pulled, but not deleted', async () => {
  expect(await (await post('/api/pull', TALK)).json()).toEqual({ status: 'success' });
  const { error } = await ask('/api/delete', TALK, { method: 'DELETE' });
  expect([error, host.store.has('talker')]).toEqual([
    expect.stringMatching(/stagecoach remove/),
    true,
  ]);
});

test("the routes are under the API's access rules", async () => {
  const reply = await ask('/api/chat', TALK, { headers: { origin: 'http://example.test' } });
  expect(reply).toEqual({ status: 403, error: expect.stringMatching(/Origin/) });
});

test('a stream stays alive by empty pieces, and a failure in it is a line', async () => {
  stall('prompt', true);
  const lines = await linesOf(TALK);
  expect(lines.at(-2)).toMatchObject({ done: false, message: { content: '' } });
  expect(lines.at(-1)).toEqual({ error: 'The peer is gone.' });
});

test("/tokenize and /detokenize give a prompt's or a chat's tokens, and their text", async () => {
  expect(await ask('/tokenize', { model: 'talker', prompt: 'Hi' })).toEqual({
    ...{ status: 200, count: 2, max_model_len: 1024, tokens: [72, 105] },
  });
  const { tokens } = await ask('/tokenize', { model: 'talker', messages: [HI] });
  const { prompt } = await ask('/detokenize', { model: 'talker', tokens });
  expect(prompt).toBe('<|start|>user\nHi<|end|><|start|>assistant\n');
  expect(await ask('/detokenize', { model: 'talker', tokens: [9999] })).toMatchObject({
    status: 400,
  });
});
