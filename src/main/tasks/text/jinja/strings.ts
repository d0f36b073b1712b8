// The methods of Python's strings. They count in code points.
import { braceFormat, padded } from './printing.ts';
import {
  asInteger,
  asString,
  builtin,
  isList,
  isTrue,
  itemsOf,
  table,
  Tuple,
  type Builtin,
  type Value,
} from './values.ts';

/** Python's white space, as a pattern. JavaScript's has U+FEFF, and lacks U+001C to U+001F and U+0085. */
export const SPACE = String.raw`[\p{White_Space}\x1c-\x1f]`;
const IS_SPACE = new RegExp(SPACE, 'u');
const WORD = new RegExp(`[^${SPACE.slice(1)}+`, 'gu');
const LINE_END = new RegExp(String.raw`(\r\n|[\n-\r\x1c-\x1e\x85\u2028\u2029])`);

type Argument = Value | undefined;
type Sides = 'left' | 'right' | 'both';

export function strip(text: string, sides: Sides, characters: Argument = null): string {
  const isCut = (point: string): boolean =>
    characters === null ? IS_SPACE.test(point) : asString(characters).includes(point);
  const points = Array.from(text);
  const start = sides === 'right' ? 0 : points.findIndex((point) => !isCut(point));
  const end = sides === 'left' ? points.length : points.findLastIndex((point) => !isCut(point)) + 1;
  return start < 0 ? '' : points.slice(start, end).join('');
}

function split(text: string, separator: Argument = null, most: Argument = -1n): string[] {
  const cuts = asInteger(most) < 0 ? Infinity : asInteger(most);
  if (separator === null) {
    const words = [...text.matchAll(WORD)];
    const rest = words.slice(cuts, cuts + 1).map(({ index }) => text.slice(index));
    return [...words.slice(0, cuts).map(([word]) => word), ...rest];
  }
  const between = asString(separator);
  if (between === '') throw new Error('the separator is empty');
  const parts = text.split(between);
  return parts.length > cuts ? [...parts.slice(0, cuts), parts.slice(cuts).join(between)] : parts;
}

export const reversed = (text: string): string => Array.from(text).reverse().join('');

function rsplit(text: string, separator: Argument = null, most?: Value): string[] {
  const backwards = separator === null ? null : reversed(asString(separator));
  return split(reversed(text), backwards, most).map(reversed).reverse();
}

export function splitLines(text: string, keepsEnds?: Value): string[] {
  const parts = text.split(LINE_END);
  return parts.flatMap((line, index) => {
    const end = parts[index + 1] ?? '';
    return index % 2 === 1 || line + end === '' ? [] : [isTrue(keepsEnds) ? line + end : line];
  });
}

export function replace(text: string, old?: Value, fresh?: Value, most: Argument = -1n): string {
  const parts = old === '' ? ['', ...Array.from(text), ''] : split(text, asString(old));
  const count = asInteger(most) < 0 ? Infinity : asInteger(most);
  const gap = (index: number): string => asString(index <= count ? fresh : old);
  return parts.map((part, index) => (index === 0 ? part : gap(index) + part)).join('');
}

export function capitalize(text: string): string {
  const [first = ''] = text;
  // A letter such as ß becomes two, of which only one is a capital.
  const [capital = '', ...more] = first.toUpperCase();
  return (
    capital + more.join('').toLowerCase() + text.toLowerCase().slice(first.toLowerCase().length)
  );
}

export function center(text: string, width: number, fill = ' '): string {
  // If the padding can't be split evenly, Python puts the extra on the left for an odd width.
  const length = Array.from(text).length;
  const shifted = width > length && width % 2 === 1 && length % 2 === 0 ? fill + text : text;
  return padded(shifted, width, '^', fill);
}

export const isLower = (text: string): boolean =>
  /\p{Lowercase}/u.test(text) && !/\p{Uppercase}/u.test(text);
export const isUpper = (text: string): boolean =>
  /\p{Uppercase}/u.test(text) && !/\p{Lowercase}/u.test(text);

