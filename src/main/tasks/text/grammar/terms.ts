// A term is a set of texts. Its derivative by a character is the term for what may follow that
// character (Brzozowski), so a term is also the state of a parser. Equal terms are one object, and
// derivatives are remembered, so an automaton grows as far as it is used and no further.

import {
  Alphabet,
  codePointsOf,
  complement,
  includes,
  LAST_CODE_POINT,
  SURROGATES,
  type Range,
} from './alphabet.ts';

const ALL_CHARACTERS = complement([SURROGATES]);
/** How many states may be tried in search of one text that fits several patterns at once. */
const MOST_SEARCHED = 200_000;

const shared = new Map<string, unknown>();
const derivatives = new Map<number, Term>();
let termCount = 0;

/** Makes one value for each key. */
export function share<Value>(key: string, make: () => Value): Value {
  if (shared.has(key)) return shared.get(key) as Value;
  const value = make();
  shared.set(key, value);
  return value;
}

export function countRemembered(): number {
  return shared.size + derivatives.size;
}

/** Frees memory. Terms stay valid, and what is needed is worked out again. */
export function forgetRemembered(): void {
  shared.clear();
  derivatives.clear();
}

/** Terms that count as dead while a question about a term that they lead back to is open. */
const doubted: Term[] = [];
let openQuestions = 0;

export abstract class Term {
  readonly id = termCount++;
  /** Whether the set has any text, once that is known. */
  live: boolean | undefined;
  private groups: Alphabet | undefined;

  constructor(
    /** Whether the set has the empty text. */
    readonly isNullable: boolean,
    /** No text of the set is shorter. */
    readonly shortest: number,
    /** Whether it holds a lookaround, which only regex.ts can derive. */
    readonly looksAround = false,
  ) {
    if (isNullable) this.live = true;
  }

  after(character: number): Term {
    const key = this.id * (LAST_CODE_POINT + 1) + character;
    let next = derivatives.get(key);
    if (!next) derivatives.set(key, (next = this.derive(character)));
    return next;
  }

  afterText(text: string): Term {
    return codePointsOf(text).reduce<Term>((term, character) => term.after(character), this);
  }

  /** Whether the set has any text. A rule that can only lead back to itself has none. */
  isLive(): boolean {
    if (this.live !== undefined) return this.live;
    const mark = doubted.length;
    let isLive: boolean | undefined;
    this.live = false;
    openQuestions += 1;
    try {
      return (isLive = this.findText());
    } finally {
      this.live = isLive;
      if (isLive === false) doubted.push(this);
      else for (const term of doubted.splice(mark)) term.live = undefined;
      if (--openQuestions === 0) doubted.length = 0;
    }
  }

  /** Characters of one group have the same derivative. */
  get alphabet(): Alphabet {
    if (this.groups) return this.groups;
    const sets = new Set<Term>();
    this.addSets(sets);
    const list = [...sets].filter((set) => set instanceof Characters).sort((a, b) => a.id - b.id);
    const key = `alphabet ${list.map(({ id }) => id).join()}`;
    return (this.groups = share(key, () => new Alphabet(list.map(({ ranges }) => ranges))));
  }

  /** The same, but for what a `capture` that is under way would remember. */
  // eslint-disable-next-line @typescript-eslint/prefer-return-this-type -- Subclasses return other terms.
  withoutCaptures(): Term {
    return this;
  }

  /** Adds the sets of `characters` on which the derivative depends. */
  abstract addSets(sets: Set<Term>): void;
  protected abstract derive(character: number): Term;

  /** Searches the derivatives for a nullable one, those with the shortest texts first. */
  protected findText(): boolean {
    const parents = new Map<Term, Term | undefined>([[this, undefined]]);
    const waiting: Term[] = [this];
    for (let term = waiting.pop(); term; term = waiting.pop()) {
      for (const character of term.alphabet.samples) {
        const next = term.after(character);
        if (next.live) {
          for (let on: Term | undefined = term; on; on = parents.get(on)) on.live = true;
          return true;
        }
        if (next.live === false || parents.has(next)) continue;
        parents.set(next, term);
        const place = waiting.findLastIndex(({ shortest }) => shortest >= next.shortest);
        waiting.splice(place + 1, 0, next);
      }
      if (parents.size > MOST_SEARCHED) throw new Error('its patterns are too intricate');
    }
    for (const term of parents.keys()) term.live = false;
    return false;
  }
}

class Characters extends Term {
  constructor(readonly ranges: readonly Range[]) {
    super(false, 1);
    this.live = ranges.length > 0;
  }
  override after(character: number): Term {
    return this.derive(character);
  }
  addSets(sets: Set<Term>): void {
    sets.add(this);
  }
  protected derive(character: number): Term {
    return includes(this.ranges, character) ? EMPTY : NOTHING;
  }
}

