import type { Bridge } from '../../shared/bridge.ts';
import type { DesktopApi } from '../../shared/desktop-api.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { ownerClient } from '../../shared/http-bridge.ts';
import { onAbort } from '../../shared/waiting.ts';
import { tabKeyring, takeOwnerToken } from './token.ts';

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
