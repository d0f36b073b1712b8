// Grammars in GBNF, as llama.cpp reads them, and in XGrammar's EBNF, which only adds lookahead hints.
import {
  ANY_CHARACTER,
  characters,
  complement,
  either,
  Either,
  EMPTY,
  lazy,
  literal,
  NOTHING,
  optional,
  repeat,
  Repeat,
  sequence,
  Sequence,
  sequenceOf,
  type Range,
  type Term,
} from './terms.ts';

const TOKEN =
  /\s+|#.*|([\w-][\w.-]*(?:\s*::=)?|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d\s,]*\}|\(=|[^])/gu;
const CHARACTER = /\\x[\dA-Fa-f]{2}|\\u[\dA-Fa-f]{4}|\\U[\dA-Fa-f]{8}|\\[^]|[^]/u.source;
const ESCAPES: Record<string, number> = {
  0: 0,
  a: 7,
  b: 8,
  t: 9,
  n: 10,
  v: 11,
  f: 12,
  r: 13,
  e: 27,
};
const COUNTS: Record<string, Range> = { '*': [0, Infinity], '+': [1, Infinity], '?': [0, 1] };

/** A term without its empty text, as a map from each class or rule that may come first to what follows. */
type Starts = Map<Term, Term>;

/** The texts of the rule `root`. */
export function grammarOf(source: string): Term {
  const definitions = definitionsIn(source);
  const bodies = new Map<Term, Starts>();
  // A rule's term stands for its texts that aren't empty.
  const rules = new Map<string, Term>();
  for (const name of definitions.keys()) {
    const rule: Term = lazy(() =>
      either([...(bodies.get(rule) ?? [])].map(([head, rest]) => sequence(head, rest))),
    );
    rules.set(name, rule);
  }
  const nullable = new Set<string>();
  const ruleNamed = (name: string): Term => {
    const rule = rules.get(name);
    if (rule) return rule;
    throw new Error(`the grammar has no rule "${name}"`);
  };
  const reference = (name: string): Term =>
    nullable.has(name) ? optional(ruleNamed(name)) : ruleNamed(name);
  // A rule may be empty because of another, so all are parsed again until no more turn out to be.
  for (let known = -1; known < nullable.size;) {
    known = nullable.size;
    for (const [name, tokens] of definitions) {
      const body = parseBody(name, tokens, reference);
      if (body.isNullable) nullable.add(name);
      bodies.set(ruleNamed(name), startsOf(body, EMPTY, new Map()));
    }
  }
  removeLeftRecursion(bodies);
  return reference('root');
}

function definitionsIn(source: string): Map<string, string[]> {
  const definitions = new Map<string, string[]>();
  let body: string[] | undefined;
  for (const [, token] of source.matchAll(TOKEN)) {
    if (token === undefined) continue;
    if (token.endsWith('::=')) {
      const name = token.slice(0, -3).trim();
      if (definitions.has(name)) throw new Error(`the grammar has two rules "${name}"`);
      definitions.set(name, (body = []));
    } else if (body) body.push(token);
    else throw new Error('a grammar starts with a rule, such as root ::= "yes" | "no"');
  }
  return definitions;
}

function parseBody(name: string, tokens: string[], reference: (name: string) => Term): Term {
  let place = 0;
  const unexpected = (token = 'end'): Error =>
    new Error(`the rule "${name}" has an unexpected ${token.slice(0, 100)}`);
  const choices = (closing: string | undefined): Term => {
    let items: Term[] = [];
    const lists = [items];
    for (let token = tokens[place++]; token !== closing; token = tokens[place++]) {
      if (token === undefined) throw unexpected();
      const counts = countsOf(token);
      const last = counts && items.pop();
      if (last) items.push(repeat(last, ...counts));
      else if (token === '|') lists.push((items = []));
      // A hint of what follows the rule, which changes nothing.
      else if (token === '(=') choices(')');
      else items.push(item(token));
    }
    return either(lists.map(sequenceOf));
  };
  const item = (token: string): Term => {
    if (token === '(') return choices(')');
    if (token === '.') return ANY_CHARACTER;
    if (/^[\w-]/.test(token)) return reference(token);
    if (/^"./s.test(token)) return literal(unescape(token.slice(1, -1)));
    if (/^\[./s.test(token)) return classOf(token.slice(1, -1));
    throw unexpected(token);
  };
  return choices(undefined);
}

function countsOf(token: string): Range | undefined {
  const [, least, comma, most] = /^\{(\d+)(,)?(\d+)?\}$/.exec(token.replace(/\s/g, '')) ?? [];
  if (least === undefined) return Object.hasOwn(COUNTS, token) ? COUNTS[token] : undefined;
  return [Number(least), Number(most ?? (comma ? Infinity : least))];
}

function codePointOf(character: string): number {
  if (!character.startsWith('\\')) return character.codePointAt(0) ?? 0;
  if (character.length > 3) return parseInt(character.slice(2), 16);
  return ESCAPES[character.slice(1)] ?? character.codePointAt(1) ?? 0;
}

function unescape(text: string): string {
  return text.replace(new RegExp(CHARACTER, 'gu'), (one) => String.fromCodePoint(codePointOf(one)));
}

function classOf(content: string): Term {
  const item = new RegExp(`(${CHARACTER})(?:-(${CHARACTER}))?`, 'gu');
  const ranges = Array.from(
    content.replace(/^\^/, '').matchAll(item),
    ([, first = '', last = first]): Range => [codePointOf(first), codePointOf(last)],
  );
  if (ranges.some(([first, last]) => first > last))
    throw new Error(`the class [${content}] has a range that runs backwards`);
  return characters(content.startsWith('^') ? complement(ranges) : ranges);
}

function addStart(starts: Starts, head: Term, rest: Term): void {
  starts.set(head, either([starts.get(head) ?? NOTHING, rest]));
}

function startsOf(term: Term, rest: Term, starts: Starts): Starts {
  if (term instanceof Sequence) {
    startsOf(term.head, sequence(term.rest, rest), starts);
    if (term.head.isNullable) startsOf(term.rest, rest, starts);
  } else if (term instanceof Either) for (const one of term.terms) startsOf(one, rest, starts);
  else if (term instanceof Repeat) startsOf(term.term, sequence(term.rest, rest), starts);
  else if (term !== NOTHING) addStart(starts, term, rest);
  return starts;
}

/** Paull's algorithm. Afterwards, a rule can start only with a character or with a later rule. */
function removeLeftRecursion(bodies: ReadonlyMap<Term, Starts>): void {
  for (const [rule, starts] of bodies) {
    for (const [earlier, itsStarts] of bodies) {
      if (earlier === rule) break;
      const after = starts.get(earlier);
      if (!after) continue;
      starts.delete(earlier);
      for (const [head, rest] of itsStarts) addStart(starts, head, sequence(rest, after));
    }
    const loop = repeat(starts.get(rule) ?? NOTHING, 0, Infinity);
    starts.delete(rule);
    for (const [head, rest] of starts) starts.set(head, sequence(rest, loop));
  }
}
