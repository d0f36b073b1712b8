import Protomux from 'protomux';

/**
 * Channels over a stream that anyone may write to. Protomux takes a TypeError or a RangeError for a
 * fault of the program, and throws it where nothing can catch it. Garbled messages cause both.
 */
export class Mux extends Protomux {
  override _safeDestroy(): void {
    this.destroy();
  }
}
