import Fastify from 'fastify';
import { expect, test } from 'vitest';
import { takeJson } from '../src/main/api/bodies.ts';

const app = Fastify();
takeJson(app);
app.post('/', ({ body }) => body);
const send = async (payload: string) =>
  (await app.inject({ method: 'POST', url: '/', payload })).json();

test.each([
  ['{"a": 1,}', /not valid JSON: .*position 8/],
  ['{"tools": [{"__proto__": {}}]}', /has a key "__proto__"/],
  ['\uFEFF{"\\u005f_proto__": 1}', /has a key "__proto__"/],
])('the refusal of %s names its cause', async (text, cause) => {
  expect((await send(text)).message).toMatch(cause);
});

test('a byte-order mark, and "__proto__" as a text, are no fault', async () => {
  const body = { messages: [{ content: '{"__proto__": 1}' }] };
  expect(await send(`\uFEFF${JSON.stringify(body)}`)).toEqual(body);
});
