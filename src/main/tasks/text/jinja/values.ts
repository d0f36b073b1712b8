// Python's values, as a template sees them. An int is a bigint, and a float is a number.

export type Value =
  Undefined | null | boolean | bigint | number | string | Value[] | Dict | Namespace | Callable;
export type Dict = Map<Value, Value>;
export type Keywords = ReadonlyMap<string, Value>;
export type Callable = (positional: Value[], keywords: Keywords) => Value;

/** Jinja's value for an unknown name. It prints as nothing, is false and is empty. Most other uses fail. */
export class Undefined {
  constructor(readonly soughtName: string) {}
}

/** An object with attributes: what `namespace()` makes, and `loop`. */
export class Namespace {
  constructor(readonly attributes: Dict) {}
}

export class Tuple extends Array<Value> {
  static override readonly [Symbol.species] = Array;
}

/** What `groupby` gives: a pair whose items also have names. */
export class Group extends Tuple {}

/** What `map` and `select` give. It is true even if it is empty, and can be read only once. */
export class Generated extends Array<Value> {
  static override readonly [Symbol.species] = Array;
}

export const isList = (value: Value): value is Value[] => Array.isArray(value);
export const isDict = (value: Value): value is Dict => value instanceof Map;
export const isNumber = (value: Value): value is boolean | bigint | number =>
  typeof value === 'boolean' || typeof value === 'bigint' || typeof value === 'number';

export function typeOf(value: Value): string {
  if (value === null) return 'None';
  if (value instanceof Undefined) return `the undefined "${value.soughtName}"`;
  if (value instanceof Namespace) return 'a namespace';
  if (value instanceof Tuple) return 'a tuple';
  if (isList(value)) return 'a list';
  if (isDict(value)) return 'a dict';
  if (typeof value === 'bigint') return 'an int';
  return typeof value === 'number' ? 'a float' : `a ${typeof value}`;
}

export function expected(wanted: string, value: Value): Error {
  return new Error(`expected ${wanted}, but got ${typeOf(value)}`);
}

export function asString(value: Value = null): string {
  if (typeof value === 'string') return value;
  throw expected('a string', value);
}

export function asInteger(value: Value = null): number {
  if (typeof value === 'bigint' || typeof value === 'boolean') return Number(value);
  throw expected('an int', value);
}

export function asDict(value: Value): Dict {
  if (isDict(value)) return value;
  throw expected('a dict', value);
}

export function isTrue(value: Value = false): boolean {
  if (value instanceof Generated) return true;
  if (isList(value)) return value.length > 0;
  if (isDict(value)) return value.size > 0;
  return !(value instanceof Undefined) && Boolean(value);
}

/** What a loop over the value goes through. For a string, that is its code points. */
export function itemsOf(value: Value = null): Value[] {
  if (value instanceof Undefined) return [];
  if (value instanceof Generated) return value.splice(0);
  if (isDict(value)) return [...value.keys()];
  if (typeof value === 'string') return Array.from(value);
  if (isList(value)) return [...value];
  throw expected('a string, a list or a dict', value);
}

export function pairsOf(dict: Dict): Value[][] {
  return Array.from(dict, (pair) => Tuple.from(pair));
}

export function equals(left: Value, right: Value): boolean {
  if (isNumber(left) && isNumber(right)) return left == right;
  if (isList(left) && isList(right)) {
    return (
      left instanceof Tuple === right instanceof Tuple &&
      left instanceof Generated === right instanceof Generated &&
      left.length === right.length &&
      left.every((item, index) => equals(item, right[index] ?? null))
    );
  }
  if (isDict(left) && isDict(right)) {
    return (
      left.size === right.size &&
      [...left].every(([key, item]) => right.has(key) && equals(item, right.get(key) ?? null))
    );
  }
  return left === right || (left instanceof Undefined && right instanceof Undefined);
}

export function compare(left: Value, right: Value): number {
  if (isNumber(left) && isNumber(right)) return Number(left > right) - Number(left < right);
  // UTF-8 sorts by code points, as Python does. JavaScript's strings don't.
  if (typeof left === 'string' && typeof right === 'string')
    return Buffer.compare(Buffer.from(left), Buffer.from(right));
  if (!isList(left) || !isList(right))
    throw new Error(`${typeOf(left)} can't be compared with ${typeOf(right)}`);
  for (const [index, item] of left.slice(0, right.length).entries()) {
    const other = right[index] ?? null;
    if (!equals(item, other)) return compare(item, other);
  }
  return left.length - right.length;
}

export function call(callee: Value, positional: Value[], keywords: Keywords): Value {
  if (typeof callee !== 'function') throw expected('a function', callee);
  return callee(positional, keywords);
}

/** A filter, a test or a method: a function of a subject, and of arguments. */
export type Builtin<Subject = Value> = (
  subject: Subject,
  positional: Value[],
  keywords: Keywords,
) => Value;

/** Lets `run` take arguments by name too. `parameters` lists those names in order, with spaces between. */
export function builtin<Subject = Value>(
  parameters: string,
  run: (subject: Subject, ...values: (Value | undefined)[]) => Value,
): Builtin<Subject> {
  const names = parameters.split(' ');
  return (subject, positional, keywords) => {
    const values = [...positional];
    for (const [name, value] of keywords) {
      if (!names.includes(name)) throw new Error(`there is no parameter "${name}"`);
      values[names.indexOf(name)] = value;
    }
    return run(subject, ...values);
  };
}

/** A table that a template can look any name up in: a plain object would also have `constructor`. */
export function table<Entry>(entries: Record<string, Entry>): ReadonlyMap<string, Entry> {
  return new Map(Object.entries(entries));
}
