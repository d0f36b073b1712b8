import { Ajv2020 } from 'ajv/dist/2020.js';
import { withClosedEscapes } from './classes.ts';
import { LONGEST_COUNTED_STRING, type JsonSchema } from './format.ts';

/** Keywords that the library passes over in silence. */
const UNENFORCED = [
  'multipleOf',
  'not',
  'if',
  'uniqueItems',
  'contains',
  'dependencies',
  'dependentRequired',
  'dependentSchemas',
];

const HOLD_SCHEMAS = [
  'items',
  'prefixItems',
  'additionalProperties',
  'propertyNames',
  'anyOf',
  'oneOf',
  'allOf',
];
const NAME_SCHEMAS = ['properties', 'patternProperties', '$defs', 'definitions'];

/** The schema as the library should get it. Unless it `isLoose`, what can't be enforced is refused. */
export function forGrammar(schema: unknown, isLoose: boolean): unknown {
  const inner = (value: unknown): unknown => forGrammar(value, isLoose);
  if (Array.isArray(schema)) return schema.map(inner);
  if (!(schema instanceof Object)) return schema;
  const entries = Object.entries(schema).flatMap(([keyword, value]: [string, unknown]) => {
    const isConjunction = keyword === 'allOf' && Array.isArray(value) && value.length > 1;
    if (isConjunction || UNENFORCED.includes(keyword)) {
      if (isLoose || value === false) return [];
      throw new Error(
        `"${keyword}"${isConjunction ? ' with several schemas' : ''} can't be enforced`,
      );
    }
    if (/^(min|max)Length$/.test(keyword) && Number(value) > LONGEST_COUNTED_STRING) return [];
    if (keyword === 'pattern') return [[keyword, withClosedEscapes(String(value))]];
    if (HOLD_SCHEMAS.includes(keyword)) return [[keyword, inner(value)]];
    if (!NAME_SCHEMAS.includes(keyword) || !(value instanceof Object)) return [[keyword, value]];
    const named = Object.entries(value).map(([name, each]) => [name, inner(each)] as const);
    return [[keyword, Object.fromEntries(named)]];
  });
  return Object.fromEntries(entries);
}

/** Patterns count code points, as the grammar does, unless they have escapes that this forbids. */
function compilePattern(pattern: string): RegExp {
  try {
    return new RegExp(pattern, 'su');
  } catch {
    return new RegExp(pattern, 's');
  }
}

/** A function that tells how a text breaks the schema, if it does. Throws if this is no schema. */
export function validatorOf(schema: JsonSchema): (text: string) => string | null {
  const regExp = Object.assign(compilePattern, { code: 'compilePattern' });
  const ajv = new Ajv2020({
    strict: false,
    validateFormats: false,
    logger: false,
    code: { regExp },
  });
  // Clients name older drafts, whose keywords mean the same here.
  const validate = ajv.compile({ ...schema, $schema: undefined });
  return (text) => {
    try {
      return validate(JSON.parse(text))
        ? null
        : ajv.errorsText(validate.errors, { dataVar: 'value' });
    } catch {
      return 'it is no JSON';
    }
  };
}
