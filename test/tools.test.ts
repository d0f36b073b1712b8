import OpenAI from 'openai';
import { afterAll, expect, test, vi } from 'vitest';
import { render } from '../src/main/tasks/text/chat-template.ts';
import { parseGenerationRequest } from '../src/main/tasks/text/request.ts';
import { MARKERS, TEMPLATES, tool } from './support/chat-formats.ts';
import { stagecoach } from './support/cli.ts';
import { startHost } from './support/host.ts';
import { reciter } from './support/reciter.ts';
import { TEMPLATE } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { host, call, url, home, close } = await startHost();
afterAll(close);
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });

const tools = [tool('weather', { city: { enum: ['Zürich', 'a"}'] } }), tool('time', {})];
const messages = [{ role: 'user' as const, content: 'Hi' }];
const THOUGHTS = ['<think>', '\nLet me', ' see.\n', '</think>'];

test.for(['tagged', 'listed', 'bare', 'pythonic'] as const)(
  'with the template %s, tool_choice forces a call of a model that knows nothing',
  async (name) => {
    const config = { chat_template: TEMPLATES[name] };
    await call('add', { source: tinyLlama({ 'tokenizer_config.json': config }), name: 'tiny' });
    const request = { model: 'tiny', messages, tools };
    const free = await client.chat.completions.create({ ...request, max_tokens: 3 });
    expect(free.choices).toMatchObject([{ finish_reason: 'length' }]);
    const tool_choice = { type: 'function' as const, function: { name: 'weather' } };
    const { choices } = await client.chat.completions.create({ ...request, tool_choice });
    const called = {
      name: 'weather',
      arguments: expect.toBeOneOf(['{"city": "Zürich"}', '{"city": "a\\"}"}']),
    };
    expect(choices).toMatchObject([
      {
        finish_reason: 'tool_calls',
        message: { content: null, tool_calls: [{ function: called }] },
      },
    ]);
  },
);

test('calls and results go to a template that has tools, and are spelled out for one that has none', () => {
  const made = { id: 'call_1', function: { name: 'weather', arguments: '{"city": "Bern"}' } };
  const request = parseGenerationRequest({
    tools,
    messages: [
      ...messages,
      { role: 'assistant', content: null, tool_calls: [made] },
      { role: 'tool', tool_call_id: 'call_1', content: 'Rain' },
    ],
  });
  const chat = { messages: request.messages!, tools, continueFinal: false, variables: {} };
  const native =
    '<tool_call>{{ tools[1].function.name }} {{ messages[1].tool_calls[0].function.arguments.city }} {{ messages[2].role }}';
  expect(render({ chat_template: native }, chat)).toBe('<tool_call>time Bern tool');
  expect(render({ chat_template: TEMPLATE }, chat)).toMatch(
    /"name":"time".*Hi.*assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}.*user\n<tool_response>\nRain/s,
  );
});

test("a model's own thoughts and calls stream apart, with their indexes", async () => {
  const pieces = [
    ...THOUGHTS,
    '\n\nOne moment.',
    '\n<tool',
    '_call>\n{"name": "wea',
    'ther", "arguments": {"ci',
    'ty": "Zürich"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "time", "arguments": {}}',
    '\n</tool_call>',
  ];
  await call('add', { source: reciter(pieces), name: 'reciter', quantize: 'none' });
  const request = { model: 'reciter', messages, tools, max_tokens: 30 };
  const whole = await client.chat.completions.create(request);
  const calls = [
    { function: { name: 'weather', arguments: '{"city": "Zürich"}' } },
    { function: { name: 'time', arguments: '{}' } },
  ];
  const expected = {
    finish_reason: 'tool_calls',
    message: { content: 'One moment.', tool_calls: calls },
  };
  expect(whole).toMatchObject({
    choices: [expected],
    usage: { completion_tokens_details: { reasoning_tokens: 4 } },
  });
  expect(whole.choices[0].message).toHaveProperty('reasoning_content', 'Let me see.');

  let thoughts = '';
  const stream = client.chat.completions
    .stream(request)
    .on('chunk', ({ choices }) => (thoughts += choices[0].delta['reasoning_content'] ?? ''));
  expect((await stream.finalChatCompletion()).choices).toMatchObject([expected]);
  expect(thoughts).toBe('Let me see.');

  const once = await client.chat.completions.create({ ...request, parallel_tool_calls: false });
  expect(once.choices[0].message.tool_calls).toMatchObject(calls.slice(0, 1));
  const none = await client.chat.completions.create({ ...request, tool_choice: 'none' });
  expect(none.choices[0].message.content).toBe(pieces.slice(4).join('').trimStart());
  const plain = await client.completions.create({ model: 'reciter', prompt: '\n' });
  expect(plain.choices[0].text).toBe(pieces.join(''));
});

