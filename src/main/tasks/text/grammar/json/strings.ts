import { wholeMatchOf } from '../regex.ts';
import {
  addEach,
  characters,
  either,
  EMPTY,
  literal,
  NOTHING,
  sequence,
  share,
  Term,
  type Range,
} from '../terms.ts';

const BACKSLASH = 0x5c;
const CONTROLS: Range = [0, 0x1f];
const CONTROL = characters([CONTROLS]);
const SHORT_ESCAPES = Array.from('"\\/bfnrt');
/** No pattern names this character, so a text that allows it is taken to allow any character. */
const NONCHARACTER = 0xfdd0;

type Quote = '"' | "'";

/** These texts as JSON strings, or the same in Python's single quotes. */
export function quoted(texts: Term, quote: Quote = '"'): Term {
  return sequence(literal(quote), restOf(texts, quote));
}

function restOf(texts: Term, quote: Quote): Term {
  if (texts === NOTHING) return NOTHING;
  return share(`string ${quote}${texts.id}`, () => new StringRest(texts, quote));
}

/** What is left of a JSON string, with its closing quote. */
class StringRest extends Term {
  constructor(
    private readonly texts: Term,
    private readonly quote: Quote,
  ) {
    super(false, texts.shortest + 1);
  }

  addSets(sets: Set<Term>): void {
    addEach(sets, `${this.quote}\\`);
    sets.add(CONTROL);
    this.texts.addSets(sets);
  }

  protected derive(character: number): Term {
    const { texts, quote } = this;
    if (character === quote.charCodeAt(0)) return texts.isNullable ? EMPTY : NOTHING;
    if (character <= CONTROLS[1]) return NOTHING;
    if (character !== BACKSLASH) return restOf(texts.after(character), quote);
    // Free text takes every escape that a model likes. Names and patterns take only the needed ones.
    const isFree = texts.after(NONCHARACTER).isLive();
    const short = SHORT_ESCAPES.filter((letter) => isFree || letter !== '/').map((letter) =>
      sequence(
        literal(letter),
        restOf(texts.afterText(JSON.parse(`"\\${letter}"`) as string), quote),
      ),
    );
    const ownQuote = sequence(literal(quote), restOf(texts.afterText(quote), quote));
    const hex = sequence(literal('u'), new HexEscape(texts, quote, isFree, ''));
    return either([...short, ownQuote, hex]);
  }

  protected override findText(): boolean {
    return this.texts.isLive();
  }
}

/** The rest of a \uXXXX escape, or of a surrogate pair of them. `digits` have been written so far. */
class HexEscape extends Term {
  constructor(
    private readonly texts: Term,
    private readonly quote: Quote,
    private readonly isFree: boolean,
    private readonly digits: string,
  ) {
    super(false, 2);
  }

  addSets(sets: Set<Term>): void {
    addEach(sets, '0123456789abcdefABCDEF');
  }

  protected derive(character: number): Term {
    const { texts, quote, isFree } = this;
    const digits = this.digits + String.fromCodePoint(character).toLowerCase();
    if (!/^[\da-f]+$/.test(digits)) return NOTHING;
    const next = new HexEscape(texts, quote, isFree, digits);
    if (!next.isLive()) return NOTHING;
    const [range] = next.ranges();
    if (range && range[0] === range[1]) return restOf(texts.after(range[0]), quote);
    return digits.length === 4 ? sequence(literal('\\u'), next) : next;
  }

  protected override findText(): boolean {
    const { texts } = this;
    return this.ranges().some((range) =>
      texts.alphabet.samplesIn(range).some((sample) => texts.after(sample).isLive()),
    );
  }

  /** The characters that the escape may still become. */
  private ranges(): Range[] {
    const span = (digits: string, [least, most]: Range): Range => [
      Math.max(least, parseInt(digits.padEnd(4, '0'), 16)),
      Math.min(most, parseInt(digits.padEnd(4, 'f'), 16)),
    ];
    const [first, second] = [this.digits.slice(0, 4), this.digits.slice(4)];
    const [high, low] = [span(first, [0xd800, 0xdbff]), span(second, [0xdc00, 0xdfff])];
    const paired = (end: 0 | 1): number =>
      0x10000 + (high[end] - 0xd800) * 0x400 + (low[end] - 0xdc00);
    const isPair = high[0] <= high[1] && low[0] <= low[1];
    const ranges: Range[] = this.isFree
      ? [span(first, [0, 0xd7ff]), span(first, [0xe000, 0xffff])]
      : [span(first, CONTROLS)];
    if (this.isFree && isPair) ranges.push([paired(0), paired(1)]);
    return ranges.filter(([least, most]) => least <= most);
  }
}

