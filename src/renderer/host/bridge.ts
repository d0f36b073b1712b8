import { bytesToHex, hexToBytes } from '@noble/ciphers/utils.js';
import type { Bridge } from '../../shared/bridge.ts';
import type { DesktopApi } from '../../shared/desktop-api.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { ownerClient, type Keyring } from '../../shared/http-bridge.ts';
import { ownerKeyOf } from '../../shared/owner-channel.ts';
import { onAbort } from '../../shared/waiting.ts';

const STORED_KEY = 'run-key';

declare global {
  interface Window {
    readonly stagecoach?: DesktopApi<File>;
  }
}

/** Undefined in a browser. */
export const desktop = window.stagecoach;

/** Empty unless the page's address had a token. */
export const ownerToken = desktop ? '' : takeOwnerToken();

const overHttp = ownerClient(location.origin, tabKeyring(ownerToken));

export const call: Bridge = desktop ? ipcBridge(desktop) : overHttp.call;

/** Uploads a file. A browser needs that, since it can't name a file by its path. */
export const { sendFile } = overHttp;

/** The bridge to the host in Electron's main process. */
function ipcBridge(desktop: DesktopApi<File>): Bridge {
  return (command, parameters, { signal, onEvent } = {}) =>
    new Promise((resolve, reject) => {
      const end = desktop.call({ command, parameters }, (message) => {
        if ('event' in message) return onEvent?.(message.event);
        end();
        stopListening();
        if ('error' in message) reject(StagecoachError.fromBody(message.error));
        else resolve(message.result as never);
      });
      const stopListening = onAbort(signal, () => {
        end();
        reject(new StagecoachError('cancelled', 'The request was cancelled.', ''));
      });
    });
}

function tokenInAddress(): string | null {
  return new URLSearchParams(location.hash.slice(1)).get('token');
}

/** Moves the owner's token out of the address, where it would be seen, shared and bookmarked. */
function takeOwnerToken(): string {
  const token = tokenInAddress();
  if (token !== null) {
    sessionStorage.clear();
    history.replaceState(null, '', location.pathname);
  }
  // An address that differs only in its fragment does not load the page again.
  addEventListener('hashchange', () => {
    if (tokenInAddress() !== null) location.reload();
  });
  return token ?? '';
}

/**
 * A reload runs the page of whoever has the port by then, and that page can read the tab's storage.
 * So the owner's key stays in memory, and only the key of the host's present run is stored.
 */
function tabKeyring(token: string): Keyring {
  const stored = sessionStorage.getItem(STORED_KEY);
  let key = stored === null ? ownerKeyOf(token) : hexToBytes(stored);
  let hostPort: number | undefined;
  return {
    key: () => key,
    accept({ ownerKey, runKey, port }) {
      // Whoever has the old port could pass calls on to the new one, until a reload gave it the key.
      if ((hostPort ??= port) !== port) {
        const remedy = 'Close this tab, and open the address that "stagecoach serve" prints.';
        throw new StagecoachError(
          'host_unreachable',
          `The host has moved to port ${port}.`,
          remedy,
        );
      }
      key = ownerKey;
      sessionStorage.setItem(STORED_KEY, bytesToHex(runKey));
    },
  };
}
