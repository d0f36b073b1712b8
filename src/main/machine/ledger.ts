import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { Device } from '../../shared/protocol/providers.ts';
import { formatExactSize } from '../../shared/sizes.ts';
import type { ReservationStatus } from '../../shared/memory.ts';

export interface Claim {
  readonly owner: string;
  readonly bytes: number;
}

/** Bytes granted to one worker. */
export interface Reservation {
  moveTo(device: Device): void;
  /** For a worker whose exit can't be confirmed: the bytes stay charged. */
  quarantine(): void;
  release(): void;
}

export function overBudget(what: string, neededBytes: number, freeBytes: number): StagecoachError {
  return new StagecoachError(
    'budget_exceeds_device',
    `${what} needs ${formatExactSize(neededBytes)} of memory, and ${formatExactSize(freeBytes)} is free.`,
    'Raise the memory limit (--memory), unload another model, lower --context, or have a peer lend its memory.',
  );
}

/** The one pool of memory that CPU, iGPU and NPU all charge. */
export class Ledger {
  private readonly entries = new Map<symbol, ReservationStatus>();

  constructor(public capacityBytes: number) {}

  get reservations(): ReservationStatus[] {
    return [...this.entries.values()];
  }

  get reservedBytes(): number {
    return sum(this.reservations.map(({ bytes }) => bytes));
  }

  get freeBytes(): number {
    return Math.max(this.capacityBytes - this.reservedBytes, 0);
  }

  /** Grants every claim, or throws and grants none. */
  reserve(what: string, claims: readonly Claim[]): Reservation[] {
    const neededBytes = sum(claims.map(({ bytes }) => bytes));
    if (neededBytes > this.freeBytes) throw overBudget(what, neededBytes, this.freeBytes);
    return claims.map(({ owner, bytes }) => {
      const key = Symbol(owner);
      this.entries.set(key, { owner, device: 'cpu', bytes, state: 'active' });
      const change = (fields: Partial<ReservationStatus>): void => {
        const entry = this.entries.get(key);
        if (entry) this.entries.set(key, { ...entry, ...fields });
      };
      return {
        moveTo: (device) => change({ device }),
        quarantine: () => change({ state: 'quarantined' }),
        release: () => void this.entries.delete(key),
      };
    });
  }
}
