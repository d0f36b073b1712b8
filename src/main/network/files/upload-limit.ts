import { StagecoachError } from '../../../shared/errors.ts';
import { KIB, parseSize } from '../../../shared/sizes.ts';
import { SerialQueue } from '../../../shared/waiting.ts';
import { FETCH_PIECE_BYTES } from '../methods.ts';

/** The most that may leave in one burst, as time at the full rate. A changed limit holds as soon. */
const BURST_MS = 100;

/** Holds the weights that this host sends and the packets that it relays, to all peers together, to `lend_upload`. */
export class UploadLimit {
  private readonly turns = new SerialQueue();
  private readonly pieces = new SerialQueue();
  private creditBytes = 0;
  private creditedAtMs = performance.now();

  constructor(private readonly limit: () => string | null) {}

  get isSet(): boolean {
    return this.limit() !== null;
  }

  get isZero(): boolean {
    return this.bytesPerSecond() === 0;
  }

  /** How much a peer should ask for at once, so that no request waits until it times out. */
  get pieceBytes(): number {
    const burstBytes = Math.floor((this.bytesPerSecond() * BURST_MS) / 1000);
    return Math.min(Math.max(burstBytes, KIB), FETCH_PIECE_BYTES);
  }

  /** Resolves when a piece of a file may be sent. */
  pass(bytes: number, signal: AbortSignal): Promise<void> {
    return this.pieces.run(() => this.passPackets(bytes, signal));
  }

  /** The same for packets. They wait behind one piece at most, or their link would seem silent. */
  passPackets(bytes: number, signal: AbortSignal): Promise<void> {
    return this.turns.run(async () => {
      for (;;) {
        signal.throwIfAborted();
        const bytesPerMs = this.bytesPerSecond() / 1000;
        if (bytesPerMs === Infinity) return;
        if (bytesPerMs === 0) {
          const message = 'The host that has the model sends no weights: its upload limit is 0.';
          throw new StagecoachError('forbidden', message, 'Raise "lend_upload" there.');
        }
        const nowMs = performance.now();
        const earnedBytes = this.creditBytes + (nowMs - this.creditedAtMs) * bytesPerMs;
        this.creditBytes = Math.min(earnedBytes, Math.max(bytes, bytesPerMs * BURST_MS));
        this.creditedAtMs = nowMs;
        if (this.creditBytes >= bytes) break;
        const waitMs = Math.min(Math.ceil((bytes - this.creditBytes) / bytesPerMs), BURST_MS);
        await new Promise((resolve) => setTimeout(resolve, waitMs));
      }
      this.creditBytes -= bytes;
    });
  }

  private bytesPerSecond(): number {
    const limit = this.limit();
    return limit === null ? Infinity : (parseSize(limit, 0) ?? 0);
  }
}
