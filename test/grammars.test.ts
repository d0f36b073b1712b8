import { describe, expect, test } from 'vitest';
import { z } from 'zod';
import { demandsOf, formatOf } from '../src/main/tasks/text/constraint.ts';
import type { Format } from '../src/main/tasks/text/grammar/format.ts';
import { PLAIN_MANNER } from '../src/main/tasks/text/manner.ts';
import { parseGenerationRequest } from '../src/main/tasks/text/request.ts';
import { masked, maskedJson } from './support/grammar.ts';

/** What can be written, and what can't. */
type Texts = [admitted: string[], barred: string[]];

function expectTexts({ admits }: ReturnType<typeof masked>, ...[admitted, barred]: Texts) {
  expect([...admitted, ...barred].filter(admits)).toEqual(admitted);
}

const words = (texts: string) => texts.split(' ');
const strings = (...texts: string[]) => texts.map((text) => JSON.stringify(text));
const object = (properties: object, more = {}) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  ...more,
});
const pet = (kind: string) => object({ kind: { const: kind }, [`${kind}s`]: { type: 'integer' } });

describe('a schema', () => {
  test.each<[object, ...Texts]>([
    [{ type: 'number', minimum: 0 }, words('0 0.25 12.0 1e-5 3E+2'), words('-1 -0 00 1. .5')],
    [{ type: 'integer', minimum: -40 }, words('-40 -9 0 7203948576102938475'), words('-41 1.5')],
    [
      { type: 'number', exclusiveMinimum: 0, exclusiveMaximum: 1 },
      words('0.0000001 0.9999999999999999 0.5e-3'),
      words('0 0.0 1 0.99999999999999999999 0.5e1'),
    ],
    [{ minimum: 1, exclusiveMinimum: true, maximum: 2 }, words('1.01 2'), words('1 1.0 2.01')],
    [{ multipleOf: 0.01, maximum: 20 }, words('19.99 0.07 -3'), words('0.001 20.01')],
    [
      { type: 'integer', minimum: -(2 ** 63), maximum: 2 ** 63 },
      words('9223372036854774000 -9007199254740993'),
      words('9223372036854775808 -9223372036854775809'),
    ],
    [{ pattern: '^INV-' }, strings('INV-', 'INV-"7"\n'), strings('xINV-')],
    [{ pattern: '\\d\\d' }, strings('a12b'), strings('1a2')],
    [{ pattern: '^(?!0)[0-9]{1,3}$' }, strings('1', '100'), strings('0', '012', '1000')],
    [{ pattern: '^(?=.*\\d)(?=.*\\p{Lu}).+$', maxLength: 3 }, strings('É1'), strings('é1', 'A123')],
    [{ pattern: '(?i)\\A(?P<a>[\\w-.]+)\\@é{,2}\\Z' }, strings('a-.@Éé'), strings('a,@', 'a@ééé')],
    [
      { pattern: '^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d{0,2}0*$' },
      strings('-12.50', '.5', '3.100'),
      strings('', '-.', '1.234'),
    ],
    [{ pattern: '^.$' }, [...strings('😀', '\\'), '"\\ud83d\\uDE00"'], ['"\\n"', '"\\ud83d"']],
    [{ type: 'string' }, ['"caf\\u00e9\\/"', '"\\u0000"'], ['"\n"', '"\\x"', '"\\ude00"']],
    [{ minLength: 40, maxLength: 41 }, strings('😀'.repeat(41)), strings('a'.repeat(42), 'a')],
    [
      { format: 'date', pattern: '^20..-02' },
      strings('2024-02-29', '2000-02-29'),
      strings('2023-02-29', '2024-03-01', '2024-02'),
    ],
    [{ format: 'time', pattern: '^\\d\\d:\\d\\d$' }, strings('10:30'), strings('10:30:00Z')],
    [{ format: 'date-time' }, strings('2031-01-31T23:59:59.5+01:00'), strings('2031-01-31')],
    [{ format: 'duration' }, strings('P1Y2DT3S', 'PT1.5S', 'P2W'), strings('P', 'PT', 'P1S')],
    [
      { format: 'email' },
      strings("o'neil+x@mail.example"),
      strings('a..b@c.d', `${'a'.repeat(65)}@c.d`),
    ],
    [{ format: 'ipv6' }, strings('::', '1::8', '::ffff:1.2.3.4'), strings('1::2::3', '1:2')],
    [{ format: 'uri' }, strings('https://a.example:1/b?c=%20#d', 'urn:a:b'), strings('/a', 'a: b')],
    [{ format: 'phone' }, strings('any'), []],
    [
      { items: [{ type: 'boolean' }, { enum: ['km'] }], additionalItems: false, minItems: 1 },
      ['[true]', '[true, "km"]'],
      ['[]', '["km"]', '[true, "km", 1]'],
    ],
    [
      { uniqueItems: true },
      ['[1, "1", [1], {"a": 1}]'],
      ['[1, 1.0]', '["a", "\\u0061"]', '[{}, {}]'],
    ],
    [{ type: 'object' }, ['{"a": 1, "ab": [{}]}'], ['{"a": 1, "a": 2}', '{"a":1}']],
    [{ type: 'string', nullable: true }, words('null "a"'), ['1']],
    [{ type: 'string', nullable: true, enum: ['a', null] }, words('null "a"'), ['"b"']],
    [{ type: 'string', nullable: true, enum: ['a'] }, ['"a"'], ['null']],
    [{ type: 'object', required: ['id'] }, ['{"id": 1, "b": 2}'], ['{}', '{"b": 2}']],
    [
      { required: ['b', 'a'], properties: { a: {}, b: {} } },
      ['{"a": 1, "b": 2}'],
      ['{"b": 2, "a": 1}', '{"a": 1, "b": 2, "c": 3}', '"no object"'],
    ],
    [object({ a: {} }, { additionalProperties: true }), ['{"a": 1, "c": 3}'], ['{"c": 3}']],
    [
      { allOf: [object({ a: {} }), object({ b: {} })], unevaluatedProperties: { type: 'null' } },
      ['{"a": 1, "b": 2, "c": null}'],
      ['{"a": 1}', '{"a": 1, "b": 2, "c": 3}'],
    ],
    [
      { oneOf: [pet('cat'), pet('dog')] },
      ['{"kind": "dog", "dogs": 2}'],
      ['{"kind": "dog", "cats": 2}'],
    ],
    [{ oneOf: [{ type: 'integer' }, { type: 'number' }] }, ['1.5'], words('1 1.0')],
    [
      { definitions: { 'a/b c': { type: 'integer' } }, $ref: '#/definitions/a~1b%20c', maximum: 3 },
      ['3'],
      words('4 2.5'),
    ],
    [{ $defs: { a: { $anchor: 'it', type: 'null' } }, $ref: '#it' }, ['null'], ['1']],
    [
      { properties: { next: { $ref: '#' } }, dependencies: { next: ['id'] } },
      ['{"next": {}, "id": 1}'],
      ['{"next": {}}', '{"next": {"next": {}}, "id": 1}'],
    ],
  ])('%j admits what fits and nothing else', (schema, ...texts) => {
    expectTexts(maskedJson(schema), ...texts);
  });

  test.each<[object, RegExp]>([
    [object({ a: { pattern: '(.)\\1' } }), /#\/properties\/a\/pattern.*backreference \\1/],
    [{ pattern: '(?<=a$)' }, /within a lookbehind/],
    [{ pattern: '[[:alpha:]]' }, /POSIX class/],
    [{ $ref: 'other.json' }, /"other.json" is not within/],
    [{ anyOf: [{ $ref: '#' }] }, /leads back to itself/],
    [{ anyOf: [{}], unevaluatedProperties: false }, /"unevaluatedProperties" with "anyOf"/],
    [{ enum: [2 ** 60] }, /#\/enum.*can't be enforced exactly/],
    [{ maxLength: '3' }, /invalid at #\/maxLength/],
    [{ type: 'integer', minimum: 0.1, maximum: 0.9 }, /no value fits/],
    [object({ again: { $ref: '#' } }), /no value fits/],
  ])('%j is refused by name', (schema, message) => {
    expect(() => maskedJson(schema)).toThrow(message);
  });

  test.each(['draft-7', 'draft-2020-12'])(
    'that zod writes for %s gives answers that zod takes',
    (target) => {
      const schema = z.object({
        id: z.uuid(),
        at: z.iso.datetime(),
        mail: z.email().nullable(),
        share: z.number().gt(0).lt(1),
        pair: z.tuple([z.int().multipleOf(5), z.string().startsWith('a').endsWith('b')]),
        counts: z.record(z.enum(['x', 'y']), z.int().negative()),
      });
      const { walk } = maskedJson(z.toJSONSchema(schema, { target }));
      const answers = [1, 2, 3, 4, 5, 6].flatMap((seed) => walk(seed) ?? []);
      expect(answers).not.toEqual([]);
      for (const answer of answers) schema.parse(JSON.parse(answer));
    },
  );
});

describe('a tool', () => {
  const callsOf = (parameters: object | undefined, strict = false) => {
    const tools = [{ type: 'function', function: { name: 'f', parameters, strict } }];
    const demands = demandsOf(parseGenerationRequest({ tools, tool_choice: 'required' }));
    const calls = masked(formatOf(demands, PLAIN_MANNER)!);
    const call = (text: string) => `<tool_call>\n{"name": "f", "arguments": ${text}}\n</tool_call>`;
    return { ...calls, admits: (text: string) => calls.admits(call(text)) };
  };

  test('loses only the rule that cannot be enforced, unless it is strict', () => {
    const code = { type: 'string', pattern: '(.)\\1', maxLength: 2, required: true };
    const parameters = object({ code, unit: { enum: ['km'] }, other: { not: { $ref: 'a.json' } } });
    const text = (code: string, unit: string) => `{"code": ${code}, "unit": "${unit}", "other": 1}`;
    expectTexts(
      callsOf(parameters),
      [text('"ab"', 'km')],
      [text('"abc"', 'km'), text('1', 'km'), text('"ab"', 'mi'), '{}'],
    );
    expect(() => callsOf(parameters, true)).toThrow(/backreference/);
  });

  test('keeps its names and types where its bounds contradict each other', () => {
    const calls = callsOf(object({ a: { type: 'integer', minimum: 2, maximum: 1 } }));
    expectTexts(calls, ['{"a": 5}'], ['{"a": "5"}', '{}']);
  });

  test('that lists no parameters takes none', () => {
    for (const parameters of [undefined, object({})])
      expectTexts(callsOf(parameters), ['{}'], ['{"a": 1}']);
    expectTexts(callsOf({ type: 'object' }), ['{}', '{"a": 1}'], []);
  });
});

describe('a structural tag', () => {
  const grammar = (grammar: string): Format => ({ type: 'grammar', grammar });
  const tag = (begin: string, content: Format, end: string) =>
    ({ type: 'tag', begin, content, end }) as const;
  const tags = [tag('<a>', { type: 'any_text' }, '</a>')];

  test.each<[Format, ...Texts]>([
    [
      grammar('root ::= item ("," item){0,2} # a list\nitem ::=\n [^,\\x00-\\x60]+ | "\\"é#"'),
      ['a,日,"é#'],
      ['a,b,c,d', 'A', 'a,'],
    ],
    [
      grammar(
        'root ::= sum\nsum ::= gap more | one\nmore ::= sum "+" one\ngap ::= ""\none ::= [0-9] | "(" sum ")"',
      ),
      words('1 1+2+3 (1+2)+3'),
      words('1+ +1 (1 12'),
    ],
    [
      grammar('root ::= "a" root "b" | "" | "c" never (= "d")\nnever ::= "x" never'),
      ['', 'aabb'],
      ['aab', 'c'],
    ],
    [
      { type: 'triggered_tags', triggers: ['<a'], tags },
      ['', 'x<<a><a></a>y<a></a>'],
      ['<ab', '<a>x'],
    ],
    [
      {
        type: 'triggered_tags',
        triggers: ['<a'],
        tags,
        at_least_one: true,
        stop_after_first: true,
      },
      ['<a>x</a>'],
      ['', 'x<a></a>', '<a></a>x', '<a></a></a>'],
    ],
    [{ type: 'tags_with_separator', separator: ';', tags }, ['', '<a></a>;<a></a>'], ['<a></a>;']],
  ])('%j admits its texts and no others', (format, ...texts) => {
    expectTexts(masked(format), ...texts);
  });

  test.each([
    ['start ::= "a"', /no rule "root"/],
    ['root ::= ("a"', /"root" has an unexpected end/],
    ['root ::= "a" root', /no text fits/],
  ])('with the grammar %s is refused', (source, message) => {
    expect(() => masked(grammar(source))).toThrow(message);
  });
});
