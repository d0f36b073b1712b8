/** What one more token adds to a step, until that has been measured. */
const USUAL_SHARE = 0.1;
/** Without steps that guess, a measurement fades, so that one slow spell doesn't end guessing for good. */
const FADING = 0.002;
/** How much of a new measurement is taken in. */
const GAIN = 0.2;

/** What guesses add to the time of a step on one route. Behind a slow link, that is next to nothing. */
export class GuessCost {
  private plainMs: number | undefined;
  private share = USUAL_SHARE;

  /** As a multiple of a step without any. */
  of(guesses: number): number {
    if (guesses === 0) return 1;
    return this.plainMs === undefined ? Infinity : 1 + this.share * unitsOf(guesses);
  }

  note(guesses: number, elapsedMs: number): void {
    const plainMs = this.plainMs ?? elapsedMs;
    // A step that something else held up says little.
    const takenMs = Math.min(elapsedMs, 2 * plainMs * this.of(this.plainMs ? guesses : 0));
    if (guesses === 0) {
      this.plainMs = Math.min(plainMs + GAIN * (takenMs - plainMs), 2 * takenMs);
      this.share += FADING * (Math.min(USUAL_SHARE, this.share) - this.share);
    } else {
      const share = (takenMs / plainMs - 1) / unitsOf(guesses);
      this.share = Math.max(this.share + GAIN * (share - this.share), 0);
    }
  }
}

/** The first guess counts twice: with it, the runtime leaves its kernels for a single token. */
function unitsOf(guesses: number): number {
  return guesses + 1;
}
