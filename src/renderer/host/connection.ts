import { create } from 'zustand';
import type { BridgeEvent } from '../../shared/bridge.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { MemoryStatus } from '../../shared/memory.ts';
import type { Status } from '../../shared/status.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import { call } from './bridge.ts';

/** There is one sample for each second. */
export const HISTORY_SECONDS = 120;

export interface Sample {
  readonly ownTokensPerS: number;
  readonly lentTokensPerS: number;
  readonly reservedBytes: number;
  readonly measuredBytes: number;
}

export const useHistory = create<{ samples: readonly Sample[] }>(() => ({ samples: [] }));

const RECONNECT_DELAY_MS = 1500;
/** A look at another window must not leave a hole in the charts. */
const UNSEEN_WATCH_MS = 120_000;

type Connection =
  | { readonly state: 'connecting' }
  | { readonly state: 'connected'; readonly status: Status }
  | { readonly state: 'failed'; readonly error: ErrorBody };

export const useConnection = create<Connection>(() => ({ state: 'connecting' }));

function show(status: Status): void {
  useConnection.setState({ state: 'connected', status }, true);
}

/** Resolves once the page has been in that state for `forMs`. */
function visibilityBecomes(state: DocumentVisibilityState, forMs: number): Promise<void> {
  return new Promise((resolve) => {
    let timer: number | undefined;
    const check = (): void => {
      clearTimeout(timer);
      if (document.visibilityState !== state) return;
      timer = setTimeout(() => {
        document.removeEventListener('visibilitychange', check);
        resolve();
      }, forMs);
    };
    document.addEventListener('visibilitychange', check);
    check();
  });
}

/** Follows the host's status, through the host's restarts. */
async function follow(signal: AbortSignal): Promise<void> {
  const onEvent = (event: BridgeEvent): void => {
    if (event.type === 'status') show(event.status);
  };
  for (;;) {
    const thrown = await call('watch', {}, { signal, onEvent }).catch((error: unknown) => error);
    if (signal.aborted) return;
    if (thrown !== null) {
      const error = asStagecoachError(thrown).toBody();
      useConnection.setState({ state: 'failed', error }, true);
      if (error.code === 'unauthorized') return;
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
  }
}

/** Watching costs the host CPU time, so it rests while nobody looks. `alongside` runs as long as it does. */
export async function watchHost(alongside: (signal: AbortSignal) => void): Promise<void> {
  for (;;) {
    const resting = new AbortController();
    void follow(resting.signal);
    alongside(resting.signal);
    await visibilityBecomes('hidden', UNSEEN_WATCH_MS);
    resting.abort();
    await visibilityBecomes('visible', 0);
  }
}

/** Shows a change without waiting for the next event. A failure is left for `watchHost` to tell. */
export function refreshStatus(): Promise<void> {
  return call('status', {}).then(show, ignore);
}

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
