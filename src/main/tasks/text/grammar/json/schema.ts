// Reads JSON Schema, from draft 4 to 2020-12 and with OpenAPI's `nullable`.
import { z } from 'zod';
import { messageOf } from '../../../../../shared/errors.ts';
import type { JsonSchema } from '../format.ts';
import { searchOf } from '../regex.ts';
import { ANY_CHARACTER, ANY_TEXT, both, repeat } from '../terms.ts';
import {
  all,
  ALWAYS,
  any,
  beyond,
  equals,
  exactlyOne,
  fact,
  isNamed,
  isOfType,
  negation,
  NEVER,
  reference,
  UNKNOWN,
  type Rule,
} from './rules.ts';
import { isEmpty } from './shapes.ts';
import { textsOfFormat } from './strings.ts';

/** `loose` ignores keywords that can't be enforced. `plain` also ignores those that match `NOT_PLAIN`. */
type Reading = 'strict' | 'loose' | 'plain';

/** Keywords that can multiply a schema's cases, or rule them all out. */
const NOT_PLAIN = /^(not|if|depend|(max|min)[A-Zi]|exclusive|contains|uniqueItems|multipleOf)/;
/** These keywords hold no schema, so whether they contradict each other is known as soon as they are read. */
const DIRECT = /^(type|const|enum|format|pattern|multipleOf|(max|min|exclusive).*)$/;
/** With these keywords, the value decides what counts as "unevaluated", so that can't be enforced. */
const CONDITIONAL = ['anyOf', 'oneOf', 'if', 'dependentSchemas', 'contains'];

const count = z.number().nonnegative().multipleOf(1);
const names = z.array(z.string());
const list = z.array(z.unknown());
const map = z.custom<JsonSchema>(isObject, 'expected an object');
const typeName = z.enum(['null', 'boolean', 'integer', 'number', 'string', 'array', 'object']);

function isObject(value: unknown): value is JsonSchema {
  return value instanceof Object && !Array.isArray(value);
}

/** An error that already says where in the schema it is. */
class SchemaError extends Error {}

export class SchemaReader {
  readonly root: Rule;
  private readonly rules = new Map<unknown, Rule>();
  /** The schemas that references lead to, each with its one reference. */
  private readonly references = new Map<unknown, Rule>();
  /** For each schema, the one that its "#" means: the nearest around it with an `$id`. */
  private readonly bases = new Map<unknown, JsonSchema>();

  constructor(
    private readonly document: JsonSchema,
    private readonly reading: Reading,
  ) {
    this.index(document, document);
    this.root = this.read(document, '#');
    for (const rule of this.references.values()) if (rule.kind === 'reference') rule.target();
  }

