/** A step of reading. It yields whenever it needs more text, and is resumed once some has come. */
export type Reading<Result = void> = Generator<void, Result, void>;

/** Lets a parser be written as if it had the whole text. No result depends on how the text is cut. */
export class TextReader {
  /** What has come and has not been taken yet. */
  held = '';

  take(length: number): string {
    const text = this.held.slice(0, length);
    this.held = this.held.slice(length);
    return text;
  }

  /** The next character, which stays. */
  *peek(): Reading<string> {
    while (this.held === '') yield;
    return this.held.charAt(0);
  }

  /** Drops characters for as long as they fit. */
  *skip(character: RegExp): Reading {
    while (character.test(yield* this.peek())) this.take(1);
  }

  /** Which of these texts comes next, if any. It stays. */
  *sees(texts: readonly string[]): Reading<string | undefined> {
    for (; ; yield) {
      const found = texts.find((text) => this.held.startsWith(text));
      if (found !== undefined || !texts.some((text) => text.startsWith(this.held))) return found;
    }
  }

  /** Takes one of these texts, if it comes next. */
  *takes(texts: readonly string[]): Reading<string | undefined> {
    const found = yield* this.sees(texts);
    this.take(found?.length ?? 0);
    return found;
  }

  /** Waits until a pattern fits the start of the text, and takes that. More text must not change the match. */
  *match(pattern: RegExp): Reading<string> {
    for (; ; yield) {
      const [found] = pattern.exec(this.held) ?? [];
      if (found !== undefined) return this.take(found.length);
    }
  }

  /**
   * Passes on the text before the first of these markers, as soon as it is certain to be no part of
   * one. The marker is returned, and stays. With `trims`, the white space before it is dropped.
   */
  *until(markers: readonly string[], pass: (text: string) => void, trims = false): Reading<string> {
    for (; ; yield) {
      const start = Math.min(this.held.length, ...markers.map((marker) => this.startOf(marker)));
      const found = markers.find((marker) => this.held.startsWith(marker, start));
      const text = this.take(trims ? this.held.slice(0, start).trimEnd().length : start);
      if (text !== '') pass(text);
      if (found === undefined) continue;
      this.take(start - text.length);
      return found;
    }
  }

  /** Where a marker is, or may be beginning; or else the end of what is held. */
  private startOf(marker: string): number {
    const { held } = this;
    const found = held.indexOf(marker);
    let start = found >= 0 ? found : Math.max(0, held.length - marker.length);
    while (found < 0 && !marker.startsWith(held.slice(start))) start++;
    return start;
  }
}
