// Turns a call's arguments into JSON as they come. A grammar has held them to their notation
// (grammar/json/notations.ts), so nothing is checked here. Numbers are copied digit for digit.
import type { JsonSchema, Notation } from './grammar/format.ts';
import { ParameterTypes, patternOf, type ParameterType } from './parameter-types.ts';
import { TextReader, type Reading } from './text-reader.ts';

type Write = (json: string) => void;

/** Stands on both sides of a string, within which nothing is escaped. */
export const DELIMITER = '<|"|>';
export const XML = {
  beforeName: '<parameter=',
  afterName: '>\n',
  afterValue: '</parameter>\n',
  end: '</function>',
};
/**
 * A value ends at a closing tag that starts a line, as templates write it. Models sometimes leave out
 * the line break. Any other such tag is part of the value, which may itself be XML.
 */
export const XML_VALUE_ENDS = [
  '\n</parameter>',
  XML.afterValue + XML.beforeName,
  XML.afterValue + XML.end,
];

/** How much of a value's start is enough to tell whether it may be something other than a string. */
const TELLING = 64;
const PYTHON_WORDS = new Map(Object.entries({ True: 'true', False: 'false', None: 'null' }));

const escaped = (text: string): string => JSON.stringify(text).slice(1, -1);

export function readArguments(
  reader: TextReader,
  notation: Notation,
  schema: JsonSchema,
  write: Write,
): Reading {
  if (notation === 'xml') return readXml(reader, new ParameterTypes(schema), write);
  if (notation === 'python' || notation === 'delimited') return readLiteral(reader, write);
  return readJson(reader, write);
}

/** The value of a whole text in the notation `python` or `delimited`. */
export function parseLiteral(text: string): unknown {
  const reader = new TextReader();
  // A number ends only with the next character.
  reader.held = `${text} `;
  let json = '';
  readLiteral(reader, (piece) => (json += piece)).next();
  return JSON.parse(json);
}

/** Passes an object on exactly as it is written. */
function* readJson(reader: TextReader, write: Write): Reading {
  let [depth, isInString, isEscaped, isClosed] = [0, false, false, false];
  while (!isClosed) {
    yield* reader.peek();
    let length = 0;
    while (length < reader.held.length && !isClosed) {
      const character = reader.held.charAt(length++);
      if (isEscaped) isEscaped = false;
      else if (character === '"') isInString = !isInString;
      else if (isInString) isEscaped = character === '\\';
      else if (character === '{') depth += 1;
      else if (character === '}') isClosed = --depth === 0;
    }
    write(reader.take(length));
  }
}

/** One value like JSON's, in which keys may be bare, and strings and words may be spelled otherwise. */
function* readLiteral(reader: TextReader, write: Write): Reading {
  const brackets: string[] = [];
  let isKey = false;
  do {
    yield* reader.skip(/ /);
    const quote = yield* reader.takes([DELIMITER, '"', "'"]);
    if (quote !== undefined) {
      yield* readString(reader, quote, write);
      continue;
    }
    const sign = yield* reader.takes(Array.from('{([})],:='));
    if (sign === undefined) {
      const word = yield* reader.match(isKey ? /^[^:=]+(?=[:=])/ : /^[\w.+-]+(?=[^\w.+-])/);
      write(isKey ? JSON.stringify(word) : (PYTHON_WORDS.get(word) ?? word));
      continue;
    }
    if ('{(['.includes(sign)) brackets.push(sign);
    if ('})]'.includes(sign)) brackets.pop();
    isKey = '{(,'.includes(sign) && brackets.at(-1) !== '[';
    write({ '(': '{', ')': '}', ',': ', ', ':': ': ', '=': ': ' }[sign] ?? sign);
  } while (brackets.length > 0);
}

function* readString(reader: TextReader, quote: string, write: Write): Reading {
  const ends = quote === DELIMITER ? [quote] : [quote, '\\'];
  write('"');
  while ((yield* reader.until(ends, (text) => write(escaped(text)))) !== quote) {
    const escape = yield* reader.match(/^\\./);
    write(escape === "\\'" ? "'" : escape);
  }
  reader.take(quote.length);
  write('"');
}

function* readXml(reader: TextReader, types: ParameterTypes, write: Write): Reading {
  yield* reader.takes([XML.afterName]);
  write('{');
  for (let comma = ''; yield* reader.takes([XML.beforeName]); comma = ', ') {
    const name = (yield* reader.match(/^[^>]*>\n/)).slice(0, -XML.afterName.length);
    write(`${comma}${JSON.stringify(name)}: `);
    yield* readXmlValue(reader, types.of(name), write);
    yield* reader.takes([XML.afterValue, `\n${XML.afterValue}`]);
  }
  yield* reader.takes([XML.end]);
  write('}');
}

/** The text is held back only for as long as it may become something other than a string. */
function* readXmlValue(reader: TextReader, types: readonly ParameterType[], write: Write): Reading {
  const otherStart = new RegExp(`^(${patternOf(types, 'start')})$`);
  const value = { text: '', isString: false };
  yield* reader.until(XML_VALUE_ENDS, (piece) => {
    const wasString = value.isString;
    value.text += piece;
    value.isString ||= types.includes('string') && !otherStart.test(value.text.slice(0, TELLING));
    if (value.isString) write(wasString ? escaped(piece) : `"${escaped(value.text)}`);
  });
  write(value.isString ? '"' : wholeValueOf(value.text, types));
}

function wholeValueOf(text: string, types: readonly ParameterType[]): string {
  const json = PYTHON_WORDS.get(text) ?? text;
  const isOther = new RegExp(`^(${patternOf(types)})$`).test(text) && isJson(json);
  return isOther ? json : JSON.stringify(text);
}

function isJson(text: string): boolean {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
