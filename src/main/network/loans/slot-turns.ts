/** A requester that waits for a slot asks far more often than this. */
const PATIENCE_MS = 1_000;

/** Gives a stage's free slots to requesters in the order in which they began to wait. */
export class SlotTurns {
  private readonly askedAtMs = new Map<string, number>();

  /** Notes that a requester waits, and says whether none has waited longer. */
  isNext(requester: string, nowMs: number): boolean {
    for (const [other, atMs] of this.askedAtMs)
      if (nowMs - atMs > PATIENCE_MS) this.askedAtMs.delete(other);
    this.askedAtMs.set(requester, nowMs);
    return this.askedAtMs.keys().next().value === requester;
  }

  served(requester: string): void {
    this.askedAtMs.delete(requester);
  }
}
