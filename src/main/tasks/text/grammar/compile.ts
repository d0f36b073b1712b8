import { grammarOf } from './ebnf.ts';
import type { Format } from './format.ts';
import { jsonOf } from './json/values.ts';
import { wholeMatchOf } from './regex.ts';
import {
  either,
  literal,
  optional,
  repeat,
  sequence,
  sequenceOf,
  textWithout,
  type Term,
} from './terms.ts';

/** The term for all texts that fit a format. Throws if none fits, or if a rule can't be enforced. */
export function compile(format: Format): Term {
  const term = termOf(format, '');
  if (!term.isLive()) throw new Error('no text fits it');
  return term;
}

/** Free text stops at `end`, which closes the tag around it. */
function termOf(format: Format, end: string): Term {
  const inner = (each: Format): Term => termOf(each, end);
  switch (format.type) {
    case 'any_text':
      return textWithout([end, ...(format.excludes ?? [])]);
    case 'const_string':
      return literal(format.value);
    case 'regex':
      return wholeMatchOf(format.pattern);
    case 'grammar':
      return grammarOf(format.grammar);
    case 'json_schema':
      return jsonOf(format.json_schema, format.is_loose === true, format.notation);
    case 'sequence':
      return sequenceOf(format.elements.map(inner));
    case 'or':
      return either(format.elements.map(inner));
    case 'tag': {
      const content = termOf(format.content, format.end);
      return sequence(literal(format.begin), content, literal(format.end));
    }
    case 'triggered_tags': {
      const { tags, triggers, at_least_one: startsWithTag } = format;
      const stray = tags.find(({ begin }) => !triggers.some((start) => begin.startsWith(start)));
      if (stray) throw new Error(`the tag "${stray.begin}" starts with none of the triggers`);
      const [tag, free] = [either(tags.map(inner)), textWithout([...triggers, end])];
      if (format.stop_after_first) return startsWithTag ? tag : sequence(free, optional(tag));
      const rounds = repeat(sequence(tag, free), startsWithTag ? 1 : 0, Infinity);
      return startsWithTag ? rounds : sequence(free, rounds);
    }
    case 'tags_with_separator': {
      const tag = either(format.tags.map(inner));
      const { separator } = format;
      const between = typeof separator === 'string' ? literal(separator) : inner(separator);
      const further = sequence(between, tag);
      const list = sequence(tag, repeat(further, 0, format.stop_after_first ? 0 : Infinity));
      return format.at_least_one ? list : optional(list);
    }
  }
}
