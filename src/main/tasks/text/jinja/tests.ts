// Jinja's tests, as in `x is string`.
import { COMPARISONS, modulo } from './operators.ts';
import { str } from './printing.ts';
import { isLower, isUpper } from './strings.ts';
import {
  equals,
  Generated,
  isDict,
  isList,
  isNumber,
  table,
  Undefined,
  type Value,
} from './values.ts';

type Test = (subject: Value, other: Value) => boolean;

const SIGNS = table({
  eq: '==',
  equalto: '==',
  ne: '!=',
  lt: '<',
  lessthan: '<',
  le: '<=',
  gt: '>',
  greaterthan: '>',
  ge: '>=',
});

const isIterable = (value: Value): boolean =>
  typeof value === 'string' || isList(value) || isDict(value) || value instanceof Undefined;

const TESTS = table<Test>({
  boolean: (value) => typeof value === 'boolean',
  callable: (value) => typeof value === 'function' || value instanceof Undefined,
  defined: (value) => !(value instanceof Undefined),
  divisibleby: (value, divisor) => equals(modulo(value, divisor), 0n),
  even: (value) => equals(modulo(value, 2n), 0n),
  false: (value) => value === false,
  float: (value) => typeof value === 'number',
  integer: (value) => typeof value === 'bigint',
  iterable: isIterable,
  lower: (value) => isLower(str(value)),
  mapping: isDict,
  none: (value) => value === null,
  number: isNumber,
  odd: (value) => equals(modulo(value, 2n), 1n),
  sameas: (value, other) => value === other,
  sequence: (value) => isIterable(value) && !(value instanceof Generated),
  string: (value) => typeof value === 'string',
  true: (value) => value === true,
  undefined: (value) => value instanceof Undefined,
  upper: (value) => isUpper(str(value)),
});

export function passes(name: string, subject: Value, [other = null]: Value[]): boolean {
  const test = TESTS.get(name) ?? COMPARISONS.get(SIGNS.get(name) ?? name);
  if (!test) throw new Error(`the test "${name}" is not supported`);
  return test(subject, other);
}
