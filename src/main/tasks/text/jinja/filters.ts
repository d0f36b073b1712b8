// Jinja's filters, as in `x | trim`, with transformers' own `tojson`; and its tests, as in `x is string`.
import { add, attributeAloneOf, COMPARISONS, itemOf, modulo, multiply } from './operators.ts';
import { dumps, fixed, percentFormat, str } from './printing.ts';
import {
  capitalize,
  center,
  isLower,
  isUpper,
  replace,
  reversed,
  SPACE,
  splitLines,
  strip,
} from './strings.ts';
import {
  asDict,
  asInteger,
  asString,
  builtin,
  compare,
  equals,
  Generated,
  Group,
  isDict,
  isList,
  isNumber,
  isTrue,
  itemsOf,
  pairsOf,
  table,
  Tuple,
  Undefined,
  type Builtin,
  type Keywords,
  type Value,
} from './values.ts';

type Test = (subject: Value, other: Value) => boolean;

/** The tests that are other names for a comparison. */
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

const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const TITLE_WORD = new RegExp(`((?![-({[<]|${SPACE}).)+`, 'gsu');
const ENTITIES: Record<string, string> = {
  '&': '&amp;',
  '<': '&lt;',
  '>': '&gt;',
  '"': '&#34;',
  "'": '&#39;',
};

/** The part of an item at a path such as `function.name` or `0`. The path None means the whole item. */
function at(item: Value, path: Value = null): Value {
  if (path === null) return item;
  const keys = str(path).split('.');
  return keys.reduce((owner, key) => itemOf(owner, /^\d+$/.test(key) ? BigInt(key) : key), item);
}

/** What items are sorted by: strings count in lower case, unless the template says otherwise. */
function sortKey(item: Value, isCaseSensitive?: Value, path?: Value): Value {
  const key = at(item, path);
  return typeof key === 'string' && !isTrue(isCaseSensitive) ? key.toLowerCase() : key;
}

function sorted(items: Value[], keyOf: (item: Value) => Value, isReversed?: Value): Value[] {
  return items.sort((a, b) => compare([keyOf(a)], [keyOf(b)]) * (isTrue(isReversed) ? -1 : 1));
}

function firstOf(items: Value[], name: string): Value {
  const [first = new Undefined(name)] = items;
  return first;
}

const extreme = (isLargest: boolean): Builtin =>
  builtin('case_sensitive attribute', (items, isCaseSensitive, path) => {
    const keyOf = (item: Value): Value => sortKey(item, isCaseSensitive, path);
    return firstOf(sorted(itemsOf(items), keyOf, isLargest), 'extreme');
  });

/** `map` and `select` take anything false, such as None, as an empty list. */
const itemsIfAny = (items: Value): Value[] => (isTrue(items) ? itemsOf(items) : []);

function selecting(isKept: boolean, hasPath: boolean): Builtin {
  return (items, positional) => {
    const [path, name, ...others] = hasPath ? positional : [null, ...positional];
    const holds = (value: Value): boolean =>
      name === undefined ? isTrue(value) : passes(asString(name), value, others);
    return Generated.from(itemsIfAny(items).filter((item) => holds(at(item, path)) === isKept));
  };
}

function map(items: Value, [name, ...others]: Value[], keywords: Keywords): Value {
  const mapped = (item: Value): Value => {
    if (name !== undefined) return filterNamed(asString(name))(item, others, keywords);
    const found = at(item, keywords.get('attribute'));
    return found instanceof Undefined ? (keywords.get('default') ?? found) : found;
  };
  return Generated.from(itemsIfAny(items).map(mapped));
}

/** Returns NaN if the value can't be read as a number. */
function floatOf(value: Value): number {
  if (value instanceof Undefined) throw new Error(`"${value.soughtName}" is undefined`);
  const isDecimal = typeof value === 'string' && DECIMAL.test(value.trim());
  return isDecimal || isNumber(value) ? Number(value) : NaN;
}

const indentOf = (width: Value): string =>
  typeof width === 'string' ? width : str(multiply(' ', width));

