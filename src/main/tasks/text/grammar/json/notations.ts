// The ways to spell a JSON value. Many models write a call's arguments in a notation of their own,
// which call-arguments.ts turns into JSON.
import { DELIMITER, parseLiteral } from '../../call-arguments.ts';
import type { Notation } from '../format.ts';
import { wholeMatchOf } from '../regex.ts';
import { both, either, literal, optional, sequence, textWithout, type Term } from '../terms.ts';
import { quoted } from './strings.ts';

export type Word = 'null' | 'true' | 'false';

/** How an object's properties are written. */
export interface Layout {
  readonly open: Term;
  readonly close: Term;
  readonly comma: Term;
  readonly colon: Term;
  readonly key: (names: Term) => Term;
  /** The name that a key spells. */
  readonly nameOf: (key: string) => string;
  /** Whether properties must keep the schema's order. */
  readonly isOrdered: boolean;
}

export interface Spelling extends Layout {
  readonly id: string;
  readonly string: (texts: Term) => Term;
  readonly word: (word: Word) => Term;
  readonly parse: (text: string) => unknown;
}

/** Templates print `True` and `None` where they have no word of their own, and models learn that. */
export function eitherWord(word: Word): Term {
  return either([word, { null: 'None', true: 'True', false: 'False' }[word]].map(literal));
}

const spaced = (sign: string): Term => sequence(literal(sign), optional(literal(' ')));
const pythonString = (texts: Term): Term => either([quoted(texts), quoted(texts, "'")]);
const delimited = (texts: Term): Term =>
  sequence(literal(DELIMITER), both([texts, textWithout([DELIMITER])]), literal(DELIMITER));

/** Keys without quotes. A name that would be misread so needs them all the same. */
function bareKeys(string: Spelling['string']): Pick<Layout, 'key' | 'nameOf'> {
  const bare = wholeMatchOf(`[^\\s<"'{}()\\[\\],:=][^\\n{}(),:=]*`);
  return {
    key: (names) => either([both([names, bare]), string(names)]),
    nameOf: (key) => (/^[<"']/.test(key) ? (parseLiteral(key) as string) : key),
  };
}

/** How values are spelled in a notation, and how the outermost object is laid out. */
export function spellingOf(notation: Notation): { values: Spelling; outermost: Layout } {
  const json: Spelling = {
    id: 'json',
    ...{ open: literal('{'), close: literal('}'), comma: literal(', '), colon: literal(': ') },
    ...{ key: quoted, string: quoted, word: literal, isOrdered: true },
    nameOf: (key) => JSON.parse(key) as string,
    parse: (text) => JSON.parse(text) as unknown,
  };
  if (notation === 'json') return { values: json, outermost: json };
  const compact = { ...json, id: 'compact', comma: spaced(','), colon: spaced(':') };
  // Templates that sort a call's keys teach another order than the schema's.
  const own = { ...compact, id: notation, isOrdered: false, word: eitherWord, parse: parseLiteral };
  if (notation === 'delimited') {
    const values = { ...own, string: delimited, ...bareKeys(delimited) };
    return { values, outermost: values };
  }
  if (notation === 'python') {
    const keywords = bareKeys(pythonString);
    const values = { ...own, string: pythonString, key: pythonString, nameOf: keywords.nameOf };
    const signs = { open: literal('('), close: literal(')'), colon: literal('=') };
    return { values, outermost: { ...values, ...keywords, ...signs } };
  }
  return { values: compact, outermost: compact };
}
