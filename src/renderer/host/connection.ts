import { create } from 'zustand';
import type { BridgeEvent } from '../../shared/bridge.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import type { Status } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { call } from './bridge.ts';

const RECONNECT_DELAY_MS = 1500;

type Connection =
  | { readonly state: 'connecting' }
  | { readonly state: 'connected'; readonly status: Status }
  | { readonly state: 'failed'; readonly error: ErrorBody };

export const useConnection = create<Connection>(() => ({ state: 'connecting' }));

function show(status: Status): void {
  useConnection.setState({ state: 'connected', status }, true);
}

/** Follows the host's status for as long as the page lives, through the host's restarts. */
export async function watchHost(): Promise<void> {
  const onEvent = (event: BridgeEvent): void => {
    if (event.type === 'status') show(event.status);
  };
  for (;;) {
    try {
      await call('watch', {}, { onEvent });
    } catch (thrown) {
      const error = asStagecoachError(thrown).toBody();
      useConnection.setState({ state: 'failed', error }, true);
      if (error.code === 'unauthorized') return;
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
  }
}

/** Shows a change without waiting for the next event. A failure is left for `watchHost` to tell. */
export function refreshStatus(): Promise<void> {
  return call('status', {}).then(show, ignore);
}
