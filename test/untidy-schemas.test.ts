// Schemas as people write them: with slips, with many conditions, and with choices that begin alike.
import { expect, test } from 'vitest';
import { maskedJson } from './support/grammar.ts';

const object = (properties: object, more = {}) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
  ...more,
});
const count = { type: 'integer', minimum: 1 };

test.each([
  ['an enum of another type', object({ a: { enum: ['1'], type: 'integer' }, count }), '7'],
  ['an enum meant for the items', object({ a: { type: 'array', enum: ['x'] }, count }), '["x"]'],
  ['crossed bounds', object({ a: { type: 'integer', minimum: 2, maximum: 1 }, count }), '7'],
  ['a required name that is barred', object({ a: true, count }, { required: ['count', 'b'] }), '7'],
])('a loose schema with %s keeps its other rules', (_, schema, a) => {
  const { admits } = maskedJson(schema, true);
  expect(admits(`{"a": ${a}, "count": 1}`)).toBe(true);
  expect(admits(`{"a": ${a}, "count": 0}`)).toBe(false);
  expect(admits(`{"a": ${a}}`)).toBe(false);
  expect(() => maskedJson(schema)).toThrow('no value fits');
});

test('a format gives way to listed values', () => {
  const { admits } = maskedJson({ type: 'string', format: 'time', enum: ['09:00', '10:00'] });
  expect(['"09:00"', '"11:00"', '"09:00:00Z"'].map(admits)).toEqual([true, false, false]);
});

test('each of many kinds can have a condition of its own', () => {
  const kinds = Array.from('abcdefghijklmn');
  const { admits } = maskedJson({
    type: 'object',
    properties: { kind: { enum: kinds }, ...Object.fromEntries(kinds.map((one) => [one, count])) },
    required: ['kind'],
    allOf: kinds.map((one) => ({
      if: { properties: { kind: { const: one } } },
      then: { required: [one] },
    })),
  });
  expect(admits('{"kind": "m", "m": 1}')).toBe(true);
  expect(admits('{"kind": "m", "n": 1}')).toBe(false);
});

test('a deep value can be written where recursive choices begin alike', () => {
  const node = (op: string) => object({ of: { $ref: '#' }, op: { const: op } });
  const { admits } = maskedJson({ anyOf: [count, node('-'), node('!'), node('~')] });
  const nested = (op: string) => `${'{"of": '.repeat(30)}1${`, "op": "${op}"}`.repeat(30)}`;
  expect([nested('!'), nested('+')].map(admits)).toEqual([true, false]);
});
