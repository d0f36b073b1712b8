import { createRequire } from 'node:module';
import { BaseWindow, powerMonitor } from 'electron';
import type Koffi from 'koffi';

/** Windows ends a program at once if it asks for time with neither a visible window nor a reason. */
function giveReason(window: BaseWindow): void {
  const koffi = createRequire(import.meta.url)('koffi') as typeof Koffi;
  const create = koffi
    .load('user32.dll')
    .func('int __stdcall ShutdownBlockReasonCreate(uintptr_t window, str16 reason)');
  create(window.getNativeWindowHandle().readBigUInt64LE(), 'Stagecoach is stopping its work.');
}

/** Calls `quit` at a logoff or shutdown, and has the system wait until the process is gone. */
export function onSessionEnd(quit: () => void): void {
  // Windows tells windows alone, and an app in the tray has none. This one has no renderer.
  const listener = new BaseWindow({ show: false, skipTaskbar: true, title: 'Stagecoach' });
  // "session-end" is too late: the process ends as soon as that handler returns.
  listener.on('query-session-end', (event) => {
    event.preventDefault();
    quit();
    if (process.platform === 'win32') giveReason(listener);
  });
  listener.on('session-end', quit);
  // Electron's types leave out this event's parameter.
  powerMonitor.on('shutdown', (event?: { preventDefault(): void }) => {
    event?.preventDefault();
    quit();
  });
}