test('arguments reach the client as the model wrote them, under all the rules that can be enforced', async () => {
  const written = '{"order": 7203948576102938475, "amount": 12.0, "rate": 1e-05}';
  const pieces = ['<tool_call>\n{"name": "refund", "arguments": ', written, '}\n</tool_call>'];
  await call('add', { source: reciter(pieces), name: 'refunder', quantize: 'none' });
  const argumentsWith = async (order: object) => {
    const amount = { anyOf: [{ type: 'number' }, { type: 'string', pattern: '^(.)\\1$' }] };
    const refund = tool('refund', { order, amount, rate: { exclusiveMinimum: 0, maximum: 1 } });
    const request = {
      model: 'refunder',
      messages,
      tools: [refund],
      temperature: 0,
      max_tokens: 20,
    };
    const replies = [
      await client.chat.completions.create(request),
      await client.chat.completions.stream(request).finalChatCompletion(),
    ];
    return replies.map(({ choices }) => choices[0].message.tool_calls?.[0]['function'].arguments);
  };
  expect(await argumentsWith({ type: 'integer', minimum: 1 })).toEqual([written, written]);
  for (const text of await argumentsWith({ const: 7 })) expect(text).toMatch(/^{"order": 7, /);
});

test('a constraint holds for the answer and not for the thoughts, which `chat` keeps out of its output', async () => {
  await call('add', {
    source: reciter([...THOUGHTS, '\n\n4', '2']),
    name: 'reciter',
    quantize: 'none',
  });
  expect(
    await call('chat', { model: 'reciter', messages, json_schema: { type: 'integer' } }),
  ).toMatchObject({ reasoning_content: 'Let me see.', text: '42' });
  expect(await stagecoach(home.folder, ['chat', 'reciter', 'Hi'])).toMatchObject({
    stdout: '42\n',
    stderr: 'Thinking: Let me see.\n\n',
  });
});

/** The choice that the official client gets, which must be the same whole and streamed. */
async function choiceOf(fields: object) {
  const request = { model: 'reciter', messages, max_tokens: 40, ...fields };
  const [whole] = (await client.chat.completions.create(request)).choices;
  let thoughts = '';
  const stream = client.chat.completions
    .stream(request)
    .on('chunk', ({ choices }) => (thoughts += choices[0].delta['reasoning_content'] ?? ''));
  const [streamed] = (await stream.finalChatCompletion()).choices;
  const summary = ({ message, finish_reason }: typeof whole, reasoning: string) => ({
    reasoning,
    content: message.content ?? '',
    calls: (message.tool_calls ?? []).map((made) => Object.values(made['function']).slice(0, 2)),
    finish_reason,
  });
  const choice = summary(whole, whole.message['reasoning_content'] ?? '');
  expect(summary(streamed, thoughts)).toEqual(choice);
  return choice;
}

const addReciter = (template: string, pieces: string[]) =>
  call('add', { source: reciter(pieces, template, MARKERS), name: 'reciter', quantize: 'none' });

// This model's config lists the wrong end token, and none of the right ones.
const ANALYSIS = ['<|channel|>', 'analysis', '<|message|>', 'Let me see.', '<|end|>', '<|start|>'];

test("Harmony's special tokens make thoughts and an answer, in the API, the command line and a chat", async () => {
  const final = ['assistant', '<|channel|>', 'final', '<|message|>', '42', '<|return|>'];
  await addReciter(TEMPLATES.harmony, [...ANALYSIS, ...final]);
  const expected = { reasoning: 'Let me see.', content: '42', calls: [], finish_reason: 'stop' };
  const response_format = { type: 'json_schema', json_schema: { schema: { type: 'integer' } } };
  for (const fields of [{}, { tools }, { response_format }, { stop: ['assistant', '<|end|>'] }])
    expect(await choiceOf(fields), JSON.stringify(fields)).toEqual(expected);
  await expect(choiceOf({ reasoning_effort: 'none' })).rejects.toMatchObject({
    status: 400,
    param: 'reasoning_effort',
    message: expect.stringContaining('it takes "low", "medium", "high"'),
  });

  const answer = vi.spyOn(host.generator, 'answer');
  const words = ['chat', 'reciter', 'Hi', '--reasoning-effort', 'high'];
  expect(await stagecoach(home.folder, words)).toMatchObject({
    stdout: '42\n',
    stderr: 'Thinking: Let me see.\n\n',
  });
  // The last of these efforts is not one of this model's.
  for (const reasoning_effort of ['low', 'none']) {
    const chat = { options: { reasoning_effort } };
    const { id } = await call('conversation_ask', { chat, model: 'reciter', question: 'Hi' });
    await expect
      .poll(async () => (await call('conversation_open', { id })).turns)
      .toMatchObject([{ reasoning: 'Let me see.', answer: '42' }]);
  }
  const efforts = answer.mock.calls.map(([request]) => request.reasoning_effort);
  expect(efforts.slice(-2)).toEqual(['low', undefined]);
  answer.mockRestore();
});

test("Harmony's final message ends the answer even with the token that ends any message", async () => {
  await addReciter(TEMPLATES.harmony, [
    'assistant',
    '<|channel|>',
    'final',
    '<|message|>',
    'Yes.',
    '<|end|>',
    'On',
  ]);
  const request = { model: 'reciter', messages, max_tokens: 9 };
  expect((await client.chat.completions.create(request)).choices).toMatchObject([
    { message: { content: 'Yes.' }, finish_reason: 'stop' },
  ]);
});

test("Harmony's call ends at its own token", async () => {
  const header = ['commentary to=functions.weather ', '<|constrain|>', 'json', '<|message|>'];
  const rest = ['assistant', '<|channel|>', ...header, '{"city":"Zü', 'rich"}', '<|call|>'];
  await addReciter(TEMPLATES.harmony, [...ANALYSIS, ...rest]);
  for (const tool_choice of ['auto', 'required'])
    expect(await choiceOf({ tools, tool_choice })).toEqual({
      ...{ reasoning: 'Let me see.', content: '', finish_reason: 'tool_calls' },
      calls: [['weather', '{"city":"Zürich"}']],
    });
});

test('a call whose quotes are special tokens becomes JSON, and ends where the model waits for its result', async () => {
  const thoughts = ['<|channel>', 'thought\nLet me see.', '<channel|>'];
  const called = ['<|tool_call>', 'call:weather{city:', '<|"|>', 'a"}', '<|"|>', '}<tool_call|>'];
  await addReciter(TEMPLATES.delimited, [...thoughts, ...called, '<|tool_response>']);
  expect(await choiceOf({ tools })).toEqual({
    ...{ reasoning: 'Let me see.', content: '', finish_reason: 'tool_calls' },
    calls: [['weather', '{"city": "a\\"}"}']],
  });
});

test("an answer ends with the token that ends the template's turns, and the user's text can't end one", async () => {
  await addReciter(TEMPLATES.delimited, ['Hello.', '<turn|>', 'And on.']);
  expect(await choiceOf({})).toMatchObject({ content: 'Hello.', finish_reason: 'stop' });
  const countOf = async (content: string) =>
    (await call('chat', { model: 'reciter', messages: [{ role: 'user', content }] })).prompt_tokens;
  expect(await countOf('<turn|>')).toBe(await countOf('1234567'));
});

test('the effort "none" keeps a model without a switch from thinking', async () => {
  await addReciter(TEMPLATE, [...THOUGHTS, 'Yes.']);
  expect(await choiceOf({})).toMatchObject({ reasoning: 'Let me see.' });
  expect(await choiceOf({ reasoning_effort: 'none', max_tokens: 2 })).toMatchObject({
    reasoning: '',
  });
});
