// The expected texts are Jinja2's. test/full/templates.test.ts compares thousands more.
import { afterEach, expect, test, vi } from 'vitest';
import { render } from '../src/main/tasks/text/chat-template.ts';
import { parseGenerationRequest } from '../src/main/tasks/text/request.ts';
import { asWritten, parseWritten } from '../src/shared/written-json.ts';

const HELLO = [{ role: 'user', content: 'Hello' }];
const TOOLS = [{ type: 'function' as const, function: { name: 'refund' } }];
const promptOf = (template: unknown, chat = {}, config = {}) =>
  render(
    { chat_template: template, ...config },
    { messages: HELLO, tools: [], continueFinal: false, variables: {}, ...chat },
  );

afterEach(() => void vi.useRealTimers());

test.for([
  ["[{{ {'string': 'str'}[messages[0].type] }}]", '[]'],
  ['{{ missing|length }}{{ missing|trim }}{% for x in missing %}x{% endfor %}', '0'],
  ["{{ [true, none, 12.0, 1e-7, {'a': \"it's\"}] }}", `[True, None, 12.0, 1e-07, {'a': "it's"}]`],
  ["{{ 1 == '1' }} {{ [1] in [[1.0]] }} {{ -7 // 2 }} {{ '🌊a'[1] }}", 'False True -4 a'],
  ["{{ {'b': 'é', 'a': []}|tojson(true, 1, sort_keys=true) }}", '{\n "a": [],\n "b": "\\u00e9"\n}'],
  ["{{ ' a  b c'.split(none, 1) }} {{ '%s: {}'.format(1) % 2.0 }}", "['a', 'b c'] 2.0: 1"],
  ['{{ tools is none }} {{ messages.constructor is defined }}', 'True False'],
  ['a-}\r\n  {% if 9 is divisibleby 3 %}\nb\n  {%+ endif %}\n', 'a-}\nb\n  '],
])('%s', ([template, text]) => {
  expect(promptOf(template)).toBe(text);
});

test.for([
  ['{{ missing.a }}', /"missing" is undefined/],
  ["{{ 'a' + 1 }}", /a string and an int/],
  ['{{ messages.append(1) }}', /undefined "append"/],
  ['{{ 1|urlize }}', /"urlize" is not supported/],
  ['\n{% if true %}', /"endif", but found the end, in line 2/],
  ['{{ 1', /no end/],
] as const)('%s fails, and says why', ([template, message]) => {
  expect(() => promptOf(template)).toThrow(message);
});

test('strftime_now gives the local time', () => {
  vi.setSystemTime(new Date(2031, 1, 3, 15, 4, 5));
  expect(promptOf("{{ strftime_now('%a %-d %B %Y, %I:%M:%S %p, day %j') }}")).toBe(
    'Mon 3 February 2031, 03:04:05 PM, day 034',
  );
});

test('numbers and keys reach a template as the client wrote them', () => {
  const values = '{"order": 7203948576102938475, "2": 12.0, "1": [-0.0, "a\\"]"]}';
  const tool = `{"function": {"parameters": ${values}, "name": "f"}, "type": "function"}`;
  const calls = [JSON.stringify(values), values].map(
    (given) => `{"function": {"name": "f", "arguments": ${given}}}`,
  );
  const { messages, tools, chat_template_kwargs } = parseGenerationRequest(
    parseWritten(`{"tools": [${tool}], "chat_template_kwargs": ${values},
      "messages": [{"role": "assistant", "tool_calls": [${calls.join()}]}]}`),
  );
  const template = `{# <tool_call> #}{{ tools[0]|tojson }} {{ order }}
{% for call in messages[0].tool_calls %}{{ call.function.arguments|tojson }}{% endfor %}`;
  expect(promptOf(template, { messages, tools, variables: chat_template_kwargs })).toBe(
    `${tool} 7203948576102938475\n${values}${values}`,
  );
});

test('of two equal keys, the text of the later is kept', () => {
  const { a } = parseWritten('{"a": {"b": [1]}, "a": {"b": [2.0]}}') as { a: object };
  expect(asWritten({ ...a })).toBe('{"b":[2.0]}');
});

test('named templates may be a list or an object', () => {
  const named = { default: 'plain', tool_use: '<tool_call>{{ tools|length }}' };
  for (const form of [named, Object.entries(named).map(([name, template]) => ({ name, template }))])
    expect([promptOf(form), promptOf(form, { tools: TOOLS })]).toEqual(['plain', '<tool_call>1']);
});

test("a request's variables count for more than the defaults and the config's tokens", () => {
  const config = { bos_token: { content: '<s>' }, extra_special_tokens: { image_token: '<i>' } };
  const chat = { thinks: true, variables: { thinking: 3, add_generation_prompt: false } };
  const template =
    '{{ bos_token }}{{ image_token }}{{ enable_thinking }}{{ thinking }}{{ add_generation_prompt }}';
  expect(promptOf(template, chat, config)).toBe('<s><i>True3False');
});

test('null fields are left out, and thoughts have all their names', () => {
  const messages = [{ role: 'assistant', content: '', name: null, reasoning: 'Hm.' }];
  const template =
    "{% set m = messages[0] %}{{ 'name' in m }}{{ m.thinking }}{{ m.reasoning_content }}";
  expect(promptOf(template, { messages })).toBe('FalseHm.Hm.');
});

test('a message that is continued loses its last space only if the template trims it', () => {
  const chat = { messages: [{ role: 'assistant', content: 'One, ' }], continueFinal: true };
  expect(promptOf('{{ messages[0].content }}<end>', chat)).toBe('One, ');
  expect(promptOf('{{ messages[0].content|trim }}<end>', chat)).toBe('One,');
});
