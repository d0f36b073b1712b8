import { compile } from '../../src/main/tasks/text/grammar/compile.ts';
import type { Format } from '../../src/main/tasks/text/grammar/format.ts';
import { Matcher } from '../../src/main/tasks/text/grammar/matcher.ts';

/** A token for each byte, and some that straddle JSON's parts or hold a piece of a character. */
const TOKENS = [
  ...Array.from({ length: 256 }, (_, byte) => Buffer.of(byte)),
  ...['", "', '": ', '{"', '"}', '"]', '", ', '1, ', '], ', '}, {"', 'a"', 'ab', '""', '10', '.5']
    .concat(['true', 'null', 'é', '😀', '\\n', '\\u00', '\\ud83d'])
    .map((text) => Buffer.from(text)),
  Buffer.of(0x61, 0xc3),
  Buffer.of(0xa9, 0x22),
];
/** A walk prefers these, or it would seldom close a string, a list or a number. */
const LIKELY = TOKENS.flatMap((token, id) =>
  /^[ab01"\]},-]|"/.test(token.toString()) ? [id] : [],
);
const CLOSING = [...'"]},'].map((sign) => sign.charCodeAt(0));
const matcher = new Matcher(TOKENS);

const allows = (mask: Uint8Array, id: number) => ((mask[id >> 3] >> (id & 7)) & 1) === 1;

/** A format as a model meets it: through masks. A walk also likes to write one of `ends`, where it can. */
export function masked(format: Format, ends: string[] = []) {
  const term = compile(format);
  return {
    /** Whether a text can be written, in the longest tokens that spell it. */
    admits(text: string): boolean {
      matcher.start(term);
      for (let rest = Buffer.from(text); rest.length > 0;) {
        const long = TOKENS.findLastIndex(
          (token, id) => id > 255 && token.equals(rest.subarray(0, token.length)),
        );
        const id = long < 0 ? rest[0] : long;
        if (!allows(matcher.mask(), id)) return false;
        matcher.accept(id);
        rest = rest.subarray(TOKENS[id].length);
      }
      return matcher.mayEnd;
    },

    /** A random answer; undefined if it doesn't end in time. Throws at broken UTF-8 and at an unforeseen dead end. */
    walk(seed: number, mayRunOut = false): string | undefined {
      const below = (count: number) =>
        Math.floor(((seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32) * count);
      const written: Buffer[] = [];
      matcher.start(term);
      while (written.length < 300) {
        const mask = matcher.mask();
        const allowed = [...TOKENS.keys()].filter((id) => allows(mask, id));
        if (matcher.mayEnd && (allowed.length === 0 || below(3) === 0))
          return new TextDecoder('utf8', { fatal: true, ignoreBOM: true }).decode(
            Buffer.concat(written),
          );
        if (allowed.length === 0 && mayRunOut) return undefined;
        if (allowed.length === 0) throw new Error(`A dead end after ${Buffer.concat(written)}`);
        const end = ends.length > 0 && below(3) === 0 ? ends[below(ends.length)] : '';
        for (const byte of Buffer.from(end)) {
          if (!allows(matcher.mask(), byte)) break;
          matcher.accept(byte);
          written.push(TOKENS[byte]);
        }
        if (end !== '') continue;
        const liked = [allowed, LIKELY, CLOSING][below(3)].filter((id) => allows(mask, id));
        const choices = liked.length > 0 ? liked : allowed;
        const id = choices[below(choices.length)];
        matcher.accept(id);
        written.push(TOKENS[id]);
      }
      return undefined;
    },
  };
}

export const maskedJson = (schema: object, is_loose = false) =>
  masked({ type: 'json_schema', json_schema: { ...schema }, is_loose });

/** A value as answers spell it, in each order of its properties. */
export function spellingsOf(value: unknown): string[] {
  const joined = (parts: string[][]) =>
    parts
      .reduce<string[][]>(
        (lists, part) => lists.flatMap((list) => part.map((text) => [...list, text])),
        [[]],
      )
      .map((list) => list.join(', '));
  const orders = (parts: string[][]): string[][][] =>
    parts.length === 0
      ? [[]]
      : parts.flatMap((part, at) => orders(parts.toSpliced(at, 1)).map((rest) => [part, ...rest]));
  if (Array.isArray(value)) return joined(value.map(spellingsOf)).map((text) => `[${text}]`);
  if (!(value instanceof Object)) return [JSON.stringify(value)];
  const members = Object.entries(value).map(([name, each]) =>
    spellingsOf(each).map((text) => `${JSON.stringify(name)}: ${text}`),
  );
  return orders(members).flatMap((order) => joined(order).map((text) => `{${text}}`));
}
