// Python's operators, and how Jinja looks up an attribute, an item or a slice.
import { percentFormat, str } from './printing.ts';
import { STRING_METHODS } from './strings.ts';
import {
  asInteger,
  asString,
  compare,
  equals,
  expected,
  Group,
  isDict,
  isList,
  isNumber,
  itemsOf,
  Namespace,
  pairsOf,
  table,
  Tuple,
  typeOf,
  Undefined,
  type Builtin,
  type Dict,
  type Value,
} from './values.ts';

type Operator = (left: Value, right: Value) => Value;

/** Makes a tuple of `items` if `original` is a tuple. */
const like = (original: Value[], items: Value[]): Value[] =>
  original instanceof Tuple ? Tuple.from(items) : items;

// In Python, a remainder has the sign of the divisor.
const floatModulo = (a: number, b: number): number => (a % b) + ((a % b) * b < 0 ? b : 0) || 0 * b;
const integerModulo = (a: bigint, b: bigint): bigint => ((a % b) + b) % b;

const ON_FLOATS = {
  '+': (a, b) => a + b,
  '-': (a, b) => a - b,
  '*': (a, b) => a * b,
  '/': (a, b) => a / b,
  '//': (a, b) => Math.round((a - floatModulo(a, b)) / b) || (0 * a) / b,
  '%': floatModulo,
  '**': Math.pow,
} satisfies Record<string, (a: number, b: number) => number>;
type Sign = keyof typeof ON_FLOATS;

const ON_INTEGERS: Record<Sign, (a: bigint, b: bigint) => Value> = {
  '+': (a, b) => a + b,
  '-': (a, b) => a - b,
  '*': (a, b) => a * b,
  '/': (a, b) => Number(a) / Number(b),
  '//': (a, b) => (a - integerModulo(a, b)) / b,
  '%': integerModulo,
  '**': (a, b) => (b < 0n ? Number(a) ** Number(b) : a ** b),
};

function calculate(left: Value, sign: Sign, right: Value): Value {
  if (!isNumber(left) || !isNumber(right))
    throw new Error(`"${sign}" does not work on ${typeOf(left)} and ${typeOf(right)}`);
  if (['/', '//', '%'].includes(sign) && Number(right) === 0) throw new Error('division by zero');
  return typeof left === 'number' || typeof right === 'number'
    ? ON_FLOATS[sign](Number(left), Number(right))
    : ON_INTEGERS[sign](BigInt(left), BigInt(right));
}

export function add(left: Value, right: Value): Value {
  if (typeof left === 'string' && typeof right === 'string') return left + right;
  if (isList(left) && isList(right)) return like(left, [...left, ...right]);
  return calculate(left, '+', right);
}

export function multiply(left: Value, right: Value): Value {
  const [repeated, count] = isNumber(left) ? [right, left] : [left, right];
  if (typeof repeated !== 'string' && !isList(repeated)) return calculate(left, '*', right);
  const length = Math.max(0, asInteger(count));
  if (typeof repeated === 'string') return repeated.repeat(length);
  return like(repeated, Array<Value[]>(length).fill(repeated).flat());
}

export const modulo: Operator = (left, right) =>
  typeof left === 'string' ? percentFormat(left, right) : calculate(left, '%', right);

/** The operators that bind more tightly than a comparison, from the loosest to the tightest. */
export const ARITHMETIC = [
  table<Operator>({ '+': add, '-': (left, right) => calculate(left, '-', right) }),
  table<Operator>({ '~': (left, right) => str(left) + str(right) }),
  table<Operator>({
    '*': multiply,
    '/': (left, right) => calculate(left, '/', right),
    '//': (left, right) => calculate(left, '//', right),
    '%': modulo,
  }),
  table<Operator>({ '**': (left, right) => calculate(left, '**', right) }),
];

function isIn(item: Value, whole: Value): boolean {
  if (typeof whole === 'string') return whole.includes(asString(item));
  return itemsOf(whole).some((other) => equals(item, other));
}

