import Protomux from 'protomux';

/** Twice the leases of a link. Protomux would take as many as fit in a message: millions. */
const MAX_OPENINGS_AT_ONCE = 256;

/**
 * Channels over a stream that anyone may write to. Protomux takes a TypeError or a RangeError for a
 * fault of the program, and throws it where nothing can catch it. Garbled messages cause both.
 */
export class Mux extends Protomux {
  private openings = 0;

  override _safeDestroy(): void {
    this.destroy();
  }

  override _onopensession(state: unknown): unknown {
    if (this.openings === 0) setImmediate(() => (this.openings = 0));
    if (++this.openings > MAX_OPENINGS_AT_ONCE) throw new Error('Too many channels at once');
    return super._onopensession(state);
  }
}
