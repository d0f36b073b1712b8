// Each format's answers: its grammar lets them through, and its parser reads them however they are cut.
import { describe, expect, test } from 'vitest';
import { chatWith, TEMPLATES, tool } from './support/chat-formats.ts';
import { masked } from './support/grammar.ts';

const PARAMETERS = { zip: { type: 'string' }, id: { type: 'integer' }, more: { type: 'object' } };
const tools = [tool('send', PARAMETERS), tool('send.now', {})];
const VALUES = String.raw`{"zip": "007 \"it's\"\n\\é}", "id": 7203948576102938475, "more": {"a": [12.0, true, null]}}`;
const RAW = '007 "it\'s"\n\\é}';
const CALLS = [
  ['send', VALUES],
  ['send.now', '{}'],
];
const inJson = (key: string, more = '') =>
  CALLS.map(([name, values]) => `{"name": "${name}", "${key}": ${values}${more}}`);
const inXml = (name: string, values: Record<string, string>) =>
  `<tool_call>\n<function=${name}>\n${Object.entries(values)
    .map(([key, text]) => `<parameter=${key}>\n${text}\n</parameter>\n`)
    .join('')}</function>\n</tool_call>`;
const ANALYSIS = '<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant';

/** For each template: its thoughts, words before calls, and the calls. */
const ANSWERS: Record<keyof typeof TEMPLATES, [string, string, string]> = {
  tagged: [
    '<think>\nLet me see.\n</think>\n\n',
    'So.\n',
    inJson('arguments')
      .map((call) => `<tool_call>\n${call}\n</tool_call>`)
      .join('\n'),
  ],
  xml: [
    'Let me see.\n</think>\n\n',
    'So.\n\n',
    `${inXml('send', { zip: RAW, id: '7203948576102938475', more: '{"a": [12.0, true, null]}' })}\n${inXml('send.now', {})}`,
  ],
  delimited: [
    '<|channel>thought\nLet me see.\n<channel|>',
    'So.',
    `<|tool_call>call:send{zip:<|"|>${RAW}<|"|>,id:7203948576102938475,more:{a:[12.0,true,None]}}<tool_call|><|tool_call>call:send.now{}<tool_call|>`,
  ],
  harmony: [
    ANALYSIS,
    '<|channel|>commentary<|message|>So.<|end|><|start|>assistant',
    `<|channel|>commentary to=functions.send <|constrain|>json<|message|>${VALUES}`,
  ],
  listed: ['', 'So. ', `[TOOL_CALLS] [${inJson('arguments', ', "id": "a1b2c3d4e"').join(', ')}]`],
  named: [
    '[THINK]Let me see.[/THINK]',
    'So.',
    `[TOOL_CALLS]send[CALL_ID]a1b2c3d4e[ARGS]${VALUES}[TOOL_CALLS]send.now[ARGS]{}`,
  ],
  bare: ['', 'So. ', inJson('parameters')[0].replace('{', '<|python_tag|>{"type": "function", ')],
  marked: ['', 'So.', `<|tool_call|>[${inJson('arguments').join(', ')}]`],
  enclosed: ['', 'So.', `<|tool_call|>[${inJson('arguments').join(', ')}]<|/tool_call|>`],
  pythonic: [
    '',
    'So.',
    String.raw`<|tool_call_start|>[send(zip='007 "it\'s"\n\\é}', id=7203948576102938475, more={'a': [12.0, True, None]}), send.now()]<|tool_call_end|>`,
  ],
  strict: ['', 'So.\n', `<tool_call>\n${inJson('arguments')[0]}\n</tool_call>`],
};

/** The message of a text, which must be the same with a cut at any place, and at all places. */
function messageOf({ read }: ReturnType<typeof chatWith>, text: string) {
  const whole = read(text);
  const cuts = Array.from(text, (_, place) => [text.slice(0, place), text.slice(place)]);
  const results = [...cuts, [...text]].map((parts) => JSON.stringify(read(...parts)));
  expect(new Set(results)).toEqual(new Set([JSON.stringify(whole)]));
  return whole;
}

