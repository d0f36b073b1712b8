// xgrammar 0.1.27 matches a character class against single bytes unless it is negated, and a negated
// one lets malformed UTF-8 through. So each class in its EBNF is spelled out here as bytes.

/** Inclusive. */
type Range = readonly [number, number];

const LAST_CODE_POINT = 0x10ffff;
const SURROGATES: Range = [0xd800, 0xdfff];
/** The last code points that take one, two and three bytes. */
const LENGTH_LIMITS = [0x7f, 0x7ff, 0xffff];
const ESCAPES: Record<string, number> = {
  0: 0,
  a: 7,
  b: 8,
  t: 9,
  n: 10,
  v: 11,
  f: 12,
  r: 13,
  e: 27,
};

/** A string literal, or a class with its sign, its content and its star. */
const LITERAL_OR_CLASS = /"(?:\\.|[^"\\])*"|\[(\^?)((?:\\.|[^\]\\])*)\](\*?)/g;
const CHARACTER = /\\x[\da-f]{2}|\\u[\da-f]{4}|\\U[\da-f]{8}|\\.|./.source;
const ITEM = new RegExp(`(${CHARACTER})(?:-(${CHARACTER}))?`, 'g');

/** What a JSON string holds only behind a backslash. */
export const ESCAPED_IN_JSON: readonly Range[] = [
  [0, 0x1f],
  [0x22, 0x22],
  [0x5c, 0x5c],
];

/** Rewrites the classes of EBNF that xgrammar has printed, and takes `banned` out of them. */
export function spellClasses(ebnf: string, banned: readonly Range[] = []): string {
  return ebnf.replace(
    LITERAL_OR_CLASS,
    (literal, sign?: string, content?: string, star?: string) => {
      if (content === undefined) return withClosedEscapes(literal);
      const listed = [...content.matchAll(ITEM)].map(([, first = '', last = first]): Range => [
        codePointOf(first),
        codePointOf(last),
      ]);
      const ranges = complement([...(sign ? listed : complement(listed)), ...banned, SURROGATES]);
      const sequences = ranges.flatMap(byteSequences);
      const ascii = sequences.filter(({ length }) => length === 1).flat();
      const choices = [
        ...(ascii.length > 0 ? [classOf(ascii)] : []),
        ...sequences
          .filter(({ length }) => length > 1)
          .map((bytes) => bytes.map((range) => classOf([range])).join(' ')),
      ];
      if (choices.length === 0)
        throw new Error(`the class ${literal} has no character that can be written there`);
      return `${ascii.length === sequences.length ? choices.join('') : `(${choices.join(' | ')})`}${star ?? ''}`;
    },
  );
}

/** The library would read the digits that follow `\xe9` as part of it. */
export function withClosedEscapes(text: string): string {
  return text.replace(/\\(?:x([\da-f]{2})|.)/gi, (escape, hex?: string) =>
    hex ? `\\u00${hex}` : escape,
  );
}

function codePointOf(character: string): number {
  if (character.length > 2) return parseInt(character.slice(2), 16);
  return ESCAPES[character.charAt(1)] ?? character.charCodeAt(character.length - 1);
}

function complement(ranges: readonly Range[]): Range[] {
  const gaps: Range[] = [];
  let next = 0;
  for (const [first, last] of ranges.toSorted((a, b) => a[0] - b[0])) {
    if (first > next) gaps.push([next, first - 1]);
    next = Math.max(next, last + 1);
  }
  return next > LAST_CODE_POINT ? gaps : [...gaps, [next, LAST_CODE_POINT]];
}

/** Splits code points until, in each piece, every byte runs through a range of its own. */
function byteSequences([first, last]: Range): Range[][] {
  const splitAfter = (end: number): Range[][] => [
    ...byteSequences([first, end]),
    ...byteSequences([end + 1, last]),
  ];
  const limit = LENGTH_LIMITS.find((end) => first <= end && end < last);
  if (limit !== undefined) return splitAfter(limit);
  const low = Buffer.from(String.fromCodePoint(first));
  const high = Buffer.from(String.fromCodePoint(last));
  for (let following = 1; following < low.length; following++) {
    const bits = 2 ** (6 * following) - 1;
    if ((first & ~bits) === (last & ~bits)) break;
    if ((first & bits) !== 0) return splitAfter(first | bits);
    if ((last & bits) !== bits) return splitAfter((last & ~bits) - 1);
  }
  return [[...low].map((byte, index) => [byte, high.readUInt8(index)])];
}

function classOf(ranges: readonly Range[]): string {
  const escaped = (byte: number): string => `\\u${byte.toString(16).padStart(4, '0')}`;
  // A class of one item and one value would become that character, rather than that byte.
  const items = ranges.map(
    ([first, last]) => `${escaped(first)}${first === last ? '' : '-'}${escaped(last)}`,
  );
  return `[${items.join('')}]`;
}
