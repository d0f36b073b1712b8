// Where a call's values have no quotes, as in XML, only the tool's schema tells the number 12 from the
// string "12". The grammar and the parser both ask here, so what the one allows, the other reads as meant.
import type { JsonSchema } from './grammar/format.ts';

/** For each type but the string, a pattern for its texts, and one for their starts. Templates print Python's words. */
const TEXTS = {
  null: ['null|None', 'n(ul?l?)?|N(on?e?)?'],
  boolean: ['[Tt]rue|[Ff]alse', '[Tt](ru?e?)?|[Ff](al?s?e?)?'],
  integer: ['0|-?[1-9][0-9]*', '[0-9-]+'],
  number: ['-?(0|[1-9][0-9]*)([.][0-9]+)?([eE][+-]?[0-9]+)?', '[0-9eE.+-]+'],
  array: ['\\[[\\s\\S]*', '\\[[\\s\\S]*'],
  object: ['\\{[\\s\\S]*', '\\{[\\s\\S]*'],
} as const;

export type ParameterType = keyof typeof TEXTS | 'string';
type Types = readonly ParameterType[];

const ALL_TYPES = ['string', ...Object.keys(TEXTS)] as Types;

const isSchema = (value: unknown): value is JsonSchema =>
  value instanceof Object && !Array.isArray(value);
const listIn = (value: unknown): unknown[] => (Array.isArray(value) ? value : []);

/** A pattern for the texts that are taken for a value of these types, and not for a string. */
export function patternOf(types: Types, part: 'whole' | 'start' = 'whole'): string {
  const index = part === 'whole' ? 0 : 1;
  const patterns = types.flatMap((type) => (type === 'string' ? [] : TEXTS[type][index]));
  return patterns.join('|') || '[^\\s\\S]';
}

function typeOfValue(value: unknown): unknown {
  if (Number.isInteger(value)) return 'integer';
  if (Array.isArray(value)) return 'array';
  return value === null ? 'null' : typeof value;
}

/** Every integer is a number too. */
function typesNamed(names: readonly unknown[]): Types {
  return ALL_TYPES.filter(
    (type) => names.includes(type) || (type === 'integer' && names.includes('number')),
  );
}

/** The types that a tool's parameters may have, as far as its schema says so plainly. */
export class ParameterTypes {
  private readonly known = new Map<unknown, Types>();
  /** The schema, and those that it is composed of. */
  private readonly parts: JsonSchema[];

  constructor(private readonly root: JsonSchema) {
    const parts = new Set([root]);
    for (const part of parts) {
      const inner = [part.allOf, part.anyOf, part.oneOf, part.then, part.else, this.targetOf(part)];
      for (const one of inner.flat()) if (isSchema(one)) parts.add(one);
    }
    this.parts = [...parts];
  }

  /** Without a name, those of the parameters that the schema doesn't list. */
  of(name?: string): Types {
    const listed = this.parts.flatMap(({ properties }) =>
      name !== undefined && isSchema(properties) && Object.hasOwn(properties, name)
        ? [properties[name]]
        : [],
    );
    const others = this.parts.flatMap(({ additionalProperties, patternProperties }) =>
      [
        additionalProperties,
        ...Object.values<unknown>({ ...(patternProperties as object) }),
      ].filter(isSchema),
    );
    const schemas = listed.length > 0 ? listed : others;
    // A part that only adds a bound to a parameter says nothing of its type.
    const told = schemas.map((one) => this.typesIn(one)).filter((types) => types !== ALL_TYPES);
    return told.length > 0 ? typesNamed(told.flat()) : ALL_TYPES;
  }

  private typesIn(schema: unknown): Types {
    if (!isSchema(schema)) return ALL_TYPES;
    const known = this.known.get(schema);
    if (known) return known;
    // This ends references that lead in a circle.
    this.known.set(schema, ALL_TYPES);
    const { type, properties, items, allOf, anyOf, oneOf, nullable } = schema;
    const inAny = (list: unknown): Types =>
      typesNamed(listIn(list).flatMap((one) => this.typesIn(one)));
    const demands = [
      typesNamed([type].flat()),
      typesNamed(('const' in schema ? [schema.const] : listIn(schema.enum)).map(typeOfValue)),
      ...[this.targetOf(schema), ...listIn(allOf)].map((one) => this.typesIn(one)),
      ...[anyOf, oneOf].map(inAny),
    ];
    const hinted = typesNamed([properties && 'object', items && 'array']);
    // A demand that would leave no type is passed over, as in a tool that is not strict.
    const narrowed = (types: Types, demand: Types): Types => {
      const left = types.filter((one) => demand.includes(one));
      return left.length === 0 || left.length === types.length ? types : left;
    };
    const demanded = demands.reduce(narrowed, ALL_TYPES);
    const types = demanded === ALL_TYPES ? narrowed(demanded, hinted) : demanded;
    this.known.set(schema, nullable === true ? typesNamed([...types, 'null']) : types);
    return this.typesIn(schema);
  }

  private targetOf({ $ref: path }: JsonSchema): unknown {
    if (typeof path !== 'string' || !path.startsWith('#')) return undefined;
    const steps = path.split('/').slice(1);
    return steps.reduce<unknown>(
      (value, step) =>
        value instanceof Object
          ? (value as JsonSchema)[step.replaceAll('~1', '/').replaceAll('~0', '~')]
          : undefined,
      this.root,
    );
  }
}