describe.each(Object.entries(ANSWERS))('the format %s', (name, [thoughts, words, calls]) => {
  const chat = (fields: object) => chatWith(TEMPLATES[name], { tools, ...fields });
  const isSingle = ['harmony', 'bare', 'strict'].includes(name);
  const expected = {
    reasoning: thoughts && 'Let me see.',
    content: 'So.',
    calls: CALLS.slice(0, isSingle ? 1 : 2),
  };

  test('gives thoughts, words and calls, with every digit', () => {
    const [free, text] = [chat({}), thoughts + words + calls];
    expect(masked(free.format).admits(text)).toBe(true);
    expect(messageOf(free, text)).toEqual(expected);
  });

  test('gives the start of its calls, and none of their markers, where a limit cuts them short', () => {
    const free = chat({});
    // Up to there, the text may be no call.
    const certain = name === 'pythonic' ? 19 : 14;
    for (let length = certain; length < calls.length; length++) {
      const cut = free.read(thoughts + words + calls.slice(0, length));
      expect(cut.content).toBe('So.');
      for (const [index, [, values]] of cut.calls.entries())
        expect(CALLS[index][1].slice(0, values.length)).toBe(values);
    }
  });

  test('obeys tool_choice and parallel_tool_calls', () => {
    const admits = (fields: object, text: string) => masked(chat(fields).format).admits(text);
    const named = { type: 'function', function: { name: 'send.now' } };
    expect({
      required: admits({ tool_choice: 'required' }, thoughts + calls),
      words: admits({ tool_choice: 'required' }, thoughts + words),
      other: admits({ tool_choice: named }, thoughts + calls),
      once: admits({ parallel_tool_calls: false }, thoughts + calls),
      mistyped: admits({}, thoughts + calls.replace('72039', 'x')),
    }).toEqual({ required: true, words: false, other: false, once: isSingle, mistyped: false });
    const forced = chat({ tool_choice: 'required' });
    expect(messageOf(forced, thoughts + calls)).toEqual({ ...expected, content: '' });
  });

  test('holds the answer to a format, and not the thoughts', () => {
    const bound = chat({ json_schema: { type: 'array' } });
    const start = thoughts + (name === 'harmony' ? '<|channel|>final<|message|>' : '');
    const content = '["<tool_call><|end|><channel|>"]';
    const { admits } = masked(bound.format);
    expect([start + content, `${start}No.`, thoughts + calls].map(admits)).toEqual([
      true,
      false,
      true,
    ]);
    expect(messageOf(bound, start + content)).toEqual({ ...expected, content, calls: [] });
  });
});

describe('in XML', () => {
  const chat = (schema: object) =>
    chatWith(TEMPLATES.xml, {
      tools: [tool('f', { a: schema, b: { type: 'integer' } })],
      reasoning_effort: 'none',
    });
  const optional = { anyOf: [{ type: 'string' }, { type: 'null' }] };

  test.for([
    [{ type: 'string' }, '12', '"12"'],
    [{ type: 'string' }, 'null', '"null"'],
    [{ type: 'string' }, '', '""'],
    [{ type: 'string' }, '\n  two\n', '"\\n  two\\n"'],
    [{ type: 'string' }, '<parameter>x</parameter>\n<b>', '"<parameter>x</parameter>\\n<b>"'],
    [{ type: 'number' }, '0.10000000000000000001', '0.10000000000000000001'],
    [{ type: 'boolean' }, 'True', 'true'],
    [{ enum: ['1', '2'] }, '2', '"2"'],
    [optional, 'None', 'null'],
    [optional, 'Nonesuch', '"Nonesuch"'],
    [optional, '12', '"12"'],
    [{ type: ['string', 'integer'] }, '12', '12'],
    [{ type: ['string', 'integer'] }, '012', '"012"'],
    [{ type: 'string', nullable: true }, 'null', 'null'],
    [{ $ref: '#/properties/b' }, '12', '12'],
    [{}, '[1,2]', '[1,2]'],
    [{}, '[draft] 2', '"[draft] 2"'],
  ] as const)('a parameter of %j reads %j as %s', ([schema, text, json]) => {
    const [typed, call] = [chat(schema), inXml('f', { b: '1', a: text })];
    expect(masked(typed.format).admits(call)).toBe(true);
    expect(messageOf(typed, call).calls).toEqual([['f', `{"b": 1, "a": ${json}}`]]);
  });

  test('a string streams before it ends', () => {
    const { calls } = chat(optional).read('<tool_call>\n<function=f>\n<parameter=a>\nOnce upon');
    expect(calls).toEqual([['f', '{"a": "Once upon']]);
  });

  test('the first tag and line breaks before closing tags may be missing, but no parameter, and none comes twice', () => {
    const typed = chat({ type: 'string' });
    const { admits } = masked(typed.format);
    const loose = inXml('f', { a: 'x', b: '1' }).slice(12).replaceAll('\n</par', '</par');
    expect(admits(loose)).toBe(true);
    expect(messageOf(typed, loose).calls).toEqual([['f', '{"a": "x", "b": 1}']]);
    expect(admits(inXml('f', { b: '1' }))).toBe(false);
    expect(admits(inXml('f', { a: 'x', b: '1', c: '1' }).replace('=c', '=b'))).toBe(false);
  });
});