const length: Builtin = (value) => BigInt(itemsOf(value).length);
const escape: Builtin = (value) => str(value).replace(/[&<>"']/g, (sign) => ENTITIES[sign] ?? sign);
const orDefault = builtin('default_value boolean', (value, otherwise = '', alsoIfFalse) =>
  value instanceof Undefined || (isTrue(alsoIfFalse) && !isTrue(value)) ? otherwise : value,
);

const FILTERS = table<Builtin>({
  abs: (value) => multiply(value, compare(value, 0n) < 0 ? -1n : 1n),
  attr: (owner, [name]) => attributeAloneOf(owner, asString(name)),
  batch: builtin('linecount fill_with', (value, count, fill = null) => {
    const [items, size] = [itemsOf(value), asInteger(count)];
    while (fill !== null && items.length % size > 0) items.push(fill);
    const batches = { length: Math.ceil(items.length / size) };
    return Generated.from(batches, (_, index) => items.slice(index * size, (index + 1) * size));
  }),
  capitalize: (value) => capitalize(str(value)),
  center: builtin('width', (value, width = 80n) => center(str(value), asInteger(width))),
  count: length,
  d: orDefault,
  default: orDefault,
  dictsort: builtin('case_sensitive by reverse', (dict, isCaseSensitive, by, isReversed) => {
    const keyOf = (pair: Value): Value => sortKey(pair, isCaseSensitive, by === 'value' ? 1n : 0n);
    return sorted(pairsOf(asDict(dict)), keyOf, isReversed);
  }),
  e: escape,
  escape,
  first: (items) =>
    firstOf(items instanceof Generated ? items.splice(0, 1) : itemsOf(items), 'first'),
  float: builtin('default', (value, otherwise = 0) =>
    Number.isNaN(floatOf(value)) ? otherwise : floatOf(value),
  ),
  format: (format, positional, keywords) =>
    percentFormat(str(format), keywords.size > 0 ? new Map(keywords) : Tuple.from(positional)),
  groupby: builtin('attribute', (items, path) => {
    const keyOf = (item: Value): Value => sortKey(item, false, path);
    const groups: [Value, Value[]][] = [];
    for (const item of sorted(itemsOf(items), keyOf)) {
      const last = groups.at(-1);
      if (last && equals(sortKey(last[0]), keyOf(item))) last[1].push(item);
      else groups.push([at(item, path), [item]]);
    }
    return groups.map((group) => Group.from(group));
  }),
  indent: builtin('width first blank', (text, width = 4n, indentsFirst, indentsBlank) =>
    splitLines(`${asString(text)}\n`)
      .map((line, index) => {
        const isIndented = index === 0 ? isTrue(indentsFirst) : line !== '' || isTrue(indentsBlank);
        return isIndented ? indentOf(width) + line : line;
      })
      .join('\n'),
  ),
  int: builtin('default base', (value, otherwise = 0n, base = 10n) => {
    if (base !== 10n) throw new Error('the filter "int" is supported only with the base 10');
    if (/^\s*[+-]?\d+\s*$/.test(str(value))) return BigInt(str(value));
    return Number.isFinite(floatOf(value)) ? BigInt(Math.trunc(floatOf(value))) : otherwise;
  }),
  items: (dict) => Generated.from(dict instanceof Undefined ? [] : pairsOf(asDict(dict))),
  join: builtin('d attribute', (items, between = '', path) =>
    itemsOf(items)
      .map((item) => str(at(item, path)))
      .join(str(between)),
  ),
  last: (items) => firstOf(itemsOf(items).slice(-1), 'last'),
  length,
  list: (items) => itemsOf(items),
  lower: (value) => str(value).toLowerCase(),
  map,
  max: extreme(true),
  min: extreme(false),
  reject: selecting(false, false),
  rejectattr: selecting(false, true),
  replace: builtin('old new count', (value, old = null, fresh = null, most) =>
    replace(str(value), str(old), str(fresh), most ?? -1n),
  ),
  reverse: (value) =>
    typeof value === 'string' ? reversed(value) : Generated.from(itemsOf(value).reverse()),
  round: builtin('precision method', (value, precision = 0n, method) => {
    const digits = asInteger(precision);
    if (method === 'ceil' || method === 'floor')
      return Math[method](floatOf(value) * 10 ** digits) / 10 ** digits + 0;
    return (typeof value === 'bigint' || typeof value === 'boolean') && digits >= 0
      ? BigInt(value)
      : Number(fixed(floatOf(value), digits));
  }),
  safe: str,
  select: selecting(true, false),
  selectattr: selecting(true, true),
  sort: builtin('reverse case_sensitive attribute', (items, isReversed, isCaseSensitive, by) => {
    const paths = typeof by === 'string' ? by.split(',') : [by];
    const keyOf = (item: Value): Value => paths.map((path) => sortKey(item, isCaseSensitive, path));
    return sorted(itemsOf(items), keyOf, isReversed);
  }),
  string: str,
  sum: builtin('attribute start', (items, path, start = 0n) =>
    itemsOf(items).reduce((total, item) => add(total, at(item, path)), start),
  ),
  title: (value) =>
    str(value).replace(TITLE_WORD, (word) => {
      const [first = '', ...rest] = word;
      return first.toUpperCase() + rest.join('').toLowerCase();
    }),
  tojson: builtin(
    'ensure_ascii indent separators sort_keys',
    (value, isAscii, indent = null, separators = null, sortsKeys) => {
      const [comma, colon] = itemsOf(separators ?? [indent === null ? ', ' : ',', ': ']);
      return dumps(value, {
        isAscii: isTrue(isAscii),
        indent: indent === null ? undefined : indentOf(indent),
        comma: asString(comma),
        colon: asString(colon),
        sortsKeys: isTrue(sortsKeys),
      });
    },
  ),
  trim: builtin('chars', (value, characters) => strip(str(value), 'both', characters)),
  truncate: builtin(
    'length killwords end leeway',
    (value, most = 255n, cutsWords, end = '...', leeway) => {
      const points = itemsOf(value);
      if (points.length <= asInteger(most) + asInteger(leeway ?? 5n)) return value;
      const keptLength = asInteger(most) - itemsOf(end).length;
      const kept = points.slice(0, keptLength).map(str).join('');
      return (isTrue(cutsWords) ? kept : kept.replace(/ [^ ]*$/, '')) + str(end);
    },
  ),
  unique: builtin('case_sensitive attribute', (value, isCaseSensitive, path) => {
    const items = itemsOf(value);
    const keys = items.map((item) => sortKey(item, isCaseSensitive, path));
    const firsts = keys.map((key) => keys.findIndex((other) => equals(key, other)));
    return Generated.from(items.filter((_, index) => firsts[index] === index));
  }),
  upper: (value) => str(value).toUpperCase(),
  wordcount: (value) => BigInt(str(value).match(/[\p{L}\p{N}_]+/gu)?.length ?? 0),
});

/** Looked up at each use, so a template may name an unknown filter in a branch that never runs. */
export function filterNamed(name: string): Builtin {
  const filter = FILTERS.get(name);
  if (filter) return filter;
  throw new Error(`the filter "${name}" is not supported`);
}

export function passes(name: string, subject: Value, [other = null]: Value[]): boolean {
  const test = TESTS.get(name) ?? COMPARISONS.get(SIGNS.get(name) ?? name);
  if (!test) throw new Error(`the test "${name}" is not supported`);
  return test(subject, other);
}
