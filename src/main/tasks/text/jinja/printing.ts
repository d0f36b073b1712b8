// How Python writes values: str(), repr(), the % operator, str.format() and JSON.
import { jsonTokens } from '../../../../shared/written-json.ts';
import {
  compare,
  expected,
  isDict,
  isList,
  isNumber,
  Tuple,
  typeOf,
  Undefined,
  type Dict,
  type Keywords,
  type Value,
} from './values.ts';

interface JsonStyle {
  readonly isAscii: boolean;
  /** Without an indent, the whole value is on one line. */
  readonly indent: string | undefined;
  readonly comma: string;
  readonly colon: string;
  readonly sortsKeys: boolean;
}

const ESCAPES: Record<string, string> = { '\\': '\\\\', '\n': '\\n', '\r': '\\r', '\t': '\\t' };

function floatText(value: number): string {
  if (!Number.isFinite(value)) return String(value).replace('Infinity', 'inf').toLowerCase();
  if (Object.is(value, -0)) return '-0.0';
  const size = Math.abs(value);
  if (size >= 1e16 || (size < 1e-4 && size > 0))
    return value.toExponential().replace(/(?<=e[+-])\d$/, '0$&');
  return Number.isInteger(value) ? `${value}.0` : String(value);
}

/** Unlike toFixed, this rounds a half to the even digit. */
export function fixed(value: number, digits: number): string {
  return new Intl.NumberFormat('en', {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
    roundingMode: 'halfEven',
    useGrouping: false,
  }).format(value.toFixed(100) as `${number}`);
}

function quoted(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(/[\\'\p{C}]|[^ \P{Z}]/gu, (character) => {
    if (character === "'") return quote === "'" ? "\\'" : character;
    const hex = (character.codePointAt(0) ?? 0).toString(16);
    if (hex.length <= 2) return ESCAPES[character] ?? `\\x${hex.padStart(2, '0')}`;
    return hex.length <= 4 ? `\\u${hex.padStart(4, '0')}` : `\\U${hex.padStart(8, '0')}`;
  });
  return quote + escaped + quote;
}

function repr(value: Value): string {
  if (value === null) return 'None';
  if (value instanceof Undefined) return 'Undefined';
  if (typeof value === 'boolean') return value ? 'True' : 'False';
  if (typeof value === 'bigint') return String(value);
  if (typeof value === 'number') return floatText(value);
  if (typeof value === 'string') return quoted(value);
  if (isDict(value))
    return `{${[...value].map(([key, item]) => `${repr(key)}: ${repr(item)}`).join(', ')}}`;
  if (!isList(value)) return `<${typeOf(value)}>`;
  const items = value.map(repr).join(', ');
  return value instanceof Tuple ? `(${items}${value.length === 1 ? ',' : ''})` : `[${items}]`;
}

export function str(value: Value): string {
  if (typeof value === 'string') return value;
  return value instanceof Undefined ? '' : repr(value);
}

/** `align` is `<`, `>` or `^`. */
export function padded(text: string, width: number, align: string, fill = ' '): string {
  const padding = Math.max(0, width - Array.from(text).length);
  const before = { '<': 0, '^': Math.floor(padding / 2) }[align] ?? padding;
  return fill.repeat(before) + text + fill.repeat(padding - before);
}

const FORMAT =
  /^(?:(?<fill>.)?(?<align>[<>^]))?(?<plus>\+)?(?<zero>0)?(?<width>\d*)(?<comma>,)?(?:\.(?<digits>\d+))?(?<kind>[sdxf]?)$/u;

/** Python's format(value, format), for strings, integers and fixed-point numbers. */
function formatted(value: Value, format: string): string {
  if (format === '') return str(value);
  const parts: Partial<Record<string, string>> | undefined = FORMAT.exec(format)?.groups;
  if (!parts) throw new Error(`the format "${format}" is not supported`);
  const { fill, align, plus, zero, width, comma, digits, kind = '' } = parts;
  if (typeof value === 'string' && 's'.includes(kind)) {
    const text = Array.from(value).slice(0, Number(digits ?? Infinity));
    return padded(text.join(''), Number(width), align ?? '<', fill);
  }
  if (!isNumber(value)) throw expected('a number', value);
  let text = str(typeof value === 'boolean' ? BigInt(value) : value);
  if (kind === 'f') text = fixed(Number(value), Number(digits ?? 6));
  else if (digits !== undefined) throw new Error(`the format "${format}" is not supported`);
  else if (kind !== '') {
    const whole = typeof value === 'number' ? Math.trunc(value) : value;
    text = BigInt(whole).toString(kind === 'x' ? 16 : 10);
  }
  if (comma) text = text.replace(/\d+/, (whole) => BigInt(whole).toLocaleString('en'));
  const sign = text.startsWith('-') ? '-' : (plus ?? '');
  const unsigned = text.replace(/^-/, '').padStart(zero ? Number(width) - sign.length : 0, '0');
  return padded(sign + unsigned, Number(width), align ?? '>', fill);
}

