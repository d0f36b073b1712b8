// A rule's values of one type, as a list of shapes: cases that have no "or" and no "not" left in them.
import { share } from '../terms.ts';
import {
  ALL_NUMBERS,
  commonMultiple,
  hasNumber,
  nextDouble,
  unitsOf,
  within,
  type Numbers,
} from './numbers.ts';
import {
  all,
  ALWAYS,
  any,
  isNamed,
  negation,
  NEVER,
  textsOf,
  TYPES,
  type Contains,
  type Count,
  type Facts,
  type Members,
  type Rule,
  type Type,
} from './rules.ts';

const MOST_SHAPES = 5000;
/** How many levels down to look for a contradiction. Missing one costs only time. */
const DEEPEST_LOOK = 3;

export interface ArrayShape extends Count {
  readonly items: ReadonlyMap<number, Rule>;
  readonly rest: readonly { readonly from: number; readonly rule: Rule }[];
  readonly contains: readonly Contains[];
  /** Undefined if items may or may not repeat. */
  readonly isUnique?: boolean;
}

export interface ObjectShape extends Count {
  /** In the order in which they are written. */
  readonly properties: ReadonlyMap<string, Rule>;
  readonly required: ReadonlySet<string>;
  readonly members: readonly Members[];
  /** For each entry, the object must have at least one property that fits it. */
  readonly some: readonly Members[];
  /** The patterns of the names that the schema lists; undefined if it lists none. */
  readonly listed?: Rule;
  readonly isOpen?: boolean;
  /** Negations that `objectsOf` applies last, once it knows which names the object can have. */
  readonly later: readonly Rule[];
}

/** How facts narrow the shapes of one JSON type. */
interface Domain<Shape, Of extends Type = Type> {
  readonly type: Of;
  /** The parts of a shape in which a fact holds, or doesn't. */
  meet(shape: Shape, fact: Facts[Of], holds: boolean): Shape[];
  putOff?(shape: Shape, rule: Rule): Shape[];
}

/** The parts of these shapes that fit a rule, or with `holds` false those that don't. */
function narrow<Shape>(domain: Domain<Shape>, shapes: Shape[], rule: Rule, holds = true): Shape[] {
  if (shapes.length === 0) return shapes;
  if (shapes.length > MOST_SHAPES)
    throw new Error(`its "anyOf", "oneOf", "not" and dependencies make over ${MOST_SHAPES} cases`);
  switch (rule.kind) {
    case 'unknown':
      return shapes;
    case 'type':
      return (rule.type === domain.type) === holds ? shapes : [];
    case 'fact':
      if (rule.type !== domain.type) return holds ? shapes : [];
      return shapes.flatMap((shape) => domain.meet(shape, rule.fact, holds));
    case 'reference':
      return narrow(domain, shapes, rule.target(), holds);
    case 'not':
      return domain.putOff
        ? shapes.flatMap((shape) => domain.putOff?.(shape, rule) ?? [])
        : narrow(domain, shapes, rule.rule, !holds);
    case 'any':
      if (holds) return [...new Set(rule.rules.flatMap((one) => narrow(domain, shapes, one)))];
      return rule.rules.reduce((left, one) => narrow(domain, left, one, false), shapes);
    case 'all':
      if (holds) return rule.rules.reduce((left, one) => narrow(domain, left, one), shapes);
      return shapes.flatMap((shape) => {
        // One case for each rule that may be the first to fail, unless the shape fails as it is.
        let fitting = [shape];
        const steps = rule.rules.map((one) => {
          const before = fitting;
          fitting = narrow(domain, before, one);
          return () => narrow(domain, before, one, false);
        });
        return fitting.length === 0 ? [shape] : [...new Set(steps.flatMap((fail) => fail()))];
      });
  }
}

/** The range of counts itself, or with `holds` false the ranges below and above it. */
function countsOf({ least, most }: Count, holds: boolean): Count[] {
  if (holds) return [{ least, most }];
  const below = least > 0 ? [{ least: 0, most: least - 1 }] : [];
  return most < Infinity ? [...below, { least: most + 1, most: Infinity }] : below;
}

function counted<Shape extends Count>(shape: Shape, { least, most }: Count): Shape[] {
  const count = { least: Math.max(least, shape.least), most: Math.min(most, shape.most) };
  return count.least <= count.most ? [{ ...shape, ...count }] : [];
}