test('a tool with many optional parameters in any order compiles at once, even if none of its calls can end', () => {
  const properties = Object.fromEntries(
    Array.from({ length: 60 }, (_, index) => [`p${index}`, {}]),
  );
  const parameters = { properties, additionalProperties: false, minProperties: 61 };
  const strict = { type: 'function', function: { name: 'f', parameters, strict: true } };
  const { format } = chatWith(TEMPLATES.delimited, { tools: [strict] });
  expect(() => masked(format)).toThrow('no value fits');
});

test.for([
  ' to=functions.send.now<|channel|>commentary json<|message|>{}',
  `${ANALYSIS} to=functions.send.now<|channel|>commentary <|constrain|>json<|message|>{}`,
  '<|channel|>analysis to=functions.send.now code<|message|>{}',
  '<|channel|>commentary to=functions.send.now<|message|>{}',
])('Harmony reads the call %j', (text) => {
  const chat = chatWith(TEMPLATES.harmony, { tools });
  expect(masked(chat.format).admits(text)).toBe(true);
  expect(messageOf(chat, text).calls).toEqual([CALLS[1]]);
});

test.for<[keyof typeof TEMPLATES, object, string, string, string]>([
  [
    'harmony',
    {},
    `${ANALYSIS}${ANALYSIS}<|channel|>final<|message|> a <`,
    'Let me see.\n\nLet me see.',
    ' a <',
  ],
  ['harmony', {}, '<|channel|>commentary to=python<|message|>1 + 1', '1 + 1', ''],
  ['harmony', {}, `${ANALYSIS}<|channel|>fin`, 'Let me see.', ''],
  ['harmony', {}, '<|channel|>final<|message|>Use <|end|> here', '', 'Use <|end|> here'],
  ['harmony', {}, 'No header.', '', 'No header.'],
  ['delimited', {}, 'One <|channel>thought\nHm<channel|>two<channel|>', 'Hm', 'One two'],
  [
    'marked',
    { reasoning_effort: 'high' },
    '<think>Hm</think><response>Yes</response>',
    'Hm',
    'Yes',
  ],
  ['marked', {}, '<response>Yes</response>', '', '<response>Yes</response>'],
  ['strict', {}, '\n<think>Hm</think>Yes <think>', 'Hm', 'Yes <think>'],
  ['tagged', {}, ' <thin ice', '', ' <thin ice'],
  ['tagged', { reasoning_effort: 'none' }, '<think>', '', '<think>'],
  ['xml', {}, 'Cut short </', 'Cut short </', ''],
])('with %s and %j, %j has its thoughts apart', ([name, fields, text, reasoning, content]) => {
  const message = messageOf(chatWith(TEMPLATES[name], fields), text);
  expect(message).toEqual({ reasoning, content, calls: [] });
});

test('thoughts in prose are told apart where the prompt has taught them', () => {
  const taught = "{{ 'After Here is my thought process: comes Here is my response:' if thinking }}";
  const text = 'Here is my thought process:\nHm.\n\nHere is my response: Yes';
  const chat = chatWith(taught + TEMPLATES.strict, { reasoning_effort: 'low' });
  expect(messageOf(chat, text)).toMatchObject({ reasoning: 'Hm.', content: 'Yes' });
});

test('a message that is continued goes on with its thoughts, or with its answer', () => {
  const after = (content: string, name: keyof typeof TEMPLATES) =>
    chatWith(TEMPLATES[name], {
      messages: [
        { role: 'user', content: 'Hi' },
        { role: 'assistant', content },
      ],
      continue_final_message: true,
    }).read(' to=</think>b');
  expect(after('<think>So', 'tagged')).toMatchObject({ reasoning: 'to=', content: 'b' });
  expect(after('So', 'harmony')).toMatchObject({ reasoning: '', content: ' to=</think>b' });
});

test('a call that begins within thoughts is a call', () => {
  const text = `a < b, so ${inXml('send.now', {})}`;
  expect(messageOf(chatWith(TEMPLATES.xml, { tools }), text)).toEqual({
    ...{ reasoning: 'a < b, so', content: '' },
    calls: [CALLS[1]],
  });
});

test('JSON that starts like a bare call is content, unless it is one', () => {
  const chat = chatWith(TEMPLATES.bare, { tools, response_format: { type: 'json_object' } });
  for (const content of ['{"name": "Ada"}', '{"name": "send", "age": 3}'])
    expect(messageOf(chat, content)).toEqual({ reasoning: '', content, calls: [] });
});