const LEAP_YEAR = '(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)';
const MONTH_AND_DAY =
  '((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)';
const DATE = `((?!0000)\\d{4}-${MONTH_AND_DAY}|${LEAP_YEAR}-02-29)`;
const CLOCK = '([01]\\d|2[0-3]):[0-5]\\d';
const TIME = `${CLOCK}:[0-5]\\d(\\.\\d+)?(Z|[+-]${CLOCK})`;
const HOURS = 'T(?=\\d)(\\d+H)?(\\d+M)?(\\d+(\\.\\d+)?S)?';
const LABEL = '[A-Za-z\\d]([A-Za-z\\d-]{0,61}[A-Za-z\\d])?';
const ATOM = "[\\w!#$%&'*+/=?^`{|}~-]+";
const OCTET = '(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)';
const IPV4 = `${OCTET}(\\.${OCTET}){3}`;
const HEX = '[\\dA-Fa-f]';
const IPV6 = ((): string => {
  const group = `${HEX}{1,4}`;
  // "::" stands for at least one of the eight groups, and an IPv4 address for the last two.
  const shortened = Array.from({ length: 8 }, (_, before) => {
    const head = Array.from({ length: before }, () => group).join(':');
    const tails = [
      ...(before < 7 ? [`(${group}:){0,${6 - before}}${group}`] : []),
      ...(before < 6 ? [`(${group}:){0,${5 - before}}${IPV4}`] : []),
    ];
    return `${head}::(${tails.join('|')})?`;
  });
  return `((${group}:){6}(${group}:${group}|${IPV4})|${shortened.join('|')})`;
})();
const inUri = (more: string): string => `([\\w.~!$&'()*+,;=${more}-]|%${HEX}{2})`;
const AUTHORITY = `//(${inUri(':')}*@)?(\\[${IPV6}\\]|${inUri('')}*)(:\\d*)?(/${inUri(':@/')}*)?`;
const QUERY = `(\\?${inUri(':@/?')}*)?(#${inUri(':@/?')}*)?`;
const PATH = `${inUri(':@')}${inUri(':@/')}*`;
const URI = `[A-Za-z][A-Za-z\\d+.-]*:(${AUTHORITY}|/|/?${PATH})${QUERY}`;
const POINTER = '(/([^~/]|~[01])*)*';
const VARIABLE = `(\\w|%${HEX}{2})+(:[1-9]\\d{0,3}|\\*)?`;

const FORMATS = new Map(
  Object.entries({
    date: DATE,
    time: TIME,
    'date-time': `${DATE}T${TIME}`,
    duration: `P(\\d+W|(\\d+Y(\\d+M)?(\\d+D)?|\\d+M(\\d+D)?|\\d+D)(${HOURS})?|${HOURS})`,
    email: `(?=[^@]{1,64}@)${ATOM}(\\.${ATOM})*@${LABEL}(\\.${LABEL})+`,
    hostname: `(?=.{1,253}$)${LABEL}(\\.${LABEL})*`,
    ipv4: IPV4,
    ipv6: IPV6,
    uuid: `${HEX}{8}(-${HEX}{4}){3}-${HEX}{12}`,
    uri: URI,
    'uri-reference': `${URI}|(${AUTHORITY}|/(${PATH})?|${inUri('@')}+(/${inUri(':@/')}*)?)?${QUERY}`,
    'uri-template': `([!#$&(-;=?-\\[\\]_a-z~]|%${HEX}{2}|\\{[+#./;?&]?${VARIABLE}(,${VARIABLE})*\\})*`,
    'json-pointer': POINTER,
    'relative-json-pointer': `(0|[1-9]\\d*)(#|${POINTER})`,
  }),
);

/** The texts that fit a schema's `format`. Undefined for a format that we don't enforce. */
export function textsOfFormat(format: string): Term | undefined {
  const pattern = FORMATS.get(format);
  return pattern === undefined ? undefined : wholeMatchOf(pattern);
}
