import { expect, test } from 'vitest';
import { render } from '../src/main/tasks/text/chat-template.ts';
import { openHost } from './support/host.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const CONFIG = {
  chat_template: '{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}',
};

test.for(['', 'd', '<', 'One, '])(
  'a message that ends in "%s" is continued from there',
  (content) => {
    const chat = {
      messages: [{ role: 'assistant', content }],
      tools: [],
      continueFinal: true,
      variables: {},
    };
    expect(render(CONFIG, chat)).toBe(`<assistant>${content}`);
  },
);

test('what would hold up other answers is refused, and a schema holds within a tag', async () => {
  const { call, post } = await openHost();
  await call('add', { source: tinyLlama() });
  const refusal = async (body: object) =>
    (await (await post('/v1/chat/completions', body)).json()).error;
  const messages = Array(5000).fill({ role: 'user', content: '' });
  expect(await refusal({ messages })).toMatchObject({
    code: 'context_exceeded',
    message: expect.stringMatching(/characters/),
  });
  const bias = Object.fromEntries(Array.from({ length: 1025 }, (_, token) => [token, 1]));
  expect(await refusal({ prompt: 'a', logit_bias: bias })).toMatchObject({
    param: 'logit_bias',
    message: expect.stringMatching(/1024/),
  });
  const schema = { type: 'string', minLength: 40 };
  const format = {
    type: 'tag',
    begin: '<a>',
    content: { type: 'json_schema', json_schema: schema },
    end: '</a>',
  };
  const quote = 34;
  const body = {
    prompt: 'a',
    structural_tag: { format },
    logit_bias: { [quote]: 100 },
    max_tokens: 400,
  };
  const { choices } = await (await post('/v1/completions', body)).json();
  expect([...JSON.parse(choices[0].text.slice('<a>'.length, -'</a>'.length))]).toHaveLength(40);
});