  private index(value: unknown, base: JsonSchema): void {
    if (!(value instanceof Object)) return;
    const isResource = isObject(value) && typeof value.$id === 'string' && /^[^#]/.test(value.$id);
    this.bases.set(value, isResource ? value : base);
    for (const inner of Object.values(value)) this.index(inner, isResource ? value : base);
  }

  private read(schema: unknown, path: string): Rule {
    if (typeof schema === 'boolean') return schema ? ALWAYS : NEVER;
    if (!isObject(schema)) return this.fail(`the schema is invalid: ${path} is no schema`);
    const known = this.rules.get(schema);
    if (known) return known;
    // Properties come first, so that they are written in their own order and not in that of `required`.
    const rank = (keyword: string): number =>
      /^(type|\$ref|allOf|properties)$/.test(keyword) ? 0 : 1;
    const direct: Rule[] = [];
    const unlessContrary = (rule: Rule): Rule => {
      if (isEmpty(all([...direct, rule]))) return UNKNOWN;
      direct.push(rule);
      return rule;
    };
    const parts = Object.keys(schema)
      .filter((keyword) => schema[keyword] !== null || keyword === 'const')
      .sort((a, b) => rank(a) - rank(b))
      .map((keyword) => {
        if (this.reading === 'plain' && NOT_PLAIN.test(keyword)) return UNKNOWN;
        try {
          const rule = this.keyword(schema, keyword, `${path}/${keyword}`);
          return this.reading !== 'strict' && DIRECT.test(keyword) ? unlessContrary(rule) : rule;
        } catch (error) {
          if (error instanceof SchemaError) throw error;
          return this.fail(
            error instanceof z.ZodError
              ? `the schema is invalid at ${path}/${keyword}: ${error.issues[0]?.message}`
              : `at ${path}/${keyword}, ${messageOf(error)}`,
          );
        }
      });
    // OpenAPI's `nullable` doesn't add null to the values that a schema spells out.
    const values: unknown = schema.enum ?? [schema.const ?? null];
    const isNullable = schema.nullable === true && Array.isArray(values) && values.includes(null);
    const rule = any([all(parts), isNullable ? isOfType('null') : NEVER]);
    this.rules.set(schema, rule);
    return rule;
  }

  private fail(message: string): Rule {
    if (this.reading === 'strict') throw new SchemaError(message);
    return UNKNOWN;
  }

  private keyword(schema: JsonSchema, keyword: string, path: string): Rule {
    const value = schema[keyword];
    const inner = (): Rule => this.read(value, path);
    const each = (): Rule[] =>
      list.parse(value).map((one, index) => this.read(one, `${path}/${index}`));
    const sibling = (name: string): Rule =>
      this.read(schema[name] ?? true, path.replace(/[^/]*$/, name));
    switch (keyword) {
      case 'type':
        return any(z.array(typeName).parse([value].flat()).map(ruleOfType));
      case 'const':
        return ruleOfValue(value);
      case 'enum':
        return any(list.parse(value).map(ruleOfValue));
      case '$ref':
        return this.follow(schema);
      case '$dynamicRef':
      case '$recursiveRef':
        throw new Error(`"${keyword}" can't be enforced`);
      case 'allOf':
        return all(each());
      case 'anyOf':
        return any(each());
      case 'oneOf':
        return this.reading === 'plain' ? any(each()) : exactlyOne(each());
      case 'not':
        return negation(inner());
      case 'if':
        return any([all([inner(), sibling('then')]), all([negation(inner()), sibling('else')])]);
      case 'prefixItems':
      case 'items':
        if (keyword === 'prefixItems' || Array.isArray(value))
          return all(each().map((rule, index) => fact('array', { kind: 'item', index, rule })));
        return fact('array', { kind: 'items', from: lengthOf(schema.prefixItems), rule: inner() });
      case 'additionalItems':
        if (!Array.isArray(schema.items)) return ALWAYS;
        return fact('array', { kind: 'items', from: schema.items.length, rule: inner() });
      case 'unevaluatedItems': {
        const parts = this.partsOf(schema, keyword);
        const takesAll = (part: JsonSchema): boolean =>
          (Array.isArray(part.items) ? part.additionalItems : part.items) !== undefined ||
          (part !== schema && keyword in part);
        if (parts.some(takesAll)) return ALWAYS;
        const from = Math.max(...parts.map((part) => lengthOf(part.prefixItems ?? part.items)));
        return fact('array', { kind: 'items', from, rule: inner() });
      }
      case 'contains': {
        const least = count.parse(schema.minContains ?? 1);
        const most = count.nullish().parse(schema.maxContains) ?? Infinity;
        return fact('array', { kind: 'contains', from: 0, rule: inner(), least, most });
      }
      case 'properties':
      case 'patternProperties':
        return all(
          Object.entries(map.parse(value)).flatMap(([name, one], index) => {
            const rule = this.read(one, `${path}/${name}`);
            if (keyword === 'properties') {
              const lists = index === 0 ? fact('object', { kind: 'lists', names: NEVER }) : ALWAYS;
              return [fact('object', { kind: 'property', name, rule }), lists];
            }
            const names = fact('string', searchOf(name));
            return [
              fact('object', { kind: 'members', names, rule }),
              fact('object', { kind: 'lists', names }),
            ];
          }),
        );
      case 'additionalProperties':
        return otherMembers([schema], inner());
      case 'unevaluatedProperties': {
        const parts = this.partsOf(schema, keyword);
        const takesAll = (part: JsonSchema): boolean =>
          'additionalProperties' in part || (part !== schema && keyword in part);
        return parts.some(takesAll) ? ALWAYS : otherMembers(parts, inner());
      }
      case 'required': {
        const isClosed = schema.additionalProperties === false && !schema.patternProperties;
        if (this.reading === 'strict' || !isClosed) return requires(value);
        // A name that is both demanded and barred would leave no object that fits.
        const listed = Object.keys(schema.properties ?? {});
        return requires(names.parse(value).filter((name) => listed.includes(name)));
      }
      case 'propertyNames':
        return fact('object', { kind: 'members', names: negation(inner()), rule: NEVER });
      case 'dependencies':
      case 'dependentRequired':
      case 'dependentSchemas':
        return all(
          Object.entries(map.parse(value)).map(([name, one]) => {
            const then = Array.isArray(one) ? requires(one) : this.read(one, `${path}/${name}`);
            const isAbsent = fact('object', { kind: 'property', name, rule: NEVER });
            return any([isAbsent, all([isOfType('object'), requires([name]), then])]);
          }),
        );
      default:
        return ruleOfAssertion(schema, keyword);
    }
  }

  private follow(schema: JsonSchema): Rule {
    const target = this.find(schema);
    const path = z.string().parse(schema.$ref);
    if (target === undefined) throw new Error(`"${path}" is not within the schema`);
    const reached = new Set<unknown>([target]);
    for (const one of reached) {
      if (one === schema) throw new Error(`"${path}" leads back to itself`);
      if (!isObject(one)) continue;
      const dependent = [one.dependentSchemas, one.dependencies].filter(isObject);
      const direct = [one.allOf, one.anyOf, one.oneOf, one.not, one.if, one.then, one.else];
      for (const next of [...direct.flat(), ...dependent.flatMap((map) => Object.values(map))])
        reached.add(next);
      reached.add(this.find(one));
    }
    const rule = this.references.get(target) ?? reference(() => this.read(target, path));
    this.references.set(target, rule);
    return rule;
  }

  /** What a schema's `$ref` points to. */
  private find(schema: JsonSchema): unknown {
    if (typeof schema.$ref !== 'string') return undefined;
    const [address = '', fragment = ''] = schema.$ref.split('#');
    const schemas = (): JsonSchema[] => [...this.bases.keys()].filter(isObject);
    const idOf = ({ $id, id }: JsonSchema): unknown => $id ?? id;
    const hasAddress = (one: JsonSchema): boolean =>
      `/${String(idOf(one))}`.replace(/#$/, '').endsWith(`/${address}`);
    const [base, rival] = address ? schemas().filter(hasAddress) : [this.bases.get(schema)];
    if (rival) throw new Error(`several schemas have the id "${address}"`);
    if (/^[^/]/.test(fragment)) {
      return schemas().find(
        (one) =>
          this.bases.get(one) === base &&
          (one.$anchor === fragment || idOf(one) === `#${fragment}`),
      );
    }
    const steps = fragment
      .replace(/(%[\da-f]{2})+/gi, decodeURIComponent)
      .split('/')
      .slice(1)
      .map((step) => step.replaceAll('~1', '/').replaceAll('~0', '~'));
    const within = (start: unknown): unknown =>
      steps.reduce(
        (value, step) =>
          value instanceof Object && Object.hasOwn(value, step)
            ? (value as JsonSchema)[step]
            : undefined,
        start,
      );
    // Generators give definitions an `$id` and still point from the top.
    return within(base) ?? (address ? undefined : within(this.document));
  }

  /** A schema and those that always apply with it. */
  private partsOf(schema: JsonSchema, keyword: string): JsonSchema[] {
    const parts = new Set([schema]);
    for (const part of parts) {
      const conditional = CONDITIONAL.find((name) => name in part);
      if (conditional) throw new Error(`"${keyword}" with "${conditional}" can't be enforced`);
      for (const next of [part.allOf, this.find(part)].flat()) if (isObject(next)) parts.add(next);
    }
    return [...parts];
  }
}

/** A keyword that holds no schema. */
function ruleOfAssertion(schema: JsonSchema, keyword: string): Rule {
  const value = schema[keyword];
  const counts = (): { least: number; most: number } =>
    keyword.startsWith('min')
      ? { least: count.parse(value), most: Infinity }
      : { least: 0, most: count.parse(value) };
  switch (keyword) {
    case 'minimum':
    case 'maximum': {
      const [bound, isLeast] = [z.number().parse(value), keyword === 'minimum'];
      const isExclusive = schema[isLeast ? 'exclusiveMinimum' : 'exclusiveMaximum'] === true;
      if (isExclusive || mayBeRounded(bound)) return beyond(bound, isLeast ? 1 : -1);
      return fact('number', { kind: isLeast ? 'least' : 'most', bound });
    }
    case 'exclusiveMinimum':
    case 'exclusiveMaximum':
      if (typeof value === 'boolean') return ALWAYS;
      return beyond(z.number().parse(value), keyword === 'exclusiveMinimum' ? 1 : -1);
    case 'multipleOf':
      return fact('number', { kind: 'multiple', of: z.number().positive().parse(value) });
    case 'minLength':
    case 'maxLength':
      return fact('string', repeat(ANY_CHARACTER, counts().least, counts().most));
    case 'pattern':
      return fact('string', searchOf(z.string().parse(value)));
    case 'format': {
      const texts = textsOfFormat(z.string().parse(value));
      // A format only advises, so it gives way to listed values, and to a pattern that contradicts it.
      if (!texts || (schema.enum ?? schema.const)) return ALWAYS;
      const pattern = typeof schema.pattern === 'string' ? searchOf(schema.pattern) : ANY_TEXT;
      return both([texts, pattern]).isLive() ? fact('string', texts) : ALWAYS;
    }
    case 'minItems':
    case 'maxItems':
      return fact('array', { kind: 'count', ...counts() });
    case 'uniqueItems':
      return z.boolean().parse(value) ? fact('array', { kind: 'unique' }) : ALWAYS;
    case 'minProperties':
    case 'maxProperties':
      return fact('object', { kind: 'count', ...counts() });
    default:
      return ALWAYS;
  }
}

function ruleOfType(name: z.infer<typeof typeName>): Rule {
  if (name === 'boolean') return any([isOfType('true'), isOfType('false')]);
  if (name !== 'integer') return isOfType(name);
  return all([isOfType('number'), fact('number', { kind: 'multiple', of: 1 })]);
}

/** Whether reading the request as JSON may have changed a number's last digits. */
function mayBeRounded(value: number): boolean {
  return Math.abs(value) > Number.MAX_SAFE_INTEGER;
}

function ruleOfValue(value: unknown): Rule {
  JSON.stringify(value, (_, inner: unknown) => {
    if (typeof inner !== 'number' || !mayBeRounded(inner)) return inner;
    throw new Error(`a number beyond ±${Number.MAX_SAFE_INTEGER} can't be enforced exactly`);
  });
  return equals(value);
}

function requires(value: unknown): Rule {
  return all(names.parse(value).map((name) => fact('object', { kind: 'required', name })));
}

function lengthOf(value: unknown): number {
  return Array.isArray(value) ? value.length : 0;
}

/** The rule for the properties that none of these schemas lists. */
function otherMembers(schemas: readonly JsonSchema[], rule: Rule): Rule {
  const listed = schemas.flatMap(({ properties, patternProperties }) => [
    isNamed(Object.keys(properties ?? {})),
    ...Object.keys(patternProperties ?? {}).map((pattern) => fact('string', searchOf(pattern))),
  ]);
  return all([
    fact('object', { kind: 'members', names: negation(any(listed)), rule }),
    fact('object', { kind: 'open' }),
  ]);
}
