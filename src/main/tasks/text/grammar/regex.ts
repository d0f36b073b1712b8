import { RegExpParser, type AST } from '@eslint-community/regexpp';
import { messageOf } from '../../../../shared/errors.ts';
import {
  ANY_TEXT,
  both,
  Both,
  characters,
  codePointsOf,
  complement,
  either,
  Either,
  EMPTY,
  LAST_CODE_POINT,
  not,
  Not,
  NOTHING,
  repeat,
  Repeat,
  sequence,
  Sequence,
  sequenceOf,
  share,
  Term,
  type Range,
} from './terms.ts';

/** Stands in for a character where the text ends. */
const END = -1;
const span = (first: string, last = first): Range => [first.charCodeAt(0), last.charCodeAt(0)];
const each = (text: string): Range[] => Array.from(text, (character) => span(character));
const WORD = [span('0', '9'), span('A', 'Z'), span('_'), span('a', 'z')];
const LINE_ENDS = each('\n\r\u2028\u2029');
const SPACES = [span('\u2000', '\u200a'), ...each('\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff')];
const SETS = { digit: [span('0', '9')], space: [...SPACES, ...LINE_ENDS], word: WORD };

type Flags = Readonly<Record<'ignoreCase' | 'dotAll' | 'multiline', boolean>>;

/** The texts that a pattern matches as a whole, with `.` for any character. */
export function wholeMatchOf(pattern: string): Term {
  return share(`whole ${pattern}`, () => new Translation(pattern, true).term);
}

/** The texts in which a pattern is found, as JSON Schema means it. */
export function searchOf(pattern: string): Term {
  return share(`search ${pattern}`, () => new Translation(pattern, false).term);
}

/** A lookahead's condition is a term for the rest of the text. A lookbehind's is an index into `Match.behind`. */
class Lookaround extends Term {
  constructor(
    readonly condition: Term | number,
    readonly holds: boolean,
  ) {
    super(false, 0, true);
  }
  addSets(): void {
    throw new Error('A lookaround is outside its match.');
  }
  protected derive(): Term {
    throw new Error('A lookaround is outside its match.');
  }
}

/** A pattern with lookarounds, part way through a text. `behind` has each lookbehind's state. */
class Match extends Term {
  private constructor(
    private readonly term: Term,
    private readonly behind: readonly Term[],
    private readonly sets: ReadonlySet<Term>,
  ) {
    super(resolve(term, END, behind) === ANY_TEXT, term.shortest);
  }

  static of(term: Term, behind: readonly Term[], sets: ReadonlySet<Term>): Term {
    if (!term.looksAround) return term;
    const key = `match ${term.id} ${behind.map(({ id }) => id).join()}`;
    return share(key, () => new Match(term, behind, sets));
  }

  addSets(sets: Set<Term>): void {
    for (const set of this.sets) sets.add(set);
  }

  protected derive(character: number): Term {
    const after = (term: Term): Term => resolve(term, character, this.behind);
    return Match.of(after(this.term), this.behind.map(after), this.sets);
  }
}

/** The derivative of a term with lookarounds. At `END`, `ANY_TEXT` means a match and `NOTHING` means none. */
function resolve(whole: Term, character: number, behind: readonly Term[]): Term {
  const known = new Map<Term, Term>();
  const after = (term: Term): Term => {
    if (!term.looksAround && character !== END) return term.after(character);
    if (!term.looksAround) return term.isNullable ? ANY_TEXT : NOTHING;
    const found = known.get(term);
    if (found) return found;
    // A loop that comes round without taking a character adds nothing.
    known.set(term, NOTHING);
    const next = expand(term);
    known.delete(term);
    return next;
  };
  const expand = (term: Term): Term => {
    if (term instanceof Both) return both(term.terms.map(after));
    if (term instanceof Not) return not(after(term.term));
    const { head, rest } = term instanceof Sequence ? term : { head: term, rest: EMPTY };
    if (head instanceof Lookaround) {
      const { condition, holds } = head;
      const met =
        typeof condition === 'number'
          ? resolve(behind[condition] ?? NOTHING, END, behind)
          : after(condition);
      const required = holds ? met : not(met);
      return required === NOTHING ? NOTHING : both([required, after(rest)]);
    }
    if (head instanceof Either && head.looksAround)
      return either(head.terms.map((choice) => after(sequence(choice, rest))));
    if (head instanceof Repeat && head.looksAround) {
      const again = after(sequence(head.term, head.rest, rest));
      return head.least === 0 ? either([again, after(rest)]) : again;
    }
    const within = character === END ? NOTHING : sequence(head.after(character), rest);
    return head.isNullable ? either([within, after(rest)]) : within;
  };
  return after(whole);
}

