// Rules: what a JSON schema demands, as "all", "any" and "not" over simple facts, whatever its draft.
import { ANY_TEXT, both, either, literal, not, NOTHING, share, type Term } from '../terms.ts';
import { nextDouble } from './numbers.ts';

export const TYPES = ['null', 'true', 'false', 'number', 'string', 'array', 'object'] as const;
export type Type = (typeof TYPES)[number];

/** Both bounds are inclusive. */
export interface Count {
  readonly least: number;
  readonly most: number;
}

/** Of an array's items from the index `from` on, between `least` and `most` fit the rule. */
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
  /** A keyword that was ignored. Every value fits both this rule and its negation. */
  | { kind: 'unknown' };

export type Rule = Readonly<Demand & { id: number }>;

let ruleCount = 0;

function ruleOf(demand: Demand): Rule {
  return { ...demand, id: ruleCount++ };
}

export const ALWAYS = ruleOf({ kind: 'all', rules: [] });
export const NEVER = ruleOf({ kind: 'any', rules: [] });
export const UNKNOWN = ruleOf({ kind: 'unknown' });

/** The same parts give the same object, so a recursive schema makes a finite number of rules. */
function combine(kind: 'all' | 'any', parts: readonly Rule[]): Rule {
  const [neutral, absorbing] = kind === 'all' ? [ALWAYS, NEVER] : [NEVER, ALWAYS];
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
  return combine('all', rules);
}

export function any(rules: readonly Rule[]): Rule {
  return combine('any', rules);
}

export function negation(rule: Rule): Rule {
  if (rule === ALWAYS) return NEVER;
  if (rule === NEVER) return ALWAYS;
  if (rule === UNKNOWN) return UNKNOWN;
  if (rule.kind === 'not') return rule.rule;
  return share(`not ${rule.id}`, () => ruleOf({ kind: 'not', rule }));
}

/** Splits the list in halves. Negating all others for each rule would grow with the square of its length. */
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

/** The numbers strictly above a bound, or with the direction -1 below it. */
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
    const bound = (kind: 'least' | 'most'): Rule => fact('number', { kind, bound: value });
    return all([isOfType('number'), bound('least'), bound('most')]);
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