/** A method that looks for something between an optional start and end. `offset` is that start. */
function searching(run: (text: string, sought: Value, offset: number) => Value): Builtin<string> {
  return builtin('sub start end', (text, sought = null, start = null, end = null) => {
    if (start === null && end === null) return run(text, sought, 0);
    const points = Array.from(text);
    const from = asInteger(start ?? 0n);
    const within = points.slice(from, end === null ? undefined : asInteger(end));
    return run(within.join(''), sought, points.slice(0, from).length);
  });
}

function finding(method: 'indexOf' | 'lastIndexOf', isRequired: boolean): Builtin<string> {
  return searching((text, sought, offset) => {
    const index = text[method](asString(sought));
    if (index < 0 && isRequired) throw new Error('the substring was not found');
    return BigInt(index < 0 ? -1 : offset + Array.from(text.slice(0, index)).length);
  });
}

const bordering = (method: 'startsWith' | 'endsWith'): Builtin<string> =>
  searching((text, sought) =>
    (isList(sought) ? sought : [sought]).some((one) => text[method](asString(one))),
  );
const matching =
  (pattern: string): Builtin<string> =>
  (text) =>
    new RegExp(`^${pattern}+$`, 'u').test(text);
const aligning = (align: string): Builtin<string> =>
  builtin('width fill', (text, width, fill = ' ') =>
    padded(text, asInteger(width), align, asString(fill)),
  );

export const STRING_METHODS = table<Builtin<string>>({
  capitalize,
  center: builtin('width fill', (text, width, fill = ' ') =>
    center(text, asInteger(width), asString(fill)),
  ),
  count: searching((text, sought) =>
    BigInt(sought === '' ? Array.from(text).length + 1 : split(text, asString(sought)).length - 1),
  ),
  endswith: bordering('endsWith'),
  find: finding('indexOf', false),
  format: braceFormat,
  index: finding('indexOf', true),
  isalnum: matching(String.raw`[\p{L}\p{N}]`),
  isalpha: matching(String.raw`\p{L}`),
  isdecimal: matching(String.raw`\p{Nd}`),
  isdigit: matching(String.raw`[\p{Nd}²³¹⁰⁴-⁹₀-₉]`),
  islower: isLower,
  isnumeric: matching(String.raw`\p{N}`),
  isspace: matching(SPACE),
  isupper: isUpper,
  join: (text, [items]) => itemsOf(items).map(asString).join(text),
  ljust: aligning('<'),
  lower: (text) => text.toLowerCase(),
  lstrip: (text, [characters]) => strip(text, 'left', characters),
  partition(text, [separator = null]) {
    const [before = '', after] = split(text, asString(separator), 1n);
    return Tuple.from(after === undefined ? [text, '', ''] : [before, separator, after]);
  },
  removeprefix: (text, [start]) =>
    text.startsWith(asString(start)) ? text.slice(asString(start).length) : text,
  removesuffix: (text, [end]) =>
    text.endsWith(asString(end)) ? text.slice(0, text.length - asString(end).length) : text,
  replace: builtin('old new count', replace),
  rfind: finding('lastIndexOf', false),
  rindex: finding('lastIndexOf', true),
  rjust: aligning('>'),
  rpartition(text, [separator = null]) {
    const [before = '', after] = rsplit(text, asString(separator), 1n);
    return Tuple.from(after === undefined ? ['', '', text] : [before, separator, after]);
  },
  rsplit: builtin('sep maxsplit', rsplit),
  rstrip: (text, [characters]) => strip(text, 'right', characters),
  split: builtin('sep maxsplit', split),
  splitlines: builtin('keepends', splitLines),
  startswith: bordering('startsWith'),
  strip: (text, [characters]) => strip(text, 'both', characters),
  title: (text) => text.replace(/\p{Cased}+/gu, capitalize),
  upper: (text) => text.toUpperCase(),
  zfill(text, [width]) {
    const sign = /^[+-]/.exec(text)?.[0] ?? '';
    return sign + padded(text.slice(sign.length), asInteger(width) - sign.length, '>', '0');
  },
});