/** Turns a pattern's syntax tree into a term. */
class Translation {
  readonly term: Term;
  private readonly behind: Term[] = [];
  private readonly sets = new Set<Term>();
  private isBehind = false;

  constructor(
    private readonly source: string,
    isWhole: boolean,
  ) {
    const [, letters = '', pattern = ''] = /^(?:\(\?([imsu]+)\))?(.*)$/s.exec(source) ?? [];
    const flags = {
      ignoreCase: letters.includes('i'),
      dotAll: isWhole || letters.includes('s'),
      multiline: letters.includes('m'),
    };
    const margin = isWhole ? EMPTY : ANY_TEXT;
    // ^ or $ at an edge only removes the free text on that side, so most patterns need no lookaround.
    const choices = parse(pattern).alternatives.map(({ elements }) => {
      const isAnchor = (index: number, kind: string): boolean => {
        const element = elements.at(index);
        return !flags.multiline && element?.type === 'Assertion' && element.kind === kind;
      };
      const [starts, ends] = [isAnchor(0, 'start'), isAnchor(-1, 'end')];
      const inner = elements.slice(starts ? 1 : 0, ends ? -1 : undefined);
      const terms = inner.map((element) => this.element(element, flags));
      return sequenceOf([starts ? EMPTY : margin, ...terms, ends ? EMPTY : margin]);
    });
    this.term = Match.of(either(choices), this.behind, this.sets);
  }

  private choices(alternatives: readonly AST.Alternative[], flags: Flags): Term {
    return either(
      alternatives.map(({ elements }) =>
        sequenceOf(elements.map((element) => this.element(element, flags))),
      ),
    );
  }

  private element(element: AST.Element, flags: Flags): Term {
    switch (element.type) {
      case 'Group': {
        const { add, remove } = element.modifiers ?? {};
        const flag = (name: keyof Flags): boolean =>
          !remove?.[name] && (add?.[name] || flags[name]);
        return this.choices(element.alternatives, {
          ignoreCase: flag('ignoreCase'),
          dotAll: flag('dotAll'),
          multiline: flag('multiline'),
        });
      }
      case 'CapturingGroup':
        return this.choices(element.alternatives, flags);
      case 'Quantifier':
        return repeat(this.element(element.element, flags), element.min, element.max);
      case 'Assertion':
        return this.assertion(element, flags);
      case 'Backreference':
        throw this.unenforceable(`the backreference ${element.raw}`);
      default:
        return this.oneOf(rangesOf(element, flags));
    }
  }

  private assertion(assertion: AST.Assertion, flags: Flags): Term {
    const lineEnd = (): Term => (flags.multiline ? this.oneOf(LINE_ENDS) : NOTHING);
    switch (assertion.kind) {
      case 'start':
        return this.lookBehind(either([EMPTY, sequence(ANY_TEXT, lineEnd())]), true);
      case 'end':
        return this.lookAhead(either([EMPTY, sequence(lineEnd(), ANY_TEXT)]), true);
      case 'word': {
        const word = this.oneOf(WORD);
        const edge = (isAfterWord: boolean): Term =>
          sequence(
            this.lookBehind(sequence(ANY_TEXT, word), isAfterWord),
            this.lookAhead(sequence(word, ANY_TEXT), isAfterWord === assertion.negate),
          );
        return either([edge(true), edge(false)]);
      }
      case 'lookahead': {
        const inner = this.choices(assertion.alternatives, flags);
        return this.lookAhead(sequence(inner, ANY_TEXT), !assertion.negate);
      }
      case 'lookbehind': {
        const wasBehind = this.isBehind;
        this.isBehind = true;
        const inner = this.choices(assertion.alternatives, flags);
        this.isBehind = wasBehind;
        return this.lookBehind(sequence(ANY_TEXT, inner), !assertion.negate);
      }
    }
  }

