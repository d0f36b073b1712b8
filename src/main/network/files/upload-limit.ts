import { KIB, parseSize } from '../../../shared/sizes.ts';
import { SerialQueue } from '../../../shared/waiting.ts';
import { FETCH_PIECE_BYTES } from '../methods.ts';
import { errorOfCode } from '../peer-errors.ts';

/** A burst may hold this much time's worth of bytes. A changed limit applies within this time too. */
const BURST_MS = 100;

/** A token bucket that keeps all sent weights and relayed packets together within `lend_upload`. */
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

  /** Resolves when packets may be sent. They wait behind one piece at most, so links stay alive. */
  passPackets(bytes: number, signal: AbortSignal): Promise<void> {
    return this.turns.run(async () => {
      for (;;) {
        signal.throwIfAborted();
        const bytesPerMs = this.bytesPerSecond() / 1000;
        if (bytesPerMs === Infinity) return;
        if (bytesPerMs === 0) throw errorOfCode('forbidden');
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
