// A term is a set of texts. Its derivative by a character is the term for what may follow that
// character (Brzozowski), so a term is also the state of a parser. Equal terms are one object, and
// derivatives are remembered, so an automaton grows as far as it is used and no further.

/** Code points, inclusive. */
export type Range = readonly [number, number];

export const LAST_CODE_POINT = 0x10ffff;
export const SURROGATES: Range = [0xd800, 0xdfff];

/**
 * Sorts all characters into groups, so that the members of a group are in exactly the same of the given
 * sets. It is then enough to try one sample of each group.
 */
class Alphabet {
  readonly samples: readonly number[];
  /** Where each run of characters of one group starts, and the group's sample. */
  private readonly starts: number[];
  private readonly runs: number[];

  constructor(sets: readonly (readonly Range[])[]) {
    const told = [...sets, [SURROGATES]];
    const cuts = new Set([0, ...told.flat().flatMap(([first, last]) => [first, last + 1])]);
    cuts.delete(LAST_CODE_POINT + 1);
    this.starts = [...cuts].sort((a, b) => a - b);
    const groups = this.starts.map(() => '');
    for (const [index, ranges] of told.entries())
      for (const [first, last] of ranges)
        for (let run = this.runOf(first), end = this.runOf(last); run <= end; run++)
          groups[run] = `${groups[run]} ${index}`;
    const samples = new Map<string, number>();
    this.runs = groups.map((group, run) => {
      const sample = samples.get(group) ?? this.starts[run] ?? 0;
      samples.set(group, sample);
      return sample;
    });
    this.samples = [...samples.values()].filter((sample) => sample !== SURROGATES[0]);
  }

  sampleOf(character: number): number {
    return this.runs[this.runOf(character)] ?? character;
  }

  samplesIn([first, last]: Range): number[] {
    if (first > last) return [];
    return [...new Set(this.runs.slice(this.runOf(first), this.runOf(last) + 1))];
  }

  private runOf(character: number): number {
    let [low, high] = [0, this.starts.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if ((this.starts[middle] ?? 0) <= character) low = middle;
      else high = middle - 1;
    }
    return low;
  }
}

const ALL_CHARACTERS = complement([SURROGATES]);
/** How many states may be tried in search of one text that fits several patterns at once. */
const MOST_SEARCHED = 200_000;

const shared = new Map<string, unknown>();
const derivatives = new Map<number, Term>();
let termCount = 0;

/** Calls `make` the first time that a key is seen, and returns the same value from then on. */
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

/**
 * While `isLive` examines a term, that term counts as dead, which ends loops. These terms were found
 * dead under that assumption, so they are examined again if it proves wrong.
 */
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
    /** Whether the term holds a lookaround. Only regex.ts can take the derivative of such a term. */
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

  /** This term, with each `capture` that has begun replaced by a version that remembers no text. */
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

/** Nested choices share their parts. Each part is visited only once, or the time would be exponential. */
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
  constructor(
    private readonly make: () => Term,
    private readonly witness?: () => Term,
  ) {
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
    return (this.witness?.() ?? this.body).isLive();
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

/** Puts each character of `text` in a group of its own, for a term that treats them all differently. */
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

/** Flattens a union or an intersection. A `neutral` term changes nothing, and an `absorbing` one decides all. */
function combine(Kind: typeof Either | typeof Both, terms: readonly Term[]): Term {
  const neutral = Kind === Either ? NOTHING : ANY_TEXT;
  const absorbing = Kind === Either ? ANY_TEXT : NOTHING;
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
  return combine(Either, terms);
}

/** The texts that all terms have. Like `not`, it takes only regular terms: none made by `lazy`. */
export function both(terms: readonly Term[]): Term {
  return combine(Both, terms);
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

/** The texts that contain none of these markers. */
export function textWithout(markers: readonly string[]): Term {
  const marker = either(markers.filter((text) => text !== '').map(literal));
  return not(sequence(ANY_TEXT, marker, ANY_TEXT));
}

/**
 * A term that is made on first use, so it may contain itself, except at its start. It must not be nullable.
 * `witness` is a term that has a text exactly if this one has, and is quicker to search.
 */
export function lazy(make: () => Term, witness?: () => Term): Term {
  return new Lazy(make, witness);
}

/**
 * `term`, followed by a term that `follow` makes from the text that `term` matched. This keeps a JSON
 * key or item from coming twice. `followAny` stands in while that text is unknown, and may differ from
 * the result of `follow` only from a comma on: see `Matcher`. Neither may be nullable.
 */
export function capture(term: Term, follow: (text: string) => Term, followAny: Term): Term {
  return term === NOTHING ? NOTHING : new Capture(term, '', follow, followAny);
}

export function complement(ranges: readonly Range[]): Range[] {
  const gaps: Range[] = [];
  let next = 0;
  for (const [first, last] of ranges.toSorted((a, b) => a[0] - b[0])) {
    if (first > next) gaps.push([next, first - 1]);
    next = Math.max(next, last + 1);
  }
  return next > LAST_CODE_POINT ? gaps : [...gaps, [next, LAST_CODE_POINT]];
}

export function includes(ranges: readonly Range[], character: number): boolean {
  return ranges.some(([first, last]) => character >= first && character <= last);
}

export function codePointsOf(text: string): number[] {
  return Array.from(text, (character) => character.codePointAt(0) ?? 0);
}