function numbersWith(shape: Numbers, fact: Facts['number'], holds: boolean): Numbers[] {
  if (fact.kind === 'multiple') {
    const divisor = unitsOf(fact.of);
    if (holds) return [{ ...shape, step: commonMultiple(shape.step, divisor) }];
    return [{ ...shape, avoided: [...shape.avoided, divisor] }];
  }
  const isLeast = (fact.kind === 'least') === holds;
  const bound = holds ? fact.bound : nextDouble(fact.bound, isLeast ? 1 : -1);
  if (!Number.isFinite(bound)) return [];
  return [isLeast ? within(shape, unitsOf(bound)) : within(shape, undefined, unitsOf(bound))];
}

const NUMBERS: Domain<Numbers, 'number'> = {
  type: 'number',
  meet: (shape, fact, holds) => numbersWith(shape, fact, holds).filter(hasNumber),
};

export function ruleOfItem({ items, rest }: ArrayShape, index: number): Rule {
  const general = rest.filter(({ from }) => index >= from).map(({ rule }) => rule);
  return all([items.get(index) ?? ALWAYS, ...general]);
}

/** The index from which all items have the same rules. */
export function settledFrom({ items, rest, contains }: ArrayShape): number {
  const starts = [...rest, ...contains].map(({ from }) => from);
  return Math.max(0, ...starts, ...[...items.keys()].map((index) => index + 1));
}

function arraysWith(shape: ArrayShape, fact: Facts['array'], holds: boolean): ArrayShape[] {
  const containing = (more: Contains): ArrayShape => ({
    ...shape,
    contains: [...shape.contains, more],
  });
  switch (fact.kind) {
    case 'count':
      return countsOf(fact, holds).flatMap((count) => counted(shape, count));
    case 'item': {
      const { index } = fact;
      const rule = all([shape.items.get(index) ?? ALWAYS, holds ? fact.rule : negation(fact.rule)]);
      const next = { ...shape, items: new Map(shape.items).set(index, rule) };
      return holds ? [next] : counted(next, { least: index + 1, most: Infinity });
    }
    case 'items':
      if (holds) return [{ ...shape, rest: [...shape.rest, fact] }];
      return [containing({ ...fact, rule: negation(fact.rule), least: 1, most: Infinity })];
    case 'contains':
      return countsOf(fact, holds).map((count) => containing({ ...fact, ...count }));
    case 'unique':
      return shape.isUnique === !holds ? [] : [{ ...shape, isUnique: holds }];
  }
}

function mayHaveArray(shape: ArrayShape): boolean {
  const places = Array.from({ length: settledFrom(shape) + 1 }, (_, index) => index);
  return (
    !places.some((index) => index < shape.least && isEmpty(ruleOfItem(shape, index))) &&
    shape.contains.every(
      ({ from, rule, least }) =>
        least === 0 ||
        (from + least <= shape.most &&
          places.some((index) => index >= from && !isEmpty(all([ruleOfItem(shape, index), rule])))),
    )
  );
}

const ARRAYS: Domain<ArrayShape, 'array'> = {
  type: 'array',
  meet: (shape, fact, holds) => arraysWith(shape, fact, holds).filter(mayHaveArray),
};

export function hasName({ names }: Members, name: string): boolean {
  return textsOf(names).afterText(name).isNullable;
}

export function ruleOfProperty({ properties, members }: ObjectShape, name: string): Rule {
  const general = members.filter((each) => hasName(each, name)).map(({ rule }) => rule);
  return all([properties.get(name) ?? ALWAYS, ...general]);
}

function objectsWith(shape: ObjectShape, fact: Facts['object'], holds: boolean): ObjectShape[] {
  const { properties, required } = shape;
  const withProperty = (name: string, rule: Rule, isRequired: boolean): ObjectShape[] => {
    const next = {
      ...shape,
      properties: new Map(properties).set(name, all([properties.get(name) ?? ALWAYS, rule])),
      required: isRequired ? new Set(required).add(name) : required,
    };
    return next.required.has(name) && isEmpty(ruleOfProperty(next, name)) ? [] : [next];
  };
  switch (fact.kind) {
    case 'count':
      return countsOf(fact, holds).flatMap((count) => counted(shape, count));
    case 'property':
      return withProperty(fact.name, holds ? fact.rule : negation(fact.rule), !holds);
    case 'required':
      return withProperty(fact.name, holds ? ALWAYS : NEVER, holds);
    case 'members': {
      if (!holds)
        return [{ ...shape, some: [...shape.some, { ...fact, rule: negation(fact.rule) }] }];
      const next = { ...shape, members: [...shape.members, fact] };
      const isBarred = (name: string): boolean =>
        hasName(fact, name) && isEmpty(ruleOfProperty(next, name));
      return [...required].some(isBarred) ? [] : [next];
    }
    case 'lists':
      return holds ? [{ ...shape, listed: any([shape.listed ?? NEVER, fact.names]) }] : [];
    case 'open':
      return holds ? [{ ...shape, isOpen: true }] : [];
  }
}

