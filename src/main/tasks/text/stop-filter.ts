/** Passes text on up to the first stop string, holding back whatever may be the start of one. */
export class StopFilter {
  hasStopped = false;
  private readonly stops: readonly string[];
  private held = '';

  constructor(
    stops: readonly string[],
    private readonly keepsStop = false,
  ) {
    this.stops = stops.filter((stop) => stop !== '');
  }

  /** The text that is now certain to be part of the answer. */
  push(text: string): string {
    if (this.hasStopped) return '';
    const pending = this.held + text;
    // The first to be complete counts, so it makes no difference where the text is cut into tokens.
    const [match] = this.stops
      .map((stop) => ({ start: pending.indexOf(stop), length: stop.length }))
      .filter(({ start }) => start >= 0)
      .sort((a, b) => a.start + a.length - (b.start + b.length) || a.start - b.start);
    this.hasStopped = match !== undefined;
    let end = match ? match.start + (this.keepsStop ? match.length : 0) : 0;
    while (!this.hasStopped && end < pending.length && !this.mayStart(pending.slice(end))) end++;
    this.held = this.hasStopped ? '' : pending.slice(end);
    return pending.slice(0, end);
  }

  /** At the end: what was held back for a stop string that never came. */
  flush(): string {
    return this.held;
  }

  private mayStart(text: string): boolean {
    return this.stops.some((stop) => stop.startsWith(text));
  }
}
