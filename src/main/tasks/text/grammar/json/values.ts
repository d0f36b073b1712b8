// The texts of a schema's values. They are on one line, with at most one space after a sign: given the
// choice, a small model writes white space for ever.
import { ParameterTypes } from '../../parameter-types.ts';
import type { JsonSchema, Notation } from '../format.ts';
import {
  both,
  capture,
  either,
  EMPTY,
  lazy,
  literal,
  not,
  NOTHING,
  repeat,
  sequence,
  share,
  type Term,
} from '../terms.ts';
import { spellingOf, type Layout, type Spelling } from './notations.ts';
import { numberTermOf } from './numbers.ts';
import {
  all,
  ALWAYS,
  equals,
  negation,
  NEVER,
  textsOf,
  TYPES,
  type Members,
  type Rule,
  type Type,
} from './rules.ts';
import { SchemaReader } from './schema.ts';
import {
  arraysOf,
  hasName,
  mayHave,
  numbersOf,
  objectsOf,
  ruleOfItem,
  ruleOfProperty,
  settledFrom,
  type ArrayShape,
  type ObjectShape,
} from './shapes.ts';
import { xmlLayout, xmlValueOf } from './xml.ts';

/** How many of a schema's parts are worked out before the answer starts, so that errors come first. */
const MOST_PREPARED = 2000;

/** The term for a property's value. A property that the shape doesn't list has no name yet. */
type ValueWriter = (rule: Rule, name?: string) => Term;

/**
 * The texts that fit a schema. Unless it `isLoose`, what can't be enforced is refused. A notation
 * other than `json` is for a call's arguments, which are an object.
 */
export function jsonOf(schema: JsonSchema, isLoose: boolean, notation: Notation = 'json'): Term {
  const { values, outermost } = spellingOf(notation);
  const inner = (rule: Rule): Term => valueOf(rule, values);
  const wholeOf = (rule: Rule): Term => {
    if (notation === 'json') return inner(rule);
    if (notation !== 'xml')
      return either(writtenObjects(rule).map((shape) => objectOf(shape, outermost, inner)));
    const types = new ParameterTypes(schema);
    const tagged: ValueWriter = (one, name) => xmlValueOf(one, types.of(name), isLoose, inner);
    return either(writtenObjects(rule).map((shape) => objectOf(shape, xmlLayout(), tagged)));
  };
  const termOf = ({ root }: SchemaReader): Term => {
    prepare(root, values);
    const term = wholeOf(root);
    if (term.isLive()) return term;
    throw new Error('no value fits the schema');
  };
  if (!isLoose) return termOf(new SchemaReader(schema, 'strict'));
  for (const reading of ['loose', 'plain'] as const) {
    try {
      return termOf(new SchemaReader(schema, reading));
    } catch {
      // Its rules contradict each other or make too many cases, so fewer of them are read.
    }
  }
  return termOf(new SchemaReader({ type: 'object' }, 'strict'));
}

function prepare(root: Rule, spelling: Spelling): void {
  const rules = new Set([root]);
  for (const rule of rules) {
    if (rules.size > MOST_PREPARED) break;
    valueOf(rule, spelling).isLive();
    for (const shape of writtenArrays(rule))
      for (let index = settledFrom(shape); index >= 0; index--) rules.add(ruleOfItem(shape, index));
    for (const shape of writtenObjects(rule)) {
      for (const name of shape.properties.keys()) rules.add(ruleOfProperty(shape, name));
      for (const members of shape.members) rules.add(members.rule);
    }
  }
}

/** Leaves out the shapes that demand a repeated item, which we can't enforce. */
function writtenArrays(rule: Rule): ArrayShape[] {
  return share(`arrays ${rule.id}`, () => arraysOf(rule).filter((one) => one.isUnique !== false));
}

function writtenObjects(rule: Rule): ObjectShape[] {
  return share(`objects ${rule.id}`, () => objectsOf(rule));
}

