// The functions that every template can call: Jinja's own, and the two that transformers adds.
import { str } from './printing.ts';
import {
  asInteger,
  asString,
  builtin,
  isDict,
  itemsOf,
  Namespace,
  table,
  type Callable,
  type Dict,
  type Keywords,
  type Value,
} from './values.ts';

/** The limit of Jinja's own sandbox. */
const LONGEST_RANGE = 100_000;
const DAY_MS = 86_400_000;

function dict([source = []]: Value[], keywords: Keywords): Dict {
  const pairs = isDict(source)
    ? source
    : itemsOf(source).map((pair) => itemsOf(pair) as [Value, Value]);
  return new Map([...pairs, ...keywords]);
}

function range(bounds: Value[]): Value {
  const [start = 0, stop = 0, step = 1] = (bounds.length === 1 ? [0n, ...bounds] : bounds).map(
    asInteger,
  );
  const length = Math.ceil((stop - start) / step);
  if (step === 0 || length > LONGEST_RANGE)
    throw new Error(`a range has over ${LONGEST_RANGE} numbers`);
  return Array.from({ length }, (_, index) => BigInt(start + index * step));
}

/** C's strftime, in English and in local time. As on Linux, `%-d` has no padding. */
function strftime(format: string, time: Date): string {
  const [year, month, day] = [time.getFullYear(), time.getMonth(), time.getDate()];
  const hour = time.getHours();
  const two = (count: number): string => String(count).padStart(2, '0');
  const named = (options: Intl.DateTimeFormatOptions): string =>
    time.toLocaleString('en-US', options);
  const fields: Record<string, () => string> = {
    a: () => named({ weekday: 'short' }),
    A: () => named({ weekday: 'long' }),
    b: () => named({ month: 'short' }),
    B: () => named({ month: 'long' }),
    c: () => strftime('%a %b %e %T %Y', time),
    d: () => two(day),
    D: () => strftime('%m/%d/%y', time),
    e: () => String(day).padStart(2),
    f: () => String(time.getMilliseconds() * 1000).padStart(6, '0'),
    F: () => strftime('%Y-%m-%d', time),
    H: () => two(hour),
    I: () => two(hour % 12 || 12),
    j: () => String((Date.UTC(year, month, day) - Date.UTC(year, 0, 0)) / DAY_MS).padStart(3, '0'),
    m: () => two(month + 1),
    M: () => two(time.getMinutes()),
    p: () => (hour < 12 ? 'AM' : 'PM'),
    R: () => strftime('%H:%M', time),
    S: () => two(time.getSeconds()),
    T: () => strftime('%H:%M:%S', time),
    u: () => String(time.getDay() || 7),
    w: () => String(time.getDay()),
    x: () => strftime('%D', time),
    X: () => strftime('%T', time),
    y: () => two(year % 100),
    Y: () => String(year),
    // The time that transformers formats has no zone.
    z: () => '',
    Z: () => '',
    '%': () => '%',
  };
  return format.replace(/%(-?)(.)/g, (whole, isBare: string, letter: string) => {
    const text = fields[letter]?.() ?? whole;
    return isBare ? text.replace(/^[0 ]+(?=\d)/, '') : text;
  });
}

const now = builtin<Date>('format', (time, format) => strftime(asString(format), time));

export const GLOBALS = table<Callable>({
  cycler(items) {
    let turn = 0;
    const attributes: Dict = new Map([['current', items[0] ?? null]]);
    const next = (): Value => {
      const current = attributes.get('current') ?? null;
      attributes.set('current', items[++turn % items.length] ?? null);
      return current;
    };
    return new Namespace(attributes.set('next', next));
  },
  dict,
  joiner([separator = ', ']) {
    let calls = 0;
    return () => (calls++ === 0 ? '' : separator);
  },
  namespace: (positional, keywords) => new Namespace(dict(positional, keywords)),
  raise_exception([message = '']) {
    throw new Error(str(message));
  },
  range,
  strftime_now: (positional, keywords) => now(new Date(), positional, keywords),
});
