// What a JSON schema demands, free of its draft's spelling: logic over simple facts.
import { ANY_TEXT, both, either, literal, not, NOTHING, share, type Term } from '../terms.ts';
import { nextDouble } from './numbers.ts';

export const TYPES = ['null', 'true', 'false', 'number', 'string', 'array', 'object'] as const;
export type Type = (typeof TYPES)[number];

/** Counts and places are inclusive. */
export interface Count {
  readonly least: number;
  readonly most: number;
}

/** The items from a place on that fit a rule number so many. */
export interface Contains extends Count {
  readonly from: number;
  readonly rule: Rule;
}

/** The properties whose names fit one rule, and the rule for their values. */
export interface Members {
  readonly names: Rule;
  readonly rule: Rule;
}

/** Facts about values of one type. Values of other types fit them. */
export interface Facts {
  null: never;
  true: never;
  false: never;
  number: { kind: 'least' | 'most'; bound: number } | { kind: 'multiple'; of: number };
  string: Term;
  array:
    | ({ kind: 'count' } & Count)
    | { kind: 'item'; index: number; rule: Rule }
    | { kind: 'items'; from: number; rule: Rule }
    | ({ kind: 'contains' } & Contains)
    | { kind: 'unique' };
  object:
    | ({ kind: 'count' } & Count)
    | { kind: 'property'; name: string; rule: Rule }
    | ({ kind: 'members' } & Members)
    | { kind: 'required'; name: string }
    // These two always hold. They tell whether the schema's author expects further names.
    | { kind: 'lists'; names: Rule }
    | { kind: 'open' };
}

type Demand =
  | { kind: 'all' | 'any'; rules: readonly Rule[] }
  | { kind: 'not'; rule: Rule }
  | { kind: 'reference'; target: () => Rule }
  | { kind: 'type'; type: Type }
  | { kind: 'fact'; type: Type; fact: Facts[Type] }
  /** One that was passed over. It rules nothing out, and nor does its negation. */
  | { kind: 'unknown' };

export type Rule = Readonly<Demand & { id: number }>;

let ruleCount = 0;

function ruleOf(demand: Demand): Rule {
  return { ...demand, id: ruleCount++ };
}

export const ALWAYS = ruleOf({ kind: 'all', rules: [] });
export const NEVER = ruleOf({ kind: 'any', rules: [] });
export const UNKNOWN = ruleOf({ kind: 'unknown' });

/** The same parts give the same rule, so a recursive schema has only so many. */
function combine(
  kind: 'all' | 'any',
  parts: readonly Rule[],
  neutral: Rule,
  absorbing: Rule,
): Rule {
  const distinct = new Set(parts.flatMap((rule) => (rule.kind === kind ? rule.rules : [rule])));
  const rules = [...distinct];
  const isSettled = (rule: Rule): boolean =>
    rule === absorbing || (rule.kind === 'not' && distinct.has(rule.rule));
  if (rules.some(isSettled)) return absorbing;
  if (rules.length < 2) return rules[0] ?? neutral;
  const ids = rules.map(({ id }) => id).sort((a, b) => a - b);
  return share(`${kind} ${ids.join()}`, () => ruleOf({ kind, rules }));
}

export function all(rules: readonly Rule[]): Rule {
  return combine('all', rules, ALWAYS, NEVER);
}

export function any(rules: readonly Rule[]): Rule {
  return combine('any', rules, NEVER, ALWAYS);
}

export function negation(rule: Rule): Rule {
  if (rule === ALWAYS) return NEVER;
  if (rule === NEVER) return ALWAYS;
  if (rule === UNKNOWN) return UNKNOWN;
  if (rule.kind === 'not') return rule.rule;
  return share(`not ${rule.id}`, () => ruleOf({ kind: 'not', rule }));
}

/** By halves, which keeps a long list from being repeated for each of its rules. */
export function exactlyOne(rules: readonly Rule[]): Rule {
  if (rules.length < 2) return any(rules);
  const [left, right] = [rules.slice(0, rules.length >> 1), rules.slice(rules.length >> 1)];
  return any([
    all([exactlyOne(left), negation(any(right))]),
    all([exactlyOne(right), negation(any(left))]),
  ]);
}

export function reference(target: () => Rule): Rule {
  return ruleOf({ kind: 'reference', target });
}

export function isOfType(type: Type): Rule {
  return share(`type ${type}`, () => ruleOf({ kind: 'type', type }));
}

export function fact<Of extends Type>(type: Of, fact: Facts[Of]): Rule {
  return ruleOf({ kind: 'fact', type, fact });
}

export function beyond(bound: number, direction: 1 | -1): Rule {
  const next = nextDouble(bound, direction);
  if (!Number.isFinite(next)) return negation(isOfType('number'));
  return fact('number', { kind: direction === 1 ? 'least' : 'most', bound: next });
}

export function isNamed(names: readonly string[]): Rule {
  return fact('string', either(names.map(literal)));
}

export function equals(value: unknown): Rule {
  if (typeof value === 'string') return all([isOfType('string'), isNamed([value])]);
  if (typeof value === 'number') {
    const bounds = (['least', 'most'] as const).map((kind) =>
      fact('number', { kind, bound: value }),
    );
    return all([isOfType('number'), ...bounds]);
  }
  if (Array.isArray(value)) {
    return all([
      isOfType('array'),
      fact('array', { kind: 'count', least: value.length, most: value.length }),
      ...value.map((item, index) => fact('array', { kind: 'item', index, rule: equals(item) })),
    ]);
  }
  if (!(value instanceof Object)) return isOfType(String(value) as Type);
  return all([
    isOfType('object'),
    ...Object.entries(value).flatMap(([name, each]) => [
      fact('object', { kind: 'required', name }),
      fact('object', { kind: 'property', name, rule: equals(each) }),
    ]),
    fact('object', { kind: 'members', names: negation(isNamed(Object.keys(value))), rule: NEVER }),
  ]);
}

/** The strings that fit a rule, or with `holds` false those that don't. */
export function textsOf(rule: Rule, holds = true): Term {
  const when = (fits: boolean): Term => (fits === holds ? ANY_TEXT : NOTHING);
  return share(`texts ${rule.id} ${holds}`, () => {
    switch (rule.kind) {
      case 'all':
      case 'any': {
        const parts = rule.rules.map((each) => textsOf(each, holds));
        return (rule.kind === 'all') === holds ? both(parts) : either(parts);
      }
      case 'not':
        return textsOf(rule.rule, !holds);
      case 'reference':
        return textsOf(rule.target(), holds);
      case 'type':
        return when(rule.type === 'string');
      case 'fact':
        if (rule.type !== 'string') return when(true);
        return holds ? (rule.fact as Term) : not(rule.fact as Term);
      case 'unknown':
        return ANY_TEXT;
    }
  });
}
