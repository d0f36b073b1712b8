import fc from 'fast-check';
import { expect, test } from 'vitest';
import { draftFor, roundingOf, tensorsOf } from '../src/renderer/trial/drafts.ts';
import { csvOf, positionOf, rowsOf } from '../src/renderer/trial/value-text.ts';
import { tensorOf, valuesOf } from '../src/shared/tensor-values.ts';
import { DTYPES, dtypeSchema, type Dtype } from '../src/shared/tensor.ts';

const draft = (dtype: Dtype, values: string) => ({
  ...draftFor({ name: 'x', dtype, shape: [1] }),
  values,
});
const typed = (dtype: Dtype, values: string) => tensorsOf([draft(dtype, values)])[0]!;

test.each<[Dtype, string]>([
  ['float32', '1234567, 1073741824, 0.1, 1.0000001, 1e-45, 3.4028235e+38, -0, NaN, -Infinity'],
  ['float16', '65504, 0.1, 1.001, 6e-8, -0, Infinity'],
  ['float64', '0.30000000000000004, 9007199254740994, 5e-324, 0.12345678901234568, -0'],
  ['int64', '9007199254740993, -9223372036854775808, 9223372036854775807, 0'],
  ['uint64', '18446744073709551615'],
  ['uint32', '4294967295'],
])('%s is shown as it was typed', (dtype, text) => {
  expect(rowsOf(typed(dtype, `[${text}]`), 0, 100)).toEqual([text.split(', ')]);
  expect(roundingOf(draft(dtype, `[${text}]`))).toBeUndefined();
});

test('what is shown of any bytes reads back as the same values', () => {
  const dtypes = fc.constantFrom(...dtypeSchema.options.filter((dtype) => dtype !== 'bool'));
  fc.assert(
    fc.property(dtypes, fc.uint8Array({ minLength: 64, maxLength: 64 }), (dtype, data) => {
      const tensor = { name: 'x', dtype, shape: [64 / DTYPES[dtype].bytes], data };
      const again = typed(dtype, `[${rowsOf(tensor, 0, 64).join()}]`);
      expect([...valuesOf(again)]).toEqual([...valuesOf(tensor)]);
    }),
    { seed: 1, numRuns: 500 },
  );
});

test.each<[Dtype, string]>([
  ['int64', '9223372036854775808'],
  ['int32', '9007199254740993'],
  ['uint64', '-1'],
  ['int64', '1.5'],
  ['int64', 'NaN'],
  ['float16', '70000'],
  ['float32', '-1e+39'],
])('%s refuses %s', (dtype, text) => {
  expect(() => typed(dtype, text)).toThrow(`${text} is not a value of ${dtype}`);
});

test.each<[Dtype, string, string]>([
  ['float32', '16777217', '16777216'],
  ['float32', '0.123456789', '0.12345679'],
  ['float64', '9007199254740993', '9007199254740992'],
])('%s says that it rounds %s', (dtype, given, taken) => {
  expect(roundingOf(draft(dtype, `[[1, ${given}]]`))).toBe(
    `${dtype} can’t hold ${given}, so the graph gets ${taken}.`,
  );
});

test('pages and CSV files break at the ends of rows', () => {
  const counting = (...shape: number[]) =>
    tensorOf('y', 'int32', shape, [...Array(shape.reduce((a, b) => a * b, 1)).keys()]);
  const csv = (...shape: number[]) => [...csvOf(counting(...shape))].join('');
  expect(rowsOf(counting(2, 2, 3), 4, 4)).toEqual([
    ['4', '5'],
    ['6', '7'],
  ]);
  expect(positionOf([2, 2, 3], 7)).toBe('[1, 0, 1]');
  expect([csv(), csv(0, 2), csv(1, 2), csv(2, 2)]).toEqual([
    '0\r\n',
    '',
    '0\r\n1\r\n',
    '0,1\r\n2,3\r\n',
  ]);
  expect(csv(7, 10_000).split('\r\n')[6]).toBe(
    Array.from({ length: 10_000 }, (_, index) => 60_000 + index).join(),
  );
});