export class Sequence extends Term {
  constructor(
    readonly head: Term,
    readonly rest: Term,
  ) {
    const isNullable = head.isNullable && rest.isNullable;
    super(isNullable, head.shortest + rest.shortest, head.looksAround || rest.looksAround);
    if (head.live && rest.live) this.live = true;
  }
  override withoutCaptures(): Term {
    const head = this.head.withoutCaptures();
    return head === this.head ? this : sequence(head, this.rest);
  }
  addSets(sets: Set<Term>): void {
    this.head.addSets(sets);
    if (this.head.isNullable) this.rest.addSets(sets);
  }
  protected derive(character: number): Term {
    const within = sequence(this.head.after(character), this.rest);
    return this.head.isNullable ? either([within, this.rest.after(character)]) : within;
  }
  protected override findText(): boolean {
    let { head, rest } = this as Sequence;
    for (; head.isLive(); { head, rest } = rest)
      if (!(rest instanceof Sequence)) return rest.isLive();
    return false;
  }
}

/** Nested choices share their parts, so a walk that met each anew would take exponential time. */
export class Either extends Term {
  private forgetful: Term | undefined;
  constructor(readonly terms: readonly Term[]) {
    super(
      terms.some((term) => term.isNullable),
      terms.reduce((least, term) => Math.min(least, term.shortest), Infinity),
      terms.some((term) => term.looksAround),
    );
    if (terms.some((term) => term.live)) this.live = true;
  }
  override withoutCaptures(): Term {
    return (this.forgetful ??= either(this.terms.map((term) => term.withoutCaptures())));
  }
  addSets(sets: Set<Term>): void {
    if (sets.has(this)) return;
    sets.add(this);
    for (const term of this.terms) term.addSets(sets);
  }
  protected derive(character: number): Term {
    return either(this.terms.map((term) => term.after(character)));
  }
  protected override findText(): boolean {
    return this.terms.some((term) => term.isLive());
  }
}

export class Repeat extends Term {
  constructor(
    readonly term: Term,
    readonly least: number,
    readonly most: number,
  ) {
    super(least === 0, least * term.shortest, term.looksAround);
    if (term.live) this.live = true;
  }
  /** What follows the first round. */
  get rest(): Term {
    return repeat(this.term, Math.max(0, this.least - 1), this.most - 1);
  }
  addSets(sets: Set<Term>): void {
    this.term.addSets(sets);
  }
  protected derive(character: number): Term {
    return sequence(this.term.after(character), this.rest);
  }
  protected override findText(): boolean {
    return this.term.isLive();
  }
}

export class Both extends Term {
  constructor(readonly terms: readonly Term[]) {
    super(
      terms.every((term) => term.isNullable),
      terms.reduce((most, term) => Math.max(most, term.shortest), 0),
      terms.some((term) => term.looksAround),
    );
  }
  addSets(sets: Set<Term>): void {
    for (const term of this.terms) term.addSets(sets);
  }
  protected derive(character: number): Term {
    return both(this.terms.map((term) => term.after(character)));
  }
  protected override findText(): boolean {
    return this.terms.every((term) => term.isLive()) && super.findText();
  }
}

export class Not extends Term {
  constructor(readonly term: Term) {
    super(!term.isNullable, term.isNullable ? 1 : 0, term.looksAround);
  }
  addSets(sets: Set<Term>): void {
    this.term.addSets(sets);
  }
  protected derive(character: number): Term {
    return not(this.term.after(character));
  }
}

class Lazy extends Term {
  private made: Term | undefined;
  constructor(private readonly make: () => Term) {
    super(false, 1);
  }
  private get body(): Term {
    return (this.made ??= this.make());
  }
  addSets(sets: Set<Term>): void {
    this.body.addSets(sets);
  }
  protected derive(character: number): Term {
    return this.body.after(character);
  }
  protected override findText(): boolean {
    return this.body.isLive();
  }
}

class Capture extends Term {
  constructor(
    private readonly term: Term,
    private readonly text: string,
    private readonly follow: (text: string) => Term,
    private readonly followAny: Term,
  ) {
    super(false, term.shortest + 1);
  }
  override withoutCaptures(): Term {
    return sequence(this.term.withoutCaptures(), this.followAny);
  }
  addSets(sets: Set<Term>): void {
    this.withoutCaptures().addSets(sets);
    for (const one of EACH_ASCII) sets.add(one);
  }
  protected derive(character: number): Term {
    const { term, text, follow, followAny } = this;
    const next = term.after(character);
    if (next !== NOTHING)
      return new Capture(next, text + String.fromCodePoint(character), follow, followAny);
    const mayFollow = term.isNullable && followAny.after(character) !== NOTHING;
    return mayFollow ? follow(text).after(character) : NOTHING;
  }
  protected override findText(): boolean {
    return this.term.isLive() && this.followAny.isLive();
  }
}

