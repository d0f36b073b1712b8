// JSON text for a schema. It is on one line with fixed spaces: given the choice, a small model writes
// white space for ever.
import type { JsonSchema } from '../format.ts';
import {
  both,
  capture,
  either,
  lazy,
  literal,
  not,
  NOTHING,
  repeat,
  sequence,
  share,
  type Term,
} from '../terms.ts';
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
import { quoted } from './strings.ts';

/** How many of a schema's parts are worked out before the answer starts, so that errors come first. */
const MOST_PREPARED = 2000;

/** The JSON texts that fit a schema. Unless it `isLoose`, what can't be enforced is refused. */
export function jsonOf(schema: JsonSchema, isLoose: boolean): Term {
  if (!isLoose) return prepared(new SchemaReader(schema, 'strict').root);
  for (const reading of ['loose', 'plain'] as const) {
    try {
      return prepared(new SchemaReader(schema, reading).root);
    } catch {
      // Its rules contradict each other or make too many cases, so fewer of them are read.
    }
  }
  return jsonOf({ type: 'object' }, false);
}

function prepared(root: Rule): Term {
  const rules = new Set([root]);
  for (const rule of rules) {
    if (rules.size > MOST_PREPARED) break;
    valueOf(rule).isLive();
    for (const shape of writtenArrays(rule))
      for (let index = settledFrom(shape); index >= 0; index--) rules.add(ruleOfItem(shape, index));
    for (const shape of writtenObjects(rule)) {
      for (const name of shape.properties.keys()) rules.add(ruleOfProperty(shape, name));
      for (const members of shape.members) rules.add(members.rule);
    }
  }
  if (valueOf(root).isLive()) return valueOf(root);
  throw new Error('no value fits the schema');
}

/** Leaves out the shapes that demand a repeated item, which we can't enforce. */
function writtenArrays(rule: Rule): ArrayShape[] {
  return share(`arrays ${rule.id}`, () => arraysOf(rule).filter((one) => one.isUnique !== false));
}

function writtenObjects(rule: Rule): ObjectShape[] {
  return share(`objects ${rule.id}`, () => objectsOf(rule));
}

function valueOf(rule: Rule): Term {
  if (rule === NEVER) return NOTHING;
  const ofType = (type: Type): Term[] => {
    switch (type) {
      case 'string':
        return [quoted(textsOf(rule))];
      case 'number':
        return numbersOf(rule).map(numberTermOf);
      case 'array':
        return writtenArrays(rule).map(arrayOf);
      case 'object':
        return writtenObjects(rule).map(objectOf);
      default:
        return mayHave(rule, type) ? [literal(type)] : [];
    }
  };
  return share(`value ${rule.id}`, () => lazy(() => either(typesMeantBy(rule).flatMap(ofType))));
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
function statesOf<State>(make: (state: State) => Term): (state: State) => Term {
  const terms = new Map<string, Term>();
  return (state) => {
    const key = JSON.stringify(state);
    const term = terms.get(key) ?? lazy(() => make(state));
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

function arrayOf(shape: ArrayShape): Term {
  const { least, most, contains, isUnique } = shape;
  const settled = Math.max(1, settledFrom(shape));
  // `taken` rules out the items that have been written, where items must be unique.
  const writer = (taken: readonly Rule[]): ((state: ArrayState) => Term) => {
    const from = statesOf(({ index, counts }: ArrayState): Term => {
      const tallies = contains.map((one, place) => ({ ...one, count: counts[place] ?? 0 }));
      const isMet = tallies.every((tally) => tally.count >= tally.least);
      const watched = tallies.filter((tally) => tally.count < tally.least || tally.most < Infinity);
      const rule = all([ruleOfItem(shape, index), ...taken]);
      const comma = literal(index > 0 ? ', ' : '');
      if (index >= settled && watched.length === 0 && !isUnique) {
        const item = sequence(comma, valueOf(rule));
        const items = repeat(item, Math.max(0, least - index), most - index);
        return sequence(items, literal(']'));
      }
      const due = watched.filter((tally) => index >= tally.from);
      const choices = (index < most ? subsetsOf(due) : []).map((met) => {
        if (met.some((tally) => tally.count === tally.most)) return NOTHING;
        const fits = due.map((one) => (met.includes(one) ? one.rule : negation(one.rule)));
        const item = valueOf(all([rule, ...fits]));
        const next = {
          index: most < Infinity ? index + 1 : Math.min(index + 1, Math.max(settled, least)),
          counts: tallies.map((tally) => tally.count + Number(met.includes(tally))),
        };
        const without = (text: string): Term =>
          writer([...taken, negation(equals(JSON.parse(text)))])(next);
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
  readonly count: number;
  /** The indexes of the entries of `some` that no property has fitted yet. */
  readonly unmet: readonly number[];
}

function objectOf(shape: ObjectShape): Term {
  const { least, most, required, some } = shape;
  const named = [...shape.properties.keys()];
  const writer = (taken: readonly string[]): ((state: ObjectState) => Term) => {
    const from = statesOf((state: ObjectState): Term => {
      const { place, count, unmet } = state;
      const comma = literal(count > 0 ? ', ' : '');
      /** Each way to go on after a name: the value, and the state that follows. */
      const ways = (rule: Rule, isAmong: (one: Members) => boolean): [Term, ObjectState][] => {
        const due = some.filter((one, index) => unmet.includes(index) && isAmong(one));
        return (count < most ? subsetsOf(due) : []).map((met) => [
          sequence(literal(': '), valueOf(all([rule, ...met.map((one) => one.rule)]))),
          {
            place: Math.min(place + 1, named.length),
            count: most < Infinity ? count + 1 : Math.min(count + 1, Math.max(1, least)),
            unmet: unmet.filter((index) => !met.some((one) => one === some[index])),
          },
        ]);
      };
      const name = named[place];
      if (name !== undefined) {
        const written = ways(ruleOfProperty(shape, name), (one) => hasName(one, name)).map(
          ([value, next]) => sequence(comma, quoted(literal(name)), value, from(next)),
        );
        const skipped = required.has(name) ? NOTHING : from({ ...state, place: place + 1 });
        return either([skipped, ...written]);
      }
      const others = otherNames(shape, [...named, ...taken]).flatMap(({ names, among, rule }) =>
        ways(rule, (one) => among.includes(one)).map(([value, next]) => {
          const without = (text: string): Term =>
            sequence(value, writer([...taken, JSON.parse(text) as string])(next));
          return sequence(comma, capture(quoted(names), without, sequence(value, from(next))));
        }),
      );
      return either([unmet.length === 0 && count >= least ? literal('}') : NOTHING, ...others]);
    });
    return from;
  };
  return sequence(literal('{'), writer([])({ place: 0, count: 0, unmet: [...some.keys()] }));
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
