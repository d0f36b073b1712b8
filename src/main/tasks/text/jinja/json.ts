// Python's json.loads and json.dumps.
import { jsonTokens } from '../../../../shared/written-json.ts';
import { floatText } from './printing.ts';
import { compare, expected, isDict, isList, type Dict, type Value } from './values.ts';

/** The text must be valid JSON. */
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

export interface JsonStyle {
  readonly isAscii: boolean;
  /** Without one, all is on one line. */
  readonly indent: string | undefined;
  readonly comma: string;
  readonly colon: string;
  readonly sortsKeys: boolean;
}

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
