import type { Bridge } from '../../shared/bridge.ts';
import type { DesktopApi } from '../../shared/desktop-api.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { onAbort } from '../../shared/waiting.ts';

/** The bridge to the host in Electron's main process. */
export function ipcBridge(desktop: DesktopApi<File>): Bridge {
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
