// A call's arguments as XML: a tag for each parameter, which holds a string as it is, and any other value as JSON.
import { XML, XML_VALUE_ENDS } from '../../call-arguments.ts';
import { patternOf, type ParameterType } from '../../parameter-types.ts';
import { wholeMatchOf } from '../regex.ts';
import {
  ANY_TEXT,
  both,
  either,
  EMPTY,
  literal,
  not,
  NOTHING,
  optional,
  sequence,
  textWithout,
  type Term,
} from '../terms.ts';
import { eitherWord, type Layout } from './notations.ts';
import { all, any, isOfType, textsOf, type Rule, type Type } from './rules.ts';
import { mayHave } from './shapes.ts';

export function xmlLayout(): Layout {
  const [start, name] = [literal(XML.beforeName), wholeMatchOf('[^>\\n]+')];
  return {
    ...{ open: literal(XML.afterName), close: literal(XML.end) },
    ...{ comma: EMPTY, colon: literal(XML.afterName), isOrdered: false },
    key: (names) => sequence(start, both([names, name])),
    nameOf: (key) => key.slice(XML.beforeName.length),
  };
}

function jsonTypesOf(type: ParameterType): Type[] {
  if (type === 'boolean') return ['true', 'false'];
  return type === 'string' ? [] : [type === 'integer' ? 'number' : type];
}

/** A parameter's value with its closing tag. `types` are those that the parser will read it as. */
export function xmlValueOf(
  rule: Rule,
  types: readonly ParameterType[],
  isLoose: boolean,
  jsonOf: (rule: Rule) => Term,
): Term {
  const others = all([rule, any(types.flatMap(jsonTypesOf).map(isOfType))]);
  const words = (['null', 'true', 'false'] as const).filter((word) => mayHave(others, word));
  const lineBreak = literal('\n');
  const typed = sequence(either([jsonOf(others), ...words.map(eitherWord)]), optional(lineBreak));
  // A string that would be read as another type might break that type's rules. In a loose tool it may
  // still start with a bracket: it is then read as an array or object only if it is all JSON.
  const rivals = types.filter((type) => !isLoose || (type !== 'array' && type !== 'object'));
  const strings = types.includes('string')
    ? both([textsOf(rule), textWithout(XML_VALUE_ENDS), not(wholeMatchOf(patternOf(rivals)))])
    : NOTHING;
  const unbroken = both([strings, not(sequence(ANY_TEXT, lineBreak))]);
  return sequence(either([typed, sequence(strings, lineBreak), unbroken]), literal(XML.afterValue));
}
