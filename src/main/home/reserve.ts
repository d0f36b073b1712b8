import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import { codeOf } from '../../shared/errors.ts';
import { KIB, MIB } from '../../shared/sizes.ts';

/** The list of models takes 0.4 MiB with 5,000 files from peers. */
const RESERVE_BYTES = MIB;
const STEP_BYTES = 64 * KIB;

/**
 * A file that reserves some disk space. Starting a host and removing a model both begin with a
 * small write, so without it a full disk could not be emptied.
 */
export class Reserve {
  constructor(private readonly file: string) {}

  /** Runs a write, shrinking the reserve until it fits. If it fails anyway, the reserve is refilled. */
  spendOn(write: () => void): void {
    for (;;) {
      try {
        write();
        return;
      } catch (error) {
        const heldBytes = codeOf(error) === 'ENOSPC' ? this.heldBytes() : 0;
        if (heldBytes === 0) {
          this.refill();
          throw error;
        }
        fs.truncateSync(this.file, Math.max(heldBytes - STEP_BYTES, 0));
      }
    }
  }

  /** Grows the reserve back to its full size, as far as the disk has space. */
  refill(): void {
    const bytes = RESERVE_BYTES - this.heldBytes();
    try {
      // Random, because a file system may compress zeros to nothing.
      if (bytes > 0) fs.appendFileSync(this.file, randomBytes(bytes));
    } catch {
      // A host works with less, and tries again after the next import or removal.
    }
  }

  private heldBytes(): number {
    return fs.statSync(this.file, { throwIfNoEntry: false })?.size ?? 0;
  }
}
