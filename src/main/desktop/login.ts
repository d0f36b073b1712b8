import { createHash } from 'node:crypto';
import { app } from 'electron';
import { setAutostartFile } from './autostart-file.ts';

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
