// OpenAI's Responses API. full/clients.test.ts has other clients, and a published model.
import OpenAI from 'openai';
import { zodTextFormat } from 'openai/helpers/zod';
import { expect, test } from 'vitest';
import { z } from 'zod';
import { ResponseStore } from '../src/main/api/openai-responses/store.ts';
import { MIB } from '../src/shared/sizes.ts';
import { CALL_ARGUMENTS, dialectHost, eventsIn, typesOf, WEATHER } from './support/dialect-host.ts';

const { url, post, ask, lastPrompt, stall, addReciter } = await dialectHost();
const { responses } = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });
const weather = { type: 'function' as const, name: 'weather', parameters: WEATHER, strict: false };
const TALK = { model: 'talker', input: 'Hi' };
const CALL = { model: 'caller', input: 'Hi', tools: [weather] };
const streamed = async (body: object) =>
  eventsIn(await post('/v1/responses', { ...body, stream: true }));

test('thoughts, words and a call are items, the same whole and streamed', async () => {
  const output = [
    { type: 'reasoning', summary: [], content: [{ type: 'reasoning_text', text: 'Let me see.' }] },
    { type: 'message', content: [{ type: 'output_text', text: 'One moment.' }] },
    { type: 'function_call', name: 'weather', arguments: CALL_ARGUMENTS, status: 'completed' },
  ];
  const whole = await responses.create(CALL);
  expect(whole).toMatchObject({ status: 'completed', output, output_text: 'One moment.' });
  expect(whole.usage).toMatchObject({
    output_tokens: 9,
    input_tokens_details: { cached_tokens: 0 },
  });
  const { input_tokens: count } = await responses.inputTokens.count(CALL);
  expect(whole.usage!.input_tokens).toBe(count);

  let argumentsSoFar = '';
  const stream = responses
    .stream(CALL)
    .on('response.function_call_arguments.delta', ({ snapshot }) => (argumentsSoFar = snapshot));
  expect(await stream.finalResponse()).toMatchObject({
    output,
    usage: {
      input_tokens_details: { cached_tokens: count - 2 },
      output_tokens_details: { reasoning_tokens: 4 },
    },
  });
  expect(argumentsSoFar).toBe(CALL_ARGUMENTS);

  const events = await streamed(CALL);
  const textItem = (name: string) => [
    ...['output_item.added', 'content_part.added', `${name}.delta`],
    ...[`${name}.done`, 'content_part.done', 'output_item.done'],
  ];
  expect(typesOf(events).map((type) => type.replace('response.', ''))).toEqual([
    ...['created', 'in_progress', ...textItem('reasoning_text'), ...textItem('output_text')],
    ...['output_item.added', 'function_call_arguments.delta', 'function_call_arguments.done'],
    ...['output_item.done', 'completed'],
  ]);
  expect(events.map((event) => event.sequence_number)).toEqual([...events.keys()]);
});

test('a conversation is the same prompt by its items, by references and by previous_response_id', async () => {
  const first = await responses.create({ ...CALL, instructions: 'Only this once.' });
  const { call_id } = first.output[2] as { call_id: string };
  const result = { type: 'function_call_output', call_id, output: 'Rain' };
  const question = { role: 'user', content: 'Hi' };
  const references = first.output.map(({ id }) => ({ type: 'item_reference', id }));
  for (const fields of [
    { input: [question, ...first.output, result] },
    { input: [question, ...references, result] },
    { input: [result], previous_response_id: first.id },
  ]) {
    expect(await ask('/v1/responses', { ...CALL, ...fields })).toHaveProperty('output');
    expect((await lastPrompt()).replace(/^.*?<\|end\|>/, '')).toBe(
      '<|start|>user\nHi<|end|><|start|>assistant\n<think>Let me see.</think>One moment.' +
        '<tool_call>{"name": "weather", "arguments": {"city": "Bern", "day": 12.5}}</tool_call><|end|>' +
        '<|start|>tool\nRain<|end|><|start|>assistant\n',
    );
  }
});

test('a response can be fetched until it is deleted, and not if it was not to be stored', async () => {
  const { id, output } = await responses.create({ ...TALK, metadata: { job: '7' } });
  expect(await responses.retrieve(id)).toMatchObject({ output, metadata: { job: '7' } });
  await responses.delete(id);
  const unstored = await responses.create({ ...TALK, store: false });
  for (const gone of [id, unstored.id]) {
    await expect(responses.retrieve(gone)).rejects.toMatchObject({ status: 404 });
    await expect(responses.create({ ...TALK, previous_response_id: gone })).rejects.toMatchObject({
      param: 'previous_response_id',
    });
  }
});

test('the store forgets the longest unused response when it is full', () => {
  const store = new ResponseStore();
  const put = (id: string) =>
    store.put({ items: [], response: { id, text: 'x'.repeat(50 * MIB) } as never });
  for (const id of ['a', 'b', 'c']) put(id);
  expect(() => store.get('a')).toThrow('Up to 128');
  expect(store.get('b').response.id).toBe('b');
});