function valueOf(rule: Rule, spelling: Spelling): Term {
  if (rule === NEVER) return NOTHING;
  const ofType = (type: Type): Term[] => {
    switch (type) {
      case 'string':
        return [spelling.string(textsOf(rule))];
      case 'number':
        return numbersOf(rule).map(numberTermOf);
      case 'array':
        return writtenArrays(rule).map((shape) => arrayOf(shape, spelling));
      case 'object':
        return writtenObjects(rule).map((shape) =>
          objectOf(shape, spelling, (one) => valueOf(one, spelling)),
        );
      default:
        return mayHave(rule, type) ? [spelling.word(type)] : [];
    }
  };
  return share(`value ${rule.id} ${spelling.id}`, () =>
    lazy(() => either(typesMeantBy(rule).flatMap(ofType))),
  );
}

/** A schema with `properties` or `items` and no `type` lets anything else through, but means objects or arrays. */
function typesMeantBy(root: Rule): readonly Type[] {
  const [named, hinted] = [new Set<Type>(), new Set<Type>()];
  const rules = new Set([root]);
  for (const rule of rules) {
    if (rule.kind === 'type') named.add(rule.type);
    else if (rule.kind === 'reference') rules.add(rule.target());
    else if (rule.kind === 'all' || rule.kind === 'any')
      for (const one of rule.rules) rules.add(one);
    else if (rule.kind === 'fact' && 'kind' in rule.fact) {
      if (['lists', 'item', 'items'].includes(rule.fact.kind)) hinted.add(rule.type);
    }
  }
  const isImplied = [...hinted].some((type) => !named.has(type) && mayHave(root, type));
  return isImplied ? [...new Set([...named, ...hinted])] : TYPES;
}

/** Makes the term for each state of an array or object only once, so that a loop of states can be seen. */
function statesOf<State>(
  make: (state: State) => Term,
  witness?: (state: State) => Term,
): (state: State) => Term {
  const terms = new Map<string, Term>();
  return (state) => {
    const key = JSON.stringify(state);
    const term = terms.get(key) ?? lazy(() => make(state), witness && (() => witness(state)));
    terms.set(key, term);
    return term;
  };
}

function subsetsOf<Item>(items: readonly Item[]): Item[][] {
  return items.reduce<Item[][]>(
    (subsets, item) => subsets.flatMap((subset) => [[...subset, item], subset]),
    [[]],
  );
}

interface ArrayState {
  readonly index: number;
  /** How many items so far fit each `contains`. */
  readonly counts: readonly number[];
}

function arrayOf(shape: ArrayShape, spelling: Spelling): Term {
  const { least, most, contains, isUnique } = shape;
  const settled = Math.max(1, settledFrom(shape));
  // `taken` rules out the items that have been written, where items must be unique.
  const writer = (taken: readonly Rule[]): ((state: ArrayState) => Term) => {
    const from = statesOf(({ index, counts }: ArrayState): Term => {
      const tallies = contains.map((one, place) => ({ ...one, count: counts[place] ?? 0 }));
      const isMet = tallies.every((tally) => tally.count >= tally.least);
      const watched = tallies.filter((tally) => tally.count < tally.least || tally.most < Infinity);
      const rule = all([ruleOfItem(shape, index), ...taken]);
      const comma = index > 0 ? spelling.comma : EMPTY;
      if (index >= settled && watched.length === 0 && !isUnique) {
        const item = sequence(comma, valueOf(rule, spelling));
        const items = repeat(item, Math.max(0, least - index), most - index);
        return sequence(items, literal(']'));
      }
      const due = watched.filter((tally) => index >= tally.from);
      const choices = (index < most ? subsetsOf(due) : []).map((met) => {
        if (met.some((tally) => tally.count === tally.most)) return NOTHING;
        const fits = due.map((one) => (met.includes(one) ? one.rule : negation(one.rule)));
        const item = valueOf(all([rule, ...fits]), spelling);
        const next = {
          index: most < Infinity ? index + 1 : Math.min(index + 1, Math.max(settled, least)),
          counts: tallies.map((tally) => tally.count + Number(met.includes(tally))),
        };
        const without = (text: string): Term =>
          writer([...taken, negation(equals(spelling.parse(text)))])(next);
        if (isUnique) return sequence(comma, capture(item, without, from(next)));
        return sequence(comma, item, from(next));
      });
      return either([isMet && index >= least ? literal(']') : NOTHING, ...choices]);
    });
    return from;
  };
  return sequence(literal('['), writer([])({ index: 0, counts: [] }));
}

