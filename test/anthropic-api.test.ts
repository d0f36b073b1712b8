// Anthropic's Messages API. full/clients.test.ts has the official clients, and a published model.
import { expect, onTestFinished, test } from 'vitest';
import { CALL_ARGUMENTS, dialectHost, eventsIn, typesOf, WEATHER } from './support/dialect-host.ts';
import { TEMPLATE } from './support/tiny-checkpoint.ts';

const { call, post, ask, lastPrompt, stall, addReciter } = await dialectHost();
const weather = { name: 'weather', input_schema: WEATHER };
const HI = { role: 'user', content: 'Hi' };
const TALK = { model: 'talker', max_tokens: 200, messages: [HI] };
const CALL = { ...TALK, model: 'caller', tools: [weather] };
const create = (body: object) => ask('/v1/messages?beta=true', body);
const streamed = async (body: object) =>
  eventsIn(await post('/v1/messages', { ...body, stream: true }));

test('thoughts, words and a call are blocks, the same whole and streamed', async () => {
  const text = await (await post('/v1/messages', CALL)).text();
  expect(text).toContain('"input":{"city": "Bern", "day": 12.50}');
  const { input_tokens: count } = await ask('/v1/messages/count_tokens', CALL);
  expect(JSON.parse(text)).toMatchObject({
    content: [
      { type: 'thinking', thinking: 'Let me see.', signature: expect.stringMatching(/./) },
      { type: 'text', text: 'One moment.' },
      { type: 'tool_use', name: 'weather', input: { city: 'Bern' } },
    ],
    stop_reason: 'tool_use',
    usage: { input_tokens: count, cache_read_input_tokens: 0, output_tokens: 9 },
  });

  const events = await streamed(CALL);
  const block = ['content_block_start', 'content_block_delta', 'content_block_stop'];
  expect(typesOf(events)).toEqual([
    ...['message_start', ...block, ...block, ...block, 'message_delta', 'message_stop'],
  ]);
  const joined = (index: number, field: string) =>
    events.map((event) => (event.index === index && event.delta?.[field]) || '').join('');
  expect([joined(0, 'thinking'), joined(1, 'text'), joined(2, 'partial_json')]).toEqual([
    ...['Let me see.', 'One moment.', CALL_ARGUMENTS],
  ]);
  expect(events.at(-2)).toMatchObject({
    delta: { stop_reason: 'tool_use' },
    usage: { input_tokens: 2, cache_read_input_tokens: count - 2, output_tokens: 9 },
  });
});

test('the model reads its omitted thoughts again, and results before the words beside them', async () => {
  const { content } = await create({ ...CALL, thinking: { type: 'adaptive', display: 'omitted' } });
  expect(content[0].thinking).toBe('');
  const result = {
    type: 'tool_result',
    tool_use_id: content[2].id,
    content: 'No sky',
    is_error: true,
  };
  const notes = { type: 'document', title: 'Notes', source: { type: 'text', data: 'Dry.' } };
  const system = ['x-anthropic-billing-header: cch=1;', 'A.', 'B.'];
  await create({
    ...TALK,
    system: system.map((text) => ({ type: 'text', text, cache_control: { type: 'ephemeral' } })),
    messages: [
      ...[HI, { role: 'assistant', content: content.with(2, { ...content[2], input: { a: 1 } }) }],
      ...[
        { role: 'user', content: [result, notes] },
        { role: 'user', content: 'Well?' },
      ],
    ],
  });
  expect(await lastPrompt()).toBe(
    '<|start|>system\nA.\n\nB.<|end|><|start|>user\nHi<|end|><|start|>assistant\n<think>Let me see.</think>' +
      'One moment.<tool_call>{"name": "weather", "arguments": {"a": 1}}</tool_call><|end|>' +
      '<|start|>tool\nThe call failed.\n\nNo sky<|end|><|start|>user\nNotes\n\nDry.\n\nWell?<|end|><|start|>assistant\n',
  );
});

test("a last message of the assistant's is the start of the answer", async () => {
  await create({ ...TALK, messages: [HI, { role: 'assistant', content: 'Well,' }] });
  expect(await lastPrompt()).toMatch(/assistant\nWell,$/);
});

