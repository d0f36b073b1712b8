import { execFile } from 'node:child_process';
import { isDeepStrictEqual } from 'node:util';
import { Menu, nativeImage, Notification, screen, Tray, type NativeImage } from 'electron';
import type { Status } from '../../shared/status.ts';
import { packagePath } from '../programs/installation.ts';
import { paintTrayIcon, trayStateOf, type Look, type TrayState } from './tray-state.ts';

interface TrayActions {
  readonly open: () => void;
  readonly pause: (minutes: number) => void;
  readonly quit: () => void;
  /** The pointer is on the icon, so its tooltip or menu is about to be read. */
  readonly refresh: () => void;
}

/** Whether a tray icon can be seen. Plain GNOME has no tray, and Electron doesn't say so. */
export function hasTray(): Promise<boolean> {
  if (process.platform !== 'linux') return Promise.resolve(true);
  const question = [
    '--print-reply',
    '--dest=org.kde.StatusNotifierWatcher',
    '/StatusNotifierWatcher',
    'org.freedesktop.DBus.Properties.Get',
    'string:org.kde.StatusNotifierWatcher',
    'string:IsStatusNotifierHostRegistered',
  ];
  return new Promise((resolve) => {
    execFile('dbus-send', question, { timeout: 2000 }, (_error, reply) =>
      resolve(reply.includes('boolean true')),
    );
  });
}

function iconFor(look: Look): NativeImage {
  // Windows takes an image's first size alone, and scales it badly.
  const scale = process.platform === 'linux' ? 3 : screen.getPrimaryDisplay().scaleFactor;
  const size = Math.round(16 * scale);
  const square = { width: size, height: size };
  const icon = nativeImage.createFromPath(packagePath('resources', 'icon.png')).resize(square);
  return nativeImage.createFromBitmap(paintTrayIcon(icon.toBitmap(), size, look), square);
}

/** The icon in the notification area, with its tooltip and menu. */
export class StatusTray {
  private readonly tray = new Tray(iconFor('resting'));
  private shown: TrayState | undefined;

  constructor(private readonly actions: TrayActions) {
    this.tray.on('click', actions.open);
    this.tray.on('balloon-click', actions.open);
    this.tray.on('mouse-enter', actions.refresh);
  }

  show(status: Status | undefined): void {
    const state = trayStateOf(status);
    if (isDeepStrictEqual(state, this.shown)) return;
    if (state.look !== this.shown?.look) this.tray.setImage(iconFor(state.look));
    this.shown = state;
    const { open, pause, quit } = this.actions;
    this.tray.setToolTip(state.tooltip);
    this.tray.setContextMenu(
      Menu.buildFromTemplate([
        ...state.lines.map((label) => ({ label, enabled: false })),
        { type: 'separator' },
        { label: 'Open Stagecoach', click: open },
        state.offer === 'resume'
          ? { label: 'Resume lending', click: () => pause(0) }
          : { label: 'Pause for an hour', click: () => pause(60), enabled: !!state.offer },
        { type: 'separator' },
        { label: 'Quit', click: quit },
      ]),
    );
  }

  notify(title: string, text: string): void {
    if (this.tray.isDestroyed()) return;
    // Windows shows a Notification only for an app with a Start menu entry, which the zip lacks.
    if (process.platform === 'win32') this.tray.displayBalloon({ title, content: text });
    else new Notification({ title, body: text }).on('click', this.actions.open).show();
  }

  /** Windows leaves the icon of a process that just exits, until the pointer passes over it. */
  close(): void {
    this.tray.destroy();
  }
}
