import { at } from '../../shared/lists.ts';

const LONGEST_MATCH = 16;
/** How often a draft token is right at first, after a match of 1, 2, up to 4, up to 8, and more tokens. */
const USUAL_RATES = [0.2, 0.35, 0.5, 0.65, 0.8];
/** How many tries each of those rates counts as; and the share of a count that is left after each new try. */
const PRIOR_TRIES = 3;
const MEMORY = 0.95;
/** The times and rates are estimates, so a smaller gain is none. */
const LEAST_GAIN = 1.05;
/** What one more token adds to a step's time, until that has been measured. */
const USUAL_SHARE = 0.1;
/** In a batch it adds at least this, since the products are then bound by computing and not by memory. */
const LEAST_BATCH_SHARE = 0.25;
/** While no drafts are sent, a measurement fades, so that one slow spell doesn't end them for good. */
const FADING = 0.002;
/** How much of a new measurement is taken in. */
const GAIN = 0.2;
/** A match this long shows where the text is being copied from. */
const COPYING = 3;

/**
 * Prompt lookup: proposes the tokens that followed the latest ones before, in the prompt or the answer.
 * Each new token shows whether a proposal would have been right, so it learns its rate at no cost.
 */
export class Drafter {
  private readonly tokens: number[];
  private readonly counts = USUAL_RATES.map(() => ({ hits: 0, tries: 0 }));
  /** Where the draft is copied from, and how many tokens before that place match the latest. */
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

  /** The draft that promises the most tokens a second, given each length's cost. Empty if none gains. */
  propose(most: number, costOf: (count: number) => number): number[] {
    const { tokens, source, matched } = this;
    const draft: number[] = [];
    let [chance, expected] = [1, 1];
    let best = { count: 0, gain: LEAST_GAIN };
    while (matched > 0 && draft.length < most) {
      chance *= this.rateAfter(matched + draft.length);
      expected += chance;
      // A text that repeats itself runs on into the draft itself.
      const index = source + draft.length;
      draft.push(tokens[index] ?? at(draft, index - tokens.length));
      const gain = expected / costOf(draft.length);
      if (gain > best.gain) best = { count: draft.length, gain };
    }
    return draft.slice(0, best.count);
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

/** What a draft adds to the time of a step on one route. Behind a slow link, that is next to nothing. */
export class DraftCost {
  private plainMs: number | undefined;
  private readonly usualShare: number;
  private share: number;

  constructor(
    /** With recurrent state, the accepted start of a rejected draft is computed a second time. */
    private readonly mayBeRefed = false,
    /** What one more token reads of experts that the others have not chosen, as a share of a step. */
    expertShare = 0,
  ) {
    this.share = this.usualShare = Math.max(USUAL_SHARE, expertShare);
  }

  /** The time for a draft of `count` tokens, as a multiple of a step without one. */
  of(count: number): number {
    if (count === 0) return 1;
    if (this.plainMs === undefined) return Infinity;
    return 1 + this.share * unitsOf(count) * (this.mayBeRefed ? 2 : 1);
  }

  /** The same for one of a batch's sequences, counting the time that its draft costs all the others. */
  inBatch(count: number, sequences: number): number {
    const share = Math.max(this.share, LEAST_BATCH_SHARE);
    return 1 + (sequences * share * count) / (1 + share * (sequences - 1));
  }

  note(count: number, elapsedMs: number): void {
    const plainMs = this.plainMs ?? elapsedMs;
    // A step that something else held up says little.
    const takenMs = Math.min(elapsedMs, 2 * plainMs * this.of(this.plainMs ? count : 0));
    if (count === 0) {
      this.plainMs = Math.min(plainMs + GAIN * (takenMs - plainMs), 2 * takenMs);
      this.share += FADING * (Math.min(this.usualShare, this.share) - this.share);
    } else {
      const share = (takenMs / plainMs - 1) / unitsOf(count);
      this.share = Math.max(this.share + GAIN * (share - this.share), 0);
    }
  }
}

/** The first draft token counts twice: with it, a product leaves its faster path for a single row. */
function unitsOf(count: number): number {
  return count + 1;
}
