import fc from 'fast-check';
import OpenAI from 'openai';
import { afterAll, describe, expect, test } from 'vitest';
import { mannerOf, render } from '../src/main/tasks/text/chat-template.ts';
import { demandsOf } from '../src/main/tasks/text/constraint.ts';
import { MessageParser } from '../src/main/tasks/text/message-parser.ts';
import { parseGenerationRequest } from '../src/main/tasks/text/request.ts';
import { stagecoach } from './support/cli.ts';
import { startHost } from './support/host.ts';
import { reciter } from './support/reciter.ts';
import { TEMPLATE } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { call, url, home, close } = await startHost();
afterAll(close);
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });

const tool = (name: string, properties: object) => ({
  type: 'function' as const,
  function: { name, parameters: { type: 'object', properties, required: Object.keys(properties) } },
});
const tools = [tool('weather', { city: { enum: ['Zürich', 'a"}'] } }), tool('time', {})];
const messages = [{ role: 'user' as const, content: 'Hi' }];
const withTools = (marker: string) =>
  `{% if tools %}${marker}{{ tools | tojson }}{% endif %}${TEMPLATE}`;
const THOUGHTS = ['<think>', '\nLet me', ' see.\n', '</think>'];

describe.each([
  [
    '<tool_call>',
    'So.\n<tool_call>\n{"name": "weather", "arguments": {"city": "a\\"}"}}\n</tool_call>\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>',
    2,
  ],
  [
    '[TOOL_CALLS]',
    'So. [TOOL_CALLS] [{"name": "weather", "arguments": {"city": "a\\"}"}}, {"name": "time", "arguments": {}}]',
    2,
  ],
  ['"parameters": ', 'So. {"name": "weather", "parameters": {"city": "a\\"}"}}', 1],
])('with a template that has %s', (marker, written, count) => {
  const config = { chat_template: withTools(marker) };

  test('a text gives the same thoughts, content and calls however it is cut', () => {
    const text = `${THOUGHTS.join('')}\n\n${written}`;
    fc.assert(
      fc.property(fc.infiniteStream(fc.integer({ min: 1, max: 30 })), (sizes) => {
        const parser = new MessageParser(
          mannerOf(config, '', true),
          demandsOf(parseGenerationRequest({ tools })),
        );
        for (let start = 0; start < text.length;)
          parser.push(text.slice(start, (start += sizes.next().value)));
        parser.flush();
        expect([
          parser.reasoning,
          parser.content,
          ...parser.calls.map((made) => made.function),
        ]).toEqual([
          'Let me see.',
          'So.',
          ...[
            { name: 'weather', arguments: '{"city": "a\\"}"}' },
            { name: 'time', arguments: '{}' },
          ].slice(0, count),
        ]);
      }),
      { seed: 1 },
    );
  });

  test('tool_choice forces a call of a model that knows nothing', async () => {
    await call('add', { source: tinyLlama({ 'tokenizer_config.json': config }), name: 'tiny' });
    const free = await client.chat.completions.create({
      model: 'tiny',
      messages,
      tools,
      max_tokens: 3,
    });
    expect(free.choices).toMatchObject([{ finish_reason: 'length' }]);
    const tool_choice = { type: 'function' as const, function: { name: 'weather' } };
    const { choices } = await client.chat.completions.create({
      model: 'tiny',
      messages,
      tools,
      tool_choice,
    });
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
  });
});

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