interface ObjectState {
  /** The index of the next property that the shape names. Other properties come after the named ones. */
  readonly place: number;
  /** Where the order is free, the indexes of the named properties that have been written. */
  readonly written: readonly number[];
  readonly count: number;
  /** The indexes of the entries of `some` that no property has fitted yet. */
  readonly unmet: readonly number[];
}

function objectOf(shape: ObjectShape, layout: Layout, valueFor: ValueWriter): Term {
  const { least, most, required, some } = shape;
  const named = [...shape.properties.keys()];
  const commaAt = ({ count }: ObjectState): Term => (count > 0 ? layout.comma : EMPTY);
  /** Each way to go on after a key: the value, and the state that follows. */
  const ways = (
    state: ObjectState,
    rule: Rule,
    isAmong: (one: Members) => boolean,
    name?: string,
  ): [Term, ObjectState][] => {
    const { count, unmet } = state;
    const due = some.filter((one, index) => unmet.includes(index) && isAmong(one));
    return (count < most ? subsetsOf(due) : []).map((met) => [
      sequence(layout.colon, valueFor(all([rule, ...met.map((one) => one.rule)]), name)),
      {
        ...state,
        count: most < Infinity ? count + 1 : Math.min(count + 1, Math.max(1, least)),
        unmet: unmet.filter((index) => !met.some((one) => one === some[index])),
      },
    ]);
  };
  const property = (state: ObjectState, name: string, then: (next: ObjectState) => Term): Term[] =>
    ways(state, ruleOfProperty(shape, name), (one) => hasName(one, name), name).map(
      ([value, next]) => sequence(commaAt(state), layout.key(literal(name)), value, then(next)),
    );
  const writer = (taken: readonly string[]): ((state: ObjectState) => Term) => {
    const from = statesOf((state: ObjectState): Term => {
      const { place, written, count, unmet } = state;
      const name = named[place];
      if (name !== undefined) {
        const onward = (next: ObjectState): Term => from({ ...next, place: place + 1 });
        if (written.includes(place)) return onward(state);
        const skipped = required.has(name) ? NOTHING : onward(state);
        return either([skipped, ...property(state, name, onward)]);
      }
      const others = otherNames(shape, [...named, ...taken]).flatMap(({ names, among, rule }) =>
        ways(state, rule, (one) => among.includes(one)).map(([value, next]) => {
          const without = (key: string): Term =>
            sequence(value, writer([...taken, layout.nameOf(key)])(next));
          const keyed = capture(layout.key(names), without, sequence(value, from(next)));
          return sequence(commaAt(state), keyed);
        }),
      );
      return either([unmet.length === 0 && count >= least ? layout.close : NOTHING, ...others]);
    });
    return from;
  };
  const inOrder = writer([]);
  // What can be finished in some order can be finished in the schema's, so only that one is searched.
  const inAnyOrder = statesOf((state: ObjectState): Term => {
    const left = [...named.entries()].filter(([place]) => !state.written.includes(place));
    const properties = left.flatMap(([place, name]) => {
      const written = [...state.written, place].sort((a, b) => a - b);
      return property(state, name, (next) => inAnyOrder({ ...next, written }));
    });
    if (left.some(([, name]) => required.has(name))) return either(properties);
    return either([inOrder({ ...state, place: named.length, written: [] }), ...properties]);
  }, inOrder);
  const start = { place: 0, written: [], count: 0, unmet: [...some.keys()] };
  return sequence(layout.open, (layout.isOrdered ? inOrder : inAnyOrder)(start));
}

interface NameClass {
  readonly names: Term;
  /** The entries of `members` and `some` that take in these names. */
  readonly among: readonly Members[];
  readonly rule: Rule;
}

/** The names that aren't taken, split so that the same rules apply to all of a class. */
function otherNames({ members, some }: ObjectShape, taken: readonly string[]): NameClass[] {
  const free = { names: not(either(taken.map(literal))), among: [], rule: ALWAYS };
  return [...members, ...some].reduce<NameClass[]>(
    (classes, one, index) =>
      classes
        .flatMap((each) => [
          {
            names: both([each.names, textsOf(one.names)]),
            among: [...each.among, one],
            rule: index < members.length ? all([each.rule, one.rule]) : each.rule,
          },
          { ...each, names: both([each.names, textsOf(one.names, false)]) },
        ])
        .filter(({ names, rule }) => rule !== NEVER && names.isLive()),
    [free],
  );
}
