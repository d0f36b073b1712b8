/** Passes text on up to the first stop string, holding back whatever may be the start of one. */
export class StopFilter {
  /** The stop string that has ended the text. */
  found: string | undefined;
  private readonly stops: readonly string[];
  private held = '';

  constructor(
    stops: readonly string[],
    private readonly keepsStop = false,
  ) {
    this.stops = stops.filter((stop) => stop !== '');
  }

  get hasStopped(): boolean {
    return this.found !== undefined;
  }

  /** The text that is now certain to be part of the answer. */
  push(text: string): string {
    if (this.hasStopped) return '';
    const pending = this.held + text;
    // The stop string that ends first wins, so it makes no difference how the text is cut into tokens.
    const [match] = this.stops
      .map((stop) => ({ stop, start: pending.indexOf(stop), length: stop.length }))
      .filter(({ start }) => start >= 0)
      .sort((a, b) => a.start + a.length - (b.start + b.length) || a.start - b.start);
    this.found = match?.stop;
    let end = match ? match.start + (this.keepsStop ? match.length : 0) : 0;
    while (!match && end < pending.length && !this.mayStart(pending.slice(end))) end++;
    this.held = match ? '' : pending.slice(end);
    return pending.slice(0, end);
  }

  /** What was held back for a stop string that never came. */
  flush(): string {
    const { held } = this;
    this.held = '';
    return held;
  }

  private mayStart(text: string): boolean {
    return this.stops.some((stop) => stop.startsWith(text));
  }
}

/** Enough to hold the start of a character, and to tell whether a token starts with a space. */
const CONTEXT_TOKENS = 6;
const BROKEN = '\uFFFD';

/**
 * Turns tokens into text as they come. A token's text depends on its neighbours, so each is decoded
 * after those just before it; and a character that is split over tokens waits for its end.
 */
export class Detokenizer {
  private context: number[];
  /** How much of the context's text has been passed on. Undefined while the context is the prompt's. */
  private passed: number | undefined;
  private isInCharacter = false;

  constructor(
    private readonly decode: (lists: number[][]) => Promise<string[]>,
    prompt: readonly number[],
    /** A token's text if that depends on no neighbour, or else nothing. */
    private readonly plainText: (token: number) => string = () => '',
  ) {
    const plain = prompt.slice(-1).map(plainText).join('');
    this.context = prompt.slice(plain === '' ? -CONTEXT_TOKENS : -1);
    if (plain !== '') this.passed = plain.length;
  }

  async push(token: number): Promise<string> {
    if (this.passed === undefined) {
      const [before = ''] = await this.decode([this.context]);
      // A prompt that is cut inside a character would take the answer's first bytes for itself.
      if (before.endsWith(BROKEN)) this.context = [];
      this.passed = before.endsWith(BROKEN) ? 0 : before.length;
    }
    const plain = this.isInCharacter ? '' : this.plainText(token);
    if (plain !== '') {
      [this.context, this.passed] = [[token], plain.length];
      return plain;
    }
    this.context.push(token);
    const shorter = this.context.slice(-CONTEXT_TOKENS);
    const [all = '', tail = ''] = await this.decode([this.context, shorter]);
    this.isInCharacter = all.endsWith(BROKEN);
    const waiting = Number(this.isInCharacter);
    const text = all.slice(this.passed, all.length - waiting);
    // Skipped special tokens must not push out the context, or the next token would lose its leading space.
    if (text !== '') [this.context, this.passed] = [shorter, tail.length - waiting];
    return text;
  }

  /** At the end: the mark of a character that was never finished. */
  flush(): string {
    return this.isInCharacter ? BROKEN : '';
  }
}
