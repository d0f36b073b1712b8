/** Passes text on up to the first stop string, holding back whatever may be the start of one. */
export class StopFilter {
  hasStopped = false;
  private readonly stops: readonly string[];
  private held = '';

  constructor(stops: readonly string[]) {
    this.stops = stops.filter((stop) => stop !== '');
  }

  /** The text that is now certain to be part of the answer. */
  push(text: string): string {
    if (this.hasStopped) return '';
    const pending = this.held + text;
    const matches = this.stops.map((stop) => pending.indexOf(stop)).filter((index) => index >= 0);
    this.hasStopped = matches.length > 0;
    let end = this.hasStopped ? Math.min(...matches) : 0;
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