function given(value: Value | undefined): Value {
  if (value === undefined) throw new Error('a format lacks one of its values');
  return value;
}

/** `'%s of %d' % values` */
export function percentFormat(format: string, values: Value): string {
  const rest = values instanceof Tuple ? [...values] : [values];
  return format.replace(
    /%(?:\((\w+)\))?(-?)([+\d.]*)(.)/gs,
    (_, name: string | undefined, left: string, size: string, kind: string) => {
      if (kind === '%') return kind;
      const value = given(name && isDict(values) ? values.get(name) : rest.shift());
      const aligned = (left ? '<' : '>') + size;
      if (kind === 's' || kind === 'r')
        return formatted((kind === 's' ? str : repr)(value), aligned);
      return formatted(value, aligned + (kind === 'i' ? 'd' : kind));
    },
  );
}

/** `'{} of {name}'.format(…)` */
export function braceFormat(format: string, positional: Value[], keywords: Keywords): string {
  let next = 0;
  return format.replace(
    /\{\{|\}\}|\{([^{}!:]*)(?:!([rs]))?(?::([^{}]*))?\}/g,
    (whole, name?: string, conversion?: string, details?: string) => {
      if (name === undefined) return whole.charAt(0);
      const value = given(
        /^\d*$/.test(name) ? positional[Number(name || next++)] : keywords.get(name),
      );
      const converted = conversion ? (conversion === 's' ? str : repr)(value) : value;
      return formatted(converted, details ?? '');
    },
  );
}

/** Python's json.loads. The text must be valid JSON. */
export function loads(text: string): Value {
  const tokens = jsonTokens(text);
  const next = (): string => (tokens.next().value as [string, number])[0];
  const itemsUntil = (end: string, readItem: (first: string) => void): void => {
    for (let token = next(); token !== end; token = next()) if (token !== ',') readItem(token);
  };
  const read = (token: string): Value => {
    if (token === '[') {
      const list: Value[] = [];
      itemsUntil(']', (first) => list.push(read(first)));
      return list;
    }
    if (token === '{') {
      const dict: Dict = new Map();
      itemsUntil('}', (key) => dict.set(read(key), read(next())));
      return dict;
    }
    return /^-?\d+$/.test(token) ? BigInt(token) : (JSON.parse(token) as Value);
  };
  return read(next());
}

/** Python's json.dumps. */
export function dumps(value: Value, style: JsonStyle, depth = 0): string {
  const { isAscii, indent, comma, colon, sortsKeys } = style;
  const inner = (item: Value): string => dumps(item, style, depth + 1);
  const lineAt = (level: number): string =>
    indent === undefined ? '' : `\n${indent.repeat(level)}`;
  const joined = (items: string[]): string =>
    items.length === 0
      ? ''
      : items.map((item) => lineAt(depth + 1) + item).join(comma) + lineAt(depth);

  if (isList(value)) return `[${joined(value.map(inner))}]`;
  if (isDict(value)) {
    const pairs = sortsKeys ? [...value].sort(([a], [b]) => compare(a, b)) : [...value];
    const keyOf = (key: Value): string => inner(typeof key === 'string' ? key : inner(key));
    return `{${joined(pairs.map(([key, item]) => keyOf(key) + colon + inner(item)))}}`;
  }
  if (typeof value === 'string') {
    const escaped = (unit: string): string =>
      `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`;
    return isAscii ? JSON.stringify(value).replace(/[^ -~]/g, escaped) : JSON.stringify(value);
  }
  if (typeof value === 'number' && Number.isFinite(value)) return floatText(value);
  if (value !== null && (typeof value === 'object' || typeof value === 'function'))
    throw expected('a value that JSON can hold', value);
  return String(value);
}
