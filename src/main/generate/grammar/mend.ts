import type { Grammar } from '@mlc-ai/web-xgrammar';
import { ESCAPED_IN_JSON, spellClasses, withClosedEscapes } from './classes.ts';
import type { Format, JsonSchema } from './format.ts';
import { forGrammar, validatorOf } from './json-schema.ts';
import { xgrammar } from './xgrammar.ts';

/** In the bounds of a number, the library writes the decimal point as "any character". */
const DECIMAL_POINT = /(?<=\d" )\[\\0-\\U0010ffff\](?= "\d)/g;

async function printed(pending: Promise<Grammar>): Promise<string> {
  const grammar = await pending;
  const ebnf = grammar.toString();
  grammar.dispose();
  return ebnf;
}

async function ebnfOfSchema(schema: JsonSchema, isLoose: boolean): Promise<string> {
  if (!isLoose) validatorOf(schema);
  const source = JSON.stringify(forGrammar(schema, isLoose));
  // On one line, with fixed spaces: given the choice, a small model writes white space for ever.
  const ebnf = await printed(xgrammar.Grammar.fromJSONSchema(source, false, -1));
  return (
    ebnf
      .replace(DECIMAL_POINT, '"."')
      .split('\n')
      // The library's own rules are right. Those for lengths and patterns let in what needs an escape.
      .map((rule) => (rule.startsWith('basic_') ? rule : spellClasses(rule, ESCAPED_IN_JSON)))
      .join('\n')
  );
}

/** The same format, with each schema, pattern and grammar as EBNF that the library gets right. */
export async function mend(format: Format): Promise<Format> {
  const inTurn = async <Kind extends Format>(formats: Kind[]): Promise<Kind[]> => {
    const mended: Format[] = [];
    for (const each of formats) mended.push(await mend(each));
    return mended as Kind[];
  };
  switch (format.type) {
    case 'json_schema': {
      const isLoose = format.is_loose === true;
      const grammar = await ebnfOfSchema(format.json_schema, isLoose).catch((error: unknown) => {
        if (!isLoose) throw error;
        return ebnfOfSchema({ type: 'object' }, isLoose);
      });
      return { type: 'grammar', grammar };
    }
    case 'regex':
    case 'grammar': {
      const source =
        format.type === 'regex'
          ? { ...format, pattern: withClosedEscapes(format.pattern) }
          : format;
      const ebnf = await printed(xgrammar.Grammar.fromStructuralTag({ format: source }));
      return { type: 'grammar', grammar: spellClasses(ebnf) };
    }
    case 'sequence':
    case 'or':
      return { ...format, elements: await inTurn(format.elements) };
    case 'tag':
      return { ...format, content: await mend(format.content) };
    case 'triggered_tags':
    case 'tags_with_separator':
      return { ...format, tags: await inTurn(format.tags) };
    case 'any_text':
    case 'const_string':
      return format;
  }
}