test('a deferred tool reaches the model once a block names it, and until one removes it', async () => {
  const tools = ['a1', 'b2', 'c3'].map((name) => ({
    ...weather,
    name,
    defer_loading: name !== 'a1',
  }));
  const offered = async (...content: object[]) => {
    await create({ ...TALK, tools, messages: [{ role: 'user', content }] });
    return (await lastPrompt()).match(/(?<="name": ")\w\d/g);
  };
  const change = (type: string, name: string) => ({ type, tool: { type: 'tool_reference', name } });
  const found = [{ type: 'tool_reference', tool_name: 'b2' }];
  expect(await offered()).toEqual(['a1']);
  expect(await offered({ type: 'tool_result', tool_use_id: 'x', content: found })).toEqual([
    'a1',
    'b2',
  ]);
  expect(await offered(change('tool_addition', 'c3'), change('tool_removal', 'a1'))).toEqual([
    'c3',
  ]);
});

test('each way to end has its reason', async () => {
  const endOf = async (fields: object) => {
    const { stop_reason, stop_sequence, content } = await create({ ...TALK, ...fields });
    return [stop_reason, stop_sequence, content.at(-1).text];
  };
  expect(await endOf({})).toEqual(['end_turn', null, 'One moment.']);
  expect(await endOf({ stop_sequences: ['xyz', ' mom'] })).toEqual([
    'stop_sequence',
    ' mom',
    'One',
  ]);
  expect(await endOf({ max_tokens: 5 })).toEqual(['max_tokens', null, 'One']);
  const { input_tokens: count } = await ask('/v1/messages/count_tokens', TALK);
  const messages = [{ role: 'user', content: 'Hi'.padEnd(1024 - 5 - count + 2, '!') }];
  expect(await endOf({ messages })).toEqual(['model_context_window_exceeded', null, 'One']);
});

test('a format and a tool_choice bind the answer, and thinking can be turned off', async () => {
  const schema = {
    type: 'object',
    properties: { sky: { const: 'blue' } },
    required: ['sky'],
    additionalProperties: false,
  };
  const output_config = { format: { type: 'json_schema', schema } };
  const { content } = await create({ ...TALK, output_config, thinking: { type: 'disabled' } });
  expect(content.map(({ text }) => JSON.parse(text))).toEqual([{ sky: 'blue' }]);
  const tools = [{ name: 'sky', input_schema: schema }];
  for (const tool_choice of [
    { type: 'tool', name: 'sky' },
    { type: 'any', disable_parallel_tool_use: true },
  ])
    expect((await create({ ...TALK, tools, tool_choice })).content.at(-1).input).toEqual({
      sky: 'blue',
    });
  expect((await create({ ...CALL, tool_choice: { type: 'none' } })).stop_reason).toBe('end_turn');
});

test("Claude Code's effort is the model's nearest level, or nothing if it has none", async () => {
  const levels = `{{ raise_exception('No such level') if reasoning_effort | default('low') not in ['low', 'high'] }}{{ reasoning_effort }}`;
  await addReciter('levels', ['Yes.'], levels + TEMPLATE);
  const fields = { thinking: { type: 'adaptive' }, output_config: { effort: 'max' } };
  expect(await create({ ...TALK, ...fields })).toMatchObject({ status: 200 });
  await create({ ...TALK, ...fields, model: 'levels' });
  expect(await lastPrompt()).toMatch(/^high</);
});

test.each<[object, number, string, RegExp]>([
  [{ model: 'other' }, 404, 'not_found_error', /no model "other"/],
  [{ max_tokens: undefined }, 400, 'invalid_request_error', /"max_tokens"/],
  [
    { tools: [{ type: 'bash_20250124', name: 'bash' }] },
    400,
    'invalid_request_error',
    /"bash_20250124" is not served/,
  ],
  [{ mcp_servers: [{}] }, 400, 'invalid_request_error', /"mcp_servers" is not served/],
  [{ stop_sequences: ['x'.repeat(2000)] }, 400, 'invalid_request_error', /"stop_sequences/],
  [{ system: 'long '.repeat(300) }, 400, 'invalid_request_error', /^prompt is too long/],
  [{ system: 'x'.repeat(9e6) }, 413, 'request_too_large', /Beside its pictures/],
])("refusal %# has Anthropic's form", async (fields, status, type, message) => {
  expect(await create({ ...TALK, ...fields, stream: true })).toMatchObject({
    ...{ status, type: 'error' },
    error: { type, message: expect.stringMatching(message) },
  });
});

test('tokens are counted beyond the context', async () => {
  const long = { ...TALK, system: 'long '.repeat(300) };
  expect((await ask('/v1/messages/count_tokens', long)).input_tokens).toBeGreaterThan(1500);
});

test("x-api-key carries the API key, and is never the owner's token", async () => {
  await call('config_set', { key: 'api_key', value: 'secret' });
  onTestFinished(() => call('config_set', { key: 'api_key', value: null }).then(() => {}));
  const withKey = (key: string) => ({ headers: { 'x-api-key': key } });
  expect(await ask('/v1/messages', TALK, withKey('secret'))).toMatchObject({ status: 200 });
  expect(await ask('/v1/messages', TALK, withKey('wrong'))).toMatchObject({
    status: 401,
    error: { type: 'authentication_error' },
  });
  expect((await post('/owner/status', {}, withKey('secret'))).status).toBe(401);
});

test('a stream stays alive by pings, and a failure in it is an event', async () => {
  stall('queue', true);
  const events = await streamed(TALK);
  expect(typesOf(events)).toEqual(['message_start', 'ping', 'error']);
  expect(events.at(-1).error).toMatchObject({
    type: 'overloaded_error',
    message: 'The peer is gone.',
  });
});
