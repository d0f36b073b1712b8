/** Code that walks a value recurses, and Node's stack ends at some thousands of levels. */
export const MAX_DEPTH = 128;

/** Parsed, a value takes 8 bytes or more, and an array, object or string about 60. */
export interface JsonLimits {
  readonly values: number;
  /** Arrays, objects and strings, keys included. */
  readonly structures: number;
}

export const JSON_LIMITS = {
  message: { values: 2 ** 21, structures: 2 ** 18 },
  file: { values: 2 ** 20, structures: 2 ** 20 },
  /** The largest have about two million of each. */
  tokenizer: { values: 2 ** 23, structures: 2 ** 23 },
  tensors: { values: 2 ** 24, structures: 2 ** 21 },
} as const;

const [QUOTE, COMMA, BACKSLASH] = [0x22, 0x2c, 0x5c];
const [OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT] = [0x5b, 0x5d, 0x7b, 0x7d];

/** Which limit a JSON text is over, if any. It builds nothing, and leaves the syntax to the parser. */
export function jsonExcess(bytes: Uint8Array, limits: JsonLimits): string | undefined {
  let [depth, values, structures] = [0, 1, 0];
  for (let index = 0; index < bytes.length; index++) {
    switch (bytes[index]) {
      case COMMA:
        if (++values > limits.values) return `it has more than ${limits.values} values`;
        continue;
      case CLOSE_ARRAY:
      case CLOSE_OBJECT:
        depth -= 1;
        continue;
      case OPEN_ARRAY:
      case OPEN_OBJECT:
        if (++depth > MAX_DEPTH) return `it is nested more than ${MAX_DEPTH} deep`;
        break;
      case QUOTE:
        while (++index < bytes.length && bytes[index] !== QUOTE)
          if (bytes[index] === BACKSLASH) index++;
        break;
      default:
        continue;
    }
    if (++structures > limits.structures)
      return `it has more than ${limits.structures} arrays, objects and strings`;
  }
  return undefined;
}

/** Parses JSON as Python writes it: with NaN and the infinities bare, which are read as null. */
export function parsePythonJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    const tokens = /"[^"\\]*(?:\\.[^"\\]*)*"?|NaN|-?Infinity/gs;
    return JSON.parse(text.replace(tokens, (token) => (token.startsWith('"') ? token : 'null')));
  }
}