test("Codex's namespaces, summaries and idle web search are served, and so are custom tools", async () => {
  const calls = [
    'sky.weather", "arguments": {"city": "Bern", "day": 1}',
    'patch", "arguments": {"input": "a\\nb"}',
  ];
  await addReciter('coder', [
    ...['<think>', 'Hm.', '</think>'],
    ...calls.map((call) => `\n<tool_call>\n{"name": "${call}}\n</tool_call>`),
  ]);
  const request = {
    model: 'coder',
    input: [
      { role: 'developer', content: ['A.', 'B.'].map((text) => ({ type: 'input_text', text })) },
    ],
    tools: [
      { type: 'namespace', name: 'sky', description: '', tools: [weather] },
      { type: 'custom', name: 'patch' },
      { type: 'web_search', external_web_access: false },
    ],
    reasoning: { summary: 'auto' },
    include: ['reasoning.encrypted_content'],
  };
  const { output, id } = await responses.stream(request as never).finalResponse();
  expect(output).toMatchObject([
    { type: 'reasoning', summary: [{ type: 'summary_text', text: 'Hm.' }] },
    { type: 'function_call', namespace: 'sky', name: 'weather' },
    { type: 'custom_tool_call', name: 'patch', input: 'a\nb' },
  ]);
  await ask('/v1/responses', { ...request, input: 'Go on.', previous_response_id: id });
  const prompt = await lastPrompt();
  expect(prompt).toMatch(/system\nA\.\n\nB\..*<think>Hm\..*"sky\.weather".*\{"input": "a\\nb"\}/s);
  expect(prompt).not.toContain('web_search');
});

test('a format, a forced call and an effort bind the answer', async () => {
  const format = zodTextFormat(z.object({ sky: z.enum(['blue']) }), 'sky');
  const reasoning = { effort: 'none' as const };
  const { output_parsed } = await responses.parse({ ...TALK, text: { format }, reasoning });
  expect(output_parsed).toEqual({ sky: 'blue' });
  expect(await lastPrompt()).toMatch(/<think><\/think>\n$/);
  const time = { ...weather, name: 'time', parameters: { type: 'object', properties: {} } };
  const tool_choice = { type: 'function' as const, name: 'time' };
  const { output } = await responses.create({ ...CALL, tools: [weather, time], tool_choice });
  expect(output.at(-1)).toMatchObject({ name: 'time', arguments: '{}' });
});

test('an answer that is cut short is incomplete, and so is its last item', async () => {
  const events = await streamed({ ...CALL, max_output_tokens: 7 });
  expect(events.at(-1)).toMatchObject({
    type: 'response.incomplete',
    response: {
      incomplete_details: { reason: 'max_output_tokens' },
      output: [{ status: 'completed' }, { status: 'completed' }, { status: 'incomplete' }],
    },
  });
});

test.each<[object, string | null, RegExp]>([
  [{ background: true }, 'background', /not served/],
  [{ tools: [{ type: 'file_search' }] }, 'tools.0.type', /"file_search" is not served/],
  [{ tools: [{ type: 'web_search' }] }, 'tools.0.external_web_access', /"web_search" is not/],
  [
    { input: [{ role: 'user', content: [{ type: 'input_file' }] }] },
    'input.0.content.0.type',
    /"input_file" is not served/,
  ],
  [{ input: [{ type: 'compaction' }] }, 'input.0.type', /"compaction" is not served/],
  [{ input: [] }, 'input', /at "input"/],
  [{ reasoning: { effort: 'great' } }, 'reasoning.effort', /at "reasoning.effort"/],
  [{ input: 'long '.repeat(300) }, null, /context holds 1024/],
])('refusal %# names its cause, also as a stream', async (fields, param, message) => {
  const { status, error } = await ask('/v1/responses', { ...TALK, ...fields, stream: true });
  expect([status, error.param, error.message]).toEqual([
    400,
    param,
    expect.stringMatching(message),
  ]);
  if (!param) expect(error.code).toBe('context_length_exceeded');
});

test.for(['queue', 'prompt'] as const)('a stream stays alive in its %s', async (where) => {
  stall(where);
  const types: string[] = [];
  const stream = responses.stream(TALK).on('event', ({ type }) => types.push(type));
  expect((await stream.finalResponse()).output).toHaveLength(2);
  expect(types.slice(0, 4)).toEqual([
    'response.created',
    'response.in_progress',
    'keepalive',
    'keepalive',
  ]);
});

test("a chat completion's stream stays alive by comments", async () => {
  stall('prompt');
  const chat = { model: 'talker', messages: [{ role: 'user', content: 'Hi' }], stream: true };
  const text = await (await post('/v1/chat/completions', chat)).text();
  expect(text).toMatch(/(: keep-alive\n\n){3}.*moment.*\[DONE\]\n\n$/s);
});

test('a failure in a stream ends it with response.failed', async () => {
  stall('prompt', true);
  expect((await streamed(TALK)).at(-1)).toMatchObject({
    type: 'response.failed',
    response: { status: 'failed', error: { code: 'peer_failed', message: 'The peer is gone.' } },
  });
});
