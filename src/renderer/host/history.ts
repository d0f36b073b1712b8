import { create } from 'zustand';
import { sum } from '../../shared/lists.ts';
import type { MemoryStatus } from '../../shared/memory.ts';
import { onAbort } from '../../shared/waiting.ts';
import { useConnection } from './connection.ts';

/** There is one sample for each second. */
export const HISTORY_SECONDS = 120;

export interface Sample {
  readonly ownTokensPerS: number;
  readonly lentTokensPerS: number;
  readonly reservedBytes: number;
  readonly measuredBytes: number;
}

export const useHistory = create<{ samples: readonly Sample[] }>(() => ({ samples: [] }));

export function measuredBytesOf({ reservations }: Pick<MemoryStatus, 'reservations'>): number {
  return sum(reservations.map((reservation) => reservation.measured_bytes ?? 0));
}

/** Starts anew, and samples the last status that arrived until `signal` aborts. */
export function recordHistory(signal: AbortSignal): void {
  useHistory.setState({ samples: [] });
  const timer = setInterval(() => {
    const connection = useConnection.getState();
    if (connection.state !== 'connected') return;
    const { status } = connection;
    const sample = {
      ownTokensPerS: status.tokens_per_s,
      lentTokensPerS: status.lending.tokens_per_s,
      reservedBytes: status.memory.reserved_bytes,
      measuredBytes: measuredBytesOf(status.memory),
    };
    useHistory.setState(({ samples }) => ({
      samples: [...samples.slice(-HISTORY_SECONDS), sample],
    }));
  }, 1000);
  onAbort(signal, () => clearInterval(timer));
}
