import Protomux from 'protomux';

/** Twice the leases of a link. Protomux would hold as many as fit in a message: millions. */
const MAX_UNANSWERED_CHANNELS = 256;

/**
 * Channels over a stream that anyone may write to. Protomux takes a TypeError or a RangeError for a
 * fault of the program, and throws it where nothing can catch it. Garbled messages cause both.
 */
export class Mux extends Protomux {
  override _safeDestroy(): void {
    this.destroy();
  }

  override _onopensession(state: unknown): unknown {
    if (this._remoteBacklog >= MAX_UNANSWERED_CHANNELS) throw new Error('Too many channels');
    return super._onopensession(state);
  }

  /** Protomux takes only the channels that are accepted off its count. */
  override _rejectSession(info: unknown, remoteId = 0): void {
    if (remoteId > 0) this._remoteBacklog -= 1;
    super._rejectSession(info, remoteId);
  }
}
