import { at } from '../../shared/lists.ts';

const LONGEST_MATCH = 16;
/** How often a guess is right at first, after a match of 1, 2, up to 4, up to 8, and more tokens. */
const USUAL_RATES = [0.2, 0.35, 0.5, 0.65, 0.8];
/** Of how many tries each of those is worth, and how much of a count is left after the next try. */
const PRIOR_TRIES = 3;
const MEMORY = 0.95;
/** The times and rates are estimates, so a smaller gain is none. */
const LEAST_GAIN = 1.05;
/** A match this long shows where the text is being copied from. */
const COPYING = 3;

/**
 * Guesses the next tokens from what followed the latest ones before, in the prompt or the answer.
 * Every token tests the first guess, sent or not, so it knows how good they are at no cost.
 */
export class Guesser {
  private readonly tokens: number[];
  private readonly counts = USUAL_RATES.map(() => ({ hits: 0, tries: 0 }));
  /** Where the guesses come from, and how many tokens before that place match the latest. */
  private source = 0;
  private matched = 0;
  /** Where copying would go on after a changed word. */
  private anchor = 0;

  constructor(prompt: readonly number[]) {
    this.tokens = [...prompt];
  }

  add(token: number): void {
    if (this.matched > 0) {
      const count = at(this.counts, classOf(this.matched));
      count.hits = MEMORY * count.hits + Number(this.tokens[this.source] === token);
      count.tries = MEMORY * count.tries + 1;
    }
    this.tokens.push(token);
    this.findSource();
  }

  /** As many as promise the most tokens a second, given each number's cost; none if guessing loses. */
  guess(most: number, costOf: (guesses: number) => number): number[] {
    const { tokens, source, matched } = this;
    const guesses: number[] = [];
    let [chance, expected] = [1, 1];
    let best = { count: 0, gain: LEAST_GAIN };
    while (matched > 0 && guesses.length < most) {
      chance *= this.rateAfter(matched + guesses.length);
      expected += chance;
      // A text that repeats itself runs on into the guesses.
      const index = source + guesses.length;
      guesses.push(tokens[index] ?? at(guesses, index - tokens.length));
      const gain = expected / costOf(guesses.length);
      if (gain > best.gain) best = { count: guesses.length, gain };
    }
    return guesses.slice(0, best.count);
  }

  private rateAfter(matched: number): number {
    const kind = classOf(matched);
    const { hits, tries } = at(this.counts, kind);
    return (hits + PRIOR_TRIES * at(USUAL_RATES, kind)) / (tries + PRIOR_TRIES);
  }

  /** The longest match; of several, the nearest to where the text was last copied from. */
  private findSource(): void {
    const { tokens } = this;
    const last = tokens.length - 1;
    const distance = (source: number): number => Math.abs(source - this.anchor - 1);
    this.matched = 0;
    for (let end = 0; end < last; end++) {
      let length = 0;
      while (
        length < LONGEST_MATCH &&
        length <= end &&
        tokens[end - length] === tokens[last - length]
      )
        length++;
      if (length === 0 || length < this.matched) continue;
      if (length > this.matched || distance(end + 1) < distance(this.source))
        [this.source, this.matched] = [end + 1, length];
    }
    this.anchor = this.matched >= COPYING ? this.source : this.anchor + 1;
  }
}

function classOf(matched: number): number {
  return Math.ceil(Math.log2(Math.min(matched, LONGEST_MATCH)));
}