function mayHaveObject(shape: ObjectShape): boolean {
  const named = [...shape.properties.keys()];
  const mayBeMet = (some: Members): boolean => {
    const barred = shape.members.filter(({ rule }) => rule === NEVER).map(({ names }) => names);
    const fits = (name: string): boolean =>
      hasName(some, name) && !isEmpty(all([ruleOfProperty(shape, name), some.rule]));
    const others = all([some.names, negation(any([isNamed(named), ...barred]))]);
    return named.some(fits) || (!isEmpty(some.rule) && textsOf(others).isLive());
  };
  return shape.required.size <= shape.most && shape.some.every(mayBeMet);
}

const OBJECTS: Domain<ObjectShape, 'object'> = {
  type: 'object',
  meet: (shape, fact, holds) => objectsWith(shape, fact, holds).filter(mayHaveObject),
};

const ANY_COUNT = { least: 0, most: Infinity };
const ANY_ARRAY: ArrayShape = { ...ANY_COUNT, items: new Map(), rest: [], contains: [] };
const ANY_OBJECT: ObjectShape = {
  ...ANY_COUNT,
  properties: new Map(),
  required: new Set(),
  members: [],
  some: [],
  later: [],
};

export function numbersOf(rule: Rule): Numbers[] {
  return narrow(NUMBERS, [ALL_NUMBERS], rule);
}

export function arraysOf(rule: Rule): ArrayShape[] {
  return narrow(ARRAYS, [ANY_ARRAY], rule);
}

function isFlat(rule: Rule): boolean {
  return rule.kind === 'all' ? rule.rules.every(isFlat) : ['fact', 'type'].includes(rule.kind);
}

/**
 * The objects to write. Where a schema lists names and says nothing of others, its author expects no
 * others, so they are left out unless nothing fits without them.
 */
export function objectsOf(rule: Rule): ObjectShape[] {
  const putOff = (shape: ObjectShape, one: Rule): ObjectShape[] => {
    // A simple negation is tried at once, or each `if` about the same property would double the cases.
    if (isFlat(negation(one)) && narrow(OBJECTS, [shape], one).length === 0) return [];
    return [{ ...shape, later: [...shape.later, one] }];
  };
  const shapes = narrow({ ...OBJECTS, putOff }, [ANY_OBJECT], rule);
  const finish = (shape: ObjectShape): ObjectShape[] => narrow(OBJECTS, [shape], all(shape.later));
  const closed = shapes.flatMap((shape) => {
    const { listed, isOpen, least, required, properties, members } = shape;
    if (!listed || isOpen || least > required.size) return finish(shape);
    const names = negation(any([listed, isNamed([...properties.keys()])]));
    return finish({ ...shape, members: [...members, { names, rule: NEVER }] });
  });
  return closed.length > 0 ? closed : shapes.flatMap(finish);
}

/** False only if no value of this type fits. */
export function mayHave(rule: Rule, type: Type): boolean {
  switch (type) {
    case 'string':
      return textsOf(rule).isLive();
    case 'number':
      return numbersOf(rule).length > 0;
    case 'array':
      return arraysOf(rule).length > 0;
    case 'object':
      return narrow(OBJECTS, [ANY_OBJECT], rule).length > 0;
    default:
      return narrow({ type, meet: () => [] }, [type], rule).length > 0;
  }
}

let depth = 0;

/** True only if no value fits. */
export function isEmpty(rule: Rule): boolean {
  if (rule === NEVER || depth === DEEPEST_LOOK) return rule === NEVER;
  depth += 1;
  try {
    return share(`empty ${rule.id} ${depth}`, () => !TYPES.some((type) => mayHave(rule, type)));
  } finally {
    depth -= 1;
  }
}
