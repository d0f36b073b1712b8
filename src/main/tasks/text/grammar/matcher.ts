import { LRUCache } from 'lru-cache';
import {
  countRemembered,
  forgetRemembered,
  LAST_CODE_POINT,
  NOTHING,
  SURROGATES,
  type Range,
  type Term,
} from './terms.ts';

const COMMA = 0x2c;
const KEPT_MASKS = 128;
/** A state takes 1 KiB of the table. */
const MOST_STATES = 20_000;
const MOST_REMEMBERED = 500_000;
/** The code points that take two, three and four bytes. */
const BY_LENGTH: readonly Range[] = [
  [0x80, 0x7ff],
  [0x800, 0xffff],
  [0x10000, LAST_CODE_POINT],
];
const [UNKNOWN, DEAD] = [0, 1];

/** Tokens in the order of their bytes, so that each shares the work on its start with the one before. */
class TokenList {
  readonly ids: Int32Array;
  readonly bytes: Buffer;
  /** Where each token starts in `bytes`, and where the last one ends. */
  readonly starts: Int32Array;
  /** How many of its first bytes each token shares with the previous one. */
  readonly common: Int32Array;

  constructor(all: readonly Buffer[], takes: (token: Buffer) => boolean) {
    const tokens = all
      .flatMap((token, id) => (takes(token) ? [{ id, text: token.toString('latin1') }] : []))
      .sort((a, b) => (a.text < b.text ? -1 : 1));
    this.ids = Int32Array.from(tokens, ({ id }) => id);
    this.bytes = Buffer.from(tokens.map(({ text }) => text).join(''), 'latin1');
    let end = 0;
    this.starts = Int32Array.from([0, ...tokens.map(({ text }) => (end += text.length))]);
    this.common = Int32Array.from(tokens, ({ text }, index) => {
      const before = tokens[index - 1]?.text ?? '';
      let length = 0;
      while (length < text.length && text[length] === before[length]) length++;
      return length;
    });
  }
}

/** A term, and how far the bytes of its next character have come. */
interface State {
  readonly term: Term;
  /** How many bytes the character still lacks. */
  readonly lacking: number;
  /** The code points that the character may become. Undefined if all lead to `term`. */
  readonly range?: Range;
}

/** Follows a text token by token, and tells after which next tokens the text can still fit a term. */
export class Matcher {
  // The text that a capture remembers matters only after a comma. So the few tokens with a comma are
  // tried on the exact state. All others are tried on the state without captures, which recurs often
  // enough for its masks to be cached.
  private readonly withComma: TokenList;
  private readonly others: TokenList;
  private readonly masks = new LRUCache<string, Uint8Array>({ max: KEPT_MASKS });
  private states: State[] = [];
  private numbers = new Map<Term | string, number>();
  /** For each state and byte, the next state. */
  private table = new Int32Array();
  private term = NOTHING;
  /** The bytes of an unfinished character. */
  private pending: number[] = [];

  /** `tokens` are the bytes of each id. An empty one is never allowed. */
  constructor(private readonly tokens: readonly Buffer[]) {
    this.withComma = new TokenList(tokens, (token) => token.includes(COMMA));
    this.others = new TokenList(tokens, (token) => token.length > 0 && !token.includes(COMMA));
    this.forget();
  }

  get mayEnd(): boolean {
    return this.term.isNullable && this.pending.length === 0;
  }

  start(term: Term): void {
    this.term = term;
    this.pending = [];
  }

  /** Takes a token that the last mask allowed. */
  accept(token: number): void {
    for (const byte of this.tokens[token] ?? []) {
      const [lead = 0] = (this.pending = [...this.pending, byte]);
      if (this.pending.length <= bytesAfter(lead)) continue;
      this.term = this.term.afterText(Buffer.from(this.pending.splice(0)).toString());
    }
  }