/** No text at all. */
export const NOTHING: Term = new Characters([]);
/** The empty text alone. */
export const EMPTY: Term = new Repeat(NOTHING, 0, 0);
export const ANY_CHARACTER: Term = new Characters(ALL_CHARACTERS);
export const ANY_TEXT: Term = new Repeat(ANY_CHARACTER, 0, Infinity);

const EACH_ASCII = Array.from({ length: 0x80 }, (_, code) => characters([[code, code]]));

/** For a term whose derivative differs for each of these characters. */
export function addEach(sets: Set<Term>, text: string): void {
  for (const one of text) sets.add(literal(one));
}

/** One character of these. Surrogates are left out, since UTF-8 can't hold them. */
export function characters(ranges: readonly Range[]): Term {
  const kept = complement([...complement(ranges), SURROGATES]);
  if (kept.length === 0) return NOTHING;
  const key = kept.join();
  if (key === ALL_CHARACTERS.join()) return ANY_CHARACTER;
  return share(`[${key}`, () => new Characters(kept));
}

export function literal(text: string): Term {
  const one = (code: number): Term => share(`'${code}`, () => characters([[code, code]]));
  return sequenceOf(codePointsOf(text).map(one));
}

export function sequence(...terms: Term[]): Term {
  return sequenceOf(terms);
}

/** Sequences lean to the right, so a parser's stack is a list whose tail its states share. */
export function sequenceOf(terms: readonly Term[]): Term {
  if (terms.includes(NOTHING)) return NOTHING;
  return terms.reduceRight((tail, term) => {
    if (tail === EMPTY) return term;
    if (term === EMPTY) return tail;
    const heads: Term[] = [];
    for (; term instanceof Sequence; term = term.rest) heads.push(term.head);
    return [...heads, term].reduceRight(
      (rest, head) => share(`${head.id},${rest.id}`, () => new Sequence(head, rest)),
      tail,
    );
  }, EMPTY);
}

function combine(
  Kind: typeof Either | typeof Both,
  terms: readonly Term[],
  neutral: Term,
  absorbing: Term,
): Term {
  const distinct = new Set<Term>();
  for (const term of terms) {
    if (term === absorbing) return absorbing;
    if (term instanceof Kind) for (const inner of term.terms) distinct.add(inner);
    else if (term !== neutral) distinct.add(term);
  }
  const list = [...distinct];
  if (list.length < 2) return list[0] ?? neutral;
  const ids = list.map(({ id }) => id).sort((a, b) => a - b);
  return share(`${Kind.name}${ids.join()}`, () => new Kind(list));
}

export function either(terms: readonly Term[]): Term {
  return combine(Either, terms, NOTHING, ANY_TEXT);
}

/** Of regular terms only, as is `not`. */
export function both(terms: readonly Term[]): Term {
  return combine(Both, terms, ANY_TEXT, NOTHING);
}

export function not(term: Term): Term {
  if (term === NOTHING) return ANY_TEXT;
  if (term === ANY_TEXT) return NOTHING;
  return term instanceof Not ? term.term : share(`!${term.id}`, () => new Not(term));
}

export function repeat(term: Term, least: number, most: number): Term {
  if (least > most) return NOTHING;
  if (most === 0 || term === EMPTY) return EMPTY;
  if (term === NOTHING) return least === 0 ? EMPTY : NOTHING;
  if (least === 1 && most === 1) return term;
  if (term.isNullable) least = 0;
  if (term === ANY_CHARACTER && least === 0 && most === Infinity) return ANY_TEXT;
  return share(`${term.id}{${least},${most}`, () => new Repeat(term, least, most));
}

export function optional(term: Term): Term {
  return either([term, EMPTY]);
}

/** A term that is made when it is needed, so it may hold itself, though not at its start. It has no empty text. */
export function lazy(make: () => Term): Term {
  return new Lazy(make);
}

/**
 * `term`, and then what `follow` makes of its text. `followAny` stands for that while the text is
 * unknown, and may differ from it only from a comma on: see `Matcher`. Neither has the empty text.
 */
export function capture(term: Term, follow: (text: string) => Term, followAny: Term): Term {
  return term === NOTHING ? NOTHING : new Capture(term, '', follow, followAny);
}
