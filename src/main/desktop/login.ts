import { createHash } from 'node:crypto';
import fs from 'node:fs';
import { createRequire } from 'node:module';
import os from 'node:os';
import path from 'node:path';
import { app, BaseWindow, powerMonitor } from 'electron';
import type Koffi from 'koffi';

/** What the desktop's own settings add to an entry that they switch off. */
const SWITCHED_OFF = /^(Hidden=true|X-GNOME-Autostart-enabled=false)$/gm;

/**
 * Has the system start the app at login, or not. Each home has an entry of its own; `namedHome` is
 * undefined for the default one, whose entry the uninstaller knows.
 */
export function setStartAtLogin(isOn: boolean, namedHome: string | undefined): void {
  const name =
    namedHome === undefined
      ? 'Stagecoach'
      : `Stagecoach-${createHash('sha256').update(namedHome).digest('hex').slice(0, 8)}`;
  const args = [
    ...(process.defaultApp ? [app.getAppPath()] : []),
    '--at-login',
    ...(namedHome === undefined ? [] : [`--home=${namedHome}`]),
  ];
  if (process.platform === 'linux') {
    setAutostartFile(name, isOn ? [process.execPath, ...args] : undefined);
  } else if (process.platform === 'win32') {
    // Writing the entry would undo a "Disable" in Task Manager. Electron reads this path as a
    // command line, but quotes the arguments that it writes.
    const { launchItems } = app.getLoginItemSettings({ path: `"${process.execPath}"` });
    const enabled = launchItems.find((item) => item.name === name)?.enabled ?? true;
    app.setLoginItemSettings({ openAtLogin: isOn, name, args, enabled });
  }
}

/** A word is escaped twice: for the command line, and then as the value of a key. */
function quote(word: string): string {
  const escaped = word.replace(/["`$\\]/g, '\\$&').replaceAll('%', '%%');
  return `"${escaped.replaceAll('\\', '\\\\').replaceAll('\n', '\\n')}"`;
}

/** Writes the freedesktop.org entry that runs `command` at login, or without one deletes it. */
export function setAutostartFile(name: string, command: readonly string[] | undefined): void {
  const { XDG_CONFIG_HOME = '' } = process.env;
  const folder = path.join(XDG_CONFIG_HOME || path.join(os.homedir(), '.config'), 'autostart');
  const file = path.join(folder, `${name.toLowerCase()}.desktop`);
  if (!command) {
    fs.rmSync(file, { force: true });
    return;
  }
  const before = fs.existsSync(file) ? fs.readFileSync(file, 'utf8') : '';
  const lines = [
    '[Desktop Entry]',
    'Type=Application',
    'Name=Stagecoach',
    `Exec=${command.map(quote).join(' ')}`,
    ...(before.match(SWITCHED_OFF) ?? []),
  ];
  fs.mkdirSync(folder, { recursive: true });
  fs.writeFileSync(file, `${lines.join('\n')}\n`);
}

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
  // Windows announces a logoff only to windows, and an app in the tray has none. So this is a hidden one.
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