  /** One bit for each token, set if it may come next. */
  mask(): Uint8Array {
    if (this.states.length > MOST_STATES || countRemembered() > MOST_REMEMBERED) this.forget();
    const stateOf = (term: Term): number =>
      this.pending.reduce((state, byte) => this.step(state, byte), this.whole(term));
    const forgetful = stateOf(this.term.withoutCaptures());
    const key = String(forgetful);
    const blank = (): Uint8Array => new Uint8Array(Math.ceil(this.tokens.length / 8));
    const most = this.masks.get(key) ?? this.mark(this.others, forgetful, blank());
    this.masks.set(key, most);
    return this.mark(this.withComma, stateOf(this.term), most.slice());
  }

  /** Empties all caches, but keeps the place in the text. */
  forget(): void {
    forgetRemembered();
    const dead = { term: NOTHING, lacking: 0 };
    this.masks.clear();
    this.states = [dead, dead];
    this.numbers = new Map();
    this.table = new Int32Array(256 * 256);
  }

  /** Sets the bit of each token of the list that can follow the state `from`. */
  private mark(list: TokenList, from: number, mask: Uint8Array): Uint8Array {
    const { ids, bytes, starts, common } = list;
    // The state after each byte of the previous token, as far as that token was allowed.
    const path = [from];
    let reached = 0;
    for (let index = 0; index < ids.length; index++) {
      let depth = common[index] ?? 0;
      if (depth > reached) continue;
      const start = starts[index] ?? 0;
      const length = (starts[index + 1] ?? 0) - start;
      for (let state = path[depth] ?? DEAD; depth < length; path[++depth] = state) {
        state = this.step(state, bytes[start + depth] ?? 0);
        if (state === DEAD) break;
      }
      reached = depth;
      const id = ids[index] ?? 0;
      if (depth === length) mask[id >> 3] = (mask[id >> 3] ?? 0) | (1 << (id & 7));
    }
    return mask;
  }

  private step(state: number, byte: number): number {
    const known = this.table[state * 256 + byte] ?? UNKNOWN;
    if (known !== UNKNOWN) return known;
    const from = this.states[state];
    const next = from ? this.follow(from, byte) : DEAD;
    this.table[state * 256 + byte] = next;
    return next;
  }

  private follow({ term, lacking, range }: State, byte: number): number {
    const isContinuation = byte >> 6 === 0b10;
    if (isContinuation !== lacking > 0) return DEAD;
    if (byte < 0x80) return this.whole(term.after(term.alphabet.sampleOf(byte)));
    if (isContinuation && !range) return this.numberOf({ term, lacking: lacking - 1 });
    const left = isContinuation ? lacking - 1 : bytesAfter(byte);
    const size = 64 ** left;
    const [least, most] = range ?? BY_LENGTH[left - 1] ?? [0, -1];
    const start = range
      ? least - (least % (size * 64)) + (byte & 0x3f) * size
      : (byte & (0x7f >> (left + 1))) * size;
    const next: Range = [Math.max(least, start), Math.min(most, start + size - 1)];
    const samples = term.alphabet.samplesIn(next);
    const live = samples
      .filter((sample) => sample !== SURROGATES[0])
      .map((sample) => term.after(sample))
      .find((after) => after.isLive());
    if (!live) return DEAD;
    const isUniform = samples.length === 1 && next[1] - next[0] + 1 === size;
    if (isUniform || left === 0) return this.numberOf({ term: live, lacking: left });
    return this.numberOf({ term, lacking: left, range: next });
  }

  private whole(term: Term): number {
    return term.isLive() ? this.numberOf({ term, lacking: 0 }) : DEAD;
  }

  private numberOf(state: State): number {
    const { term, lacking, range } = state;
    const key = lacking === 0 ? term : `${term.id} ${lacking} ${range?.[0]}`;
    let number = this.numbers.get(key);
    if (number !== undefined) return number;
    this.numbers.set(key, (number = this.states.push(state) - 1));
    if (this.table.length <= number * 256) {
      const larger = new Int32Array(this.table.length * 2);
      larger.set(this.table);
      this.table = larger;
    }
    return number;
  }
}

/** How many bytes of a UTF-8 character follow its first. */
function bytesAfter(lead: number): number {
  return Math.max(0, Math.clz32(~lead << 24) - 1);
}