  private lookAhead(rest: Term, holds: boolean): Term {
    if (this.isBehind) throw this.unenforceable('a lookahead, $ or \\b within a lookbehind');
    return new Lookaround(rest, holds);
  }

  private lookBehind(past: Term, holds: boolean): Term {
    if (!this.behind.includes(past)) this.behind.push(past);
    return new Lookaround(this.behind.indexOf(past), holds);
  }

  private oneOf(ranges: readonly Range[]): Term {
    const term = characters(ranges);
    this.sets.add(term);
    return term;
  }

  private unenforceable(what: string): Error {
    return new Error(`${what} in ${this.source.slice(0, 100)} can't be enforced`);
  }
}

/** Reads JavaScript's syntax by code points, with the spellings that Python and Rust add. */
function parse(pattern: string): AST.Pattern {
  const escaped = (text: string): string => `\\u{${codePointsOf(text)[0]?.toString(16)}}`;
  const anchors: Record<string, string> = { A: '(?<![^])', Z: '(?![^])', z: '(?![^])' };
  const inClass = (text: string): string =>
    text
      .replace(/\\([^\dA-Za-z])|\\./gsu, (all, sign?: string) => (sign ? escaped(sign) : all))
      // Beside a class such as \w, a hyphen makes no range.
      .replace(/(?<=\\[dsw])-|-(?=\\[dsw])/gi, escaped('-'));
  const pieces =
    /\\[pPu]\{[^}]*\}|\\x\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\(\?P<|\{\d+(?:,\d*)?\}|\{,\d+\}|[{}\]]/gsu;
  const source = pattern.replace(pieces, (piece) => {
    if (/^\[.*\[:[a-z]+:\]$/s.test(piece))
      throw new Error(`the POSIX class in ${piece}] can't be enforced`);
    if (piece.startsWith('[')) return inClass(piece);
    if (piece.length === 1) return escaped(piece);
    if (piece === '(?P<') return '(?<';
    return anchors[piece.slice(1)] ?? inClass(piece.replace(/^\{,/, '{0,').replace('\\x{', '\\u{'));
  });
  try {
    return new RegExpParser().parsePattern(source, 0, source.length, { unicode: true });
  } catch (error) {
    const reason = messageOf(error)
      .replace(/^.*: /s, '')
      .replace('Unterminated group', 'a parenthesis is not closed');
    const message = `${pattern.slice(0, 100)} is no regular expression: ${reason}`;
    throw new Error(message, { cause: error });
  }
}

function rangesOf(node: AST.Node, flags: Flags): Range[] {
  if (node.type === 'CharacterSet' && node.kind === 'any')
    return complement(flags.dotAll ? [] : LINE_ENDS);
  if (flags.ignoreCase) return askEngine(node.raw, 'i');
  switch (node.type) {
    case 'Character':
      return [[node.value, node.value]];
    case 'CharacterClassRange':
      return [[node.min.value, node.max.value]];
    case 'CharacterClass': {
      const ranges = node.elements.flatMap((element) => rangesOf(element, flags));
      return node.negate ? complement(ranges) : ranges;
    }
    case 'CharacterSet':
      if (node.kind === 'property') return askEngine(node.raw, '');
      return node.negate ? complement(SETS[node.kind]) : SETS[node.kind];
    default:
      return askEngine(node.raw, '');
  }
}

let everyCharacter: string | undefined;

/** Finds what a one-character pattern matches by running JavaScript's engine, which has Unicode's tables. */
function askEngine(oneCharacter: string, flags: string): Range[] {
  return share(`ranges ${flags} ${oneCharacter}`, () => {
    everyCharacter ??= Array.from({ length: (LAST_CODE_POINT + 1) / 0x800 }, (_, block) =>
      String.fromCodePoint(...Array.from({ length: 0x800 }, (_, low) => block * 0x800 + low)),
    )
      .filter((block) => block.codePointAt(0) !== 0xd800)
      .join('');
    const runs = everyCharacter.matchAll(new RegExp(`${oneCharacter}{1,4096}`, `gu${flags}`));
    return Array.from(runs, ([run]): Range => [
      run.codePointAt(0) ?? 0,
      codePointsOf(run.slice(-2)).at(-1) ?? 0,
    ]);
  });
}