export const COMPARISONS = table<(left: Value, right: Value) => boolean>({
  '==': equals,
  '!=': (left, right) => !equals(left, right),
  '<': (left, right) => compare(left, right) < 0,
  '<=': (left, right) => compare(left, right) <= 0,
  '>': (left, right) => compare(left, right) > 0,
  '>=': (left, right) => compare(left, right) >= 0,
  in: isIn,
  'not in': (item, whole) => !isIn(item, whole),
});

// As in transformers' sandbox, there is no method that changes a list or a dict.
const LIST_METHODS = table<Builtin<Value[]>>({
  copy: (list) => [...list],
  count: (list, [item = null]) => BigInt(list.filter((other) => equals(item, other)).length),
  index(list, [item = null]) {
    const index = list.findIndex((other) => equals(item, other));
    if (index < 0) throw new Error('the item is not in the list');
    return BigInt(index);
  },
});

const DICT_METHODS = table<Builtin<Dict>>({
  copy: (dict) => new Map(dict),
  get: (dict, [key = null, otherwise = null]) =>
    dict.has(key) ? (dict.get(key) ?? null) : otherwise,
  items: pairsOf,
  keys: (dict) => [...dict.keys()],
  values: (dict) => [...dict.values()],
});

function ownAttribute(owner: Value, name: Value): Value | undefined {
  if (typeof name !== 'string') return undefined;
  const bound = <Subject>(subject: Subject, method?: Builtin<Subject>): Value | undefined =>
    method && ((positional, keywords) => method(subject, positional, keywords));
  if (typeof owner === 'string') return bound(owner, STRING_METHODS.get(name));
  if (owner instanceof Group && name === 'grouper') return owner[0];
  if (owner instanceof Group && name === 'list') return owner[1];
  if (isList(owner)) return bound(owner, LIST_METHODS.get(name));
  if (isDict(owner)) return bound(owner, DICT_METHODS.get(name));
  return owner instanceof Namespace ? owner.attributes.get(name) : undefined;
}

function ownItem(owner: Value, key: Value): Value | undefined {
  if (isDict(owner)) return owner.get(key);
  if (typeof key !== 'bigint' && typeof key !== 'boolean') return undefined;
  if (typeof owner === 'string') return Array.from(owner).at(Number(key));
  return isList(owner) ? owner.at(Number(key)) : undefined;
}

function lookUp(owner: Value, key: Value, ways: (typeof ownItem)[]): Value {
  if (owner instanceof Undefined) throw new Error(`"${owner.soughtName}" is undefined`);
  for (const way of ways) {
    const found = way(owner, key);
    if (found !== undefined) return found;
  }
  return new Undefined(str(key));
}

/** `owner.name` or `owner.0` */
export const attributeOf = (owner: Value, name: string | bigint): Value =>
  lookUp(owner, name, [ownAttribute, ownItem]);

/** `owner | attr(name)`, which finds no items. */
export const attributeAloneOf = (owner: Value, name: string): Value =>
  lookUp(owner, name, [ownAttribute]);

/** `owner[key]` */
export const itemOf = (owner: Value, key: Value): Value =>
  lookUp(owner, key, [ownItem, ownAttribute]);

/** `whole[start:stop:step]`. A bound that is left out is None. */
export function sliceOf(whole: Value, start: Value, stop: Value, step: Value): Value {
  if (typeof whole !== 'string' && !isList(whole)) throw expected('a string or a list', whole);
  const stride = asInteger(step ?? 1n);
  if (stride === 0) throw new Error("a slice's step is zero");
  // Going backwards is going forwards through the reversed items, where the index i is -1 - i.
  const place = (bound: Value): number | undefined => {
    if (bound === null) return undefined;
    return stride < 0 ? -1 - asInteger(bound) : asInteger(bound);
  };
  const items = (stride < 0 ? itemsOf(whole).reverse() : itemsOf(whole))
    .slice(place(start), place(stop))
    .filter((_, index) => index % stride === 0);
  return typeof whole === 'string' ? items.map(str).join('') : like(whole, items);
}
