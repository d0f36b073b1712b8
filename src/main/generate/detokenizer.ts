/** Enough of the prompt to tell whether the first token starts with a space. */
const PROMPT_CONTEXT_TOKENS = 5;
/** A character has at most four bytes. Beyond this many tokens, what is broken stays broken. */
const MAX_HELD_TOKENS = 8;

/**
 * Turns tokens into text as they come. A token's text depends on its neighbours, so each is decoded
 * after those just before it; and a character that is split over tokens waits for its end.
 */
export class Detokenizer {
  private context: number[];
  private held: number[] = [];

  constructor(
    private readonly decode: (lists: number[][]) => Promise<string[]>,
    prompt: readonly number[],
  ) {
    this.context = prompt.slice(-PROMPT_CONTEXT_TOKENS);
  }

  push(token: number): Promise<string> {
    this.held.push(token);
    return this.release(this.held.length >= MAX_HELD_TOKENS);
  }

  flush(): Promise<string> {
    return this.held.length === 0 ? Promise.resolve('') : this.release(true);
  }

  private async release(evenIfBroken: boolean): Promise<string> {
    const [before = '', all = ''] = await this.decode([
      this.context,
      [...this.context, ...this.held],
    ]);
    if (!evenIfBroken && all.endsWith('\uFFFD')) return '';
    const text = all.slice(before.length);
    // A skipped special token is no context: the next token would lose its leading space.
    if (text !== '') this.context = this.held;
    this.held = [];
    return text;
  }
}
