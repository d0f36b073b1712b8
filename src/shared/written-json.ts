// JSON.parse rounds big integers, reads 12.0 as 12, and moves keys such as "2" to the front. A model
// must see its tools and its earlier calls as they were written, so the text is kept beside the value.

const texts = new WeakMap<object, string>();

/** The tokens of valid JSON, without its colons. */
export function* jsonTokens(text: string): Generator<[token: string, start: number]> {
  const next = /["[\]{},]|[^\s"[\]{},:]+/g;
  for (let match = next.exec(text); match; match = next.exec(text)) {
    if (match[0] === '"') {
      let end = next.lastIndex;
      while (end < text.length && text[end] !== '"') end += text[end] === '\\' ? 2 : 1;
      next.lastIndex = end + 1;
    }
    yield [text.slice(match.index, next.lastIndex), match.index];
  }
}

interface Open {
  readonly value: unknown;
  readonly start: number;
  /** An array's index, or an object's key once it has been read. */
  key: number | string | undefined;
}

const isObject = (value: unknown): value is Record<string, unknown> =>
  typeof value === 'object' && value !== null;

/** Notes the text of each object and array of `value`, which `text` was parsed to. None may change afterwards. */
export function keepWritten<Value>(value: Value, text: string): Value {
  const outer: Open[] = [];
  let open: Open = { value: [value], start: 0, key: 0 };
  for (const [token, start] of jsonTokens(text)) {
    if (token === '{' || token === '[') {
      const { value: parent, key = '' } = open;
      outer.push(open);
      // Of two equal keys the first has no value of its own. The second corrects what it notes.
      const inner = isObject(parent) && Object.hasOwn(parent, key) ? parent[key] : undefined;
      open = { value: inner, start, key: token === '[' ? 0 : undefined };
    } else if (token === '}' || token === ']') {
      if (isObject(open.value)) texts.set(open.value, text.slice(open.start, start + 1));
      open = outer.pop() ?? open;
    } else if (token === ',') open.key = typeof open.key === 'number' ? open.key + 1 : undefined;
    else open.key ??= JSON.parse(token) as string;
  }
  return value;
}

export function parseWritten(text: string): unknown {
  return keepWritten<unknown>(JSON.parse(text), text);
}

/** Like JSON.stringify, but each part whose text was kept is that text. */
export function asWritten(value: unknown): string {
  if (!isObject(value)) return JSON.stringify(value ?? null);
  const kept = texts.get(value);
  if (kept !== undefined) return kept;
  if (Array.isArray(value)) return `[${value.map(asWritten).join(',')}]`;
  const members = Object.entries(value)
    .filter(([, member]) => member !== undefined)
    .map(([key, member]) => `${JSON.stringify(key)}:${asWritten(member)}`);
  return `{${members.join(',')}}`;
}
