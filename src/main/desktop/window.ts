import path from 'node:path';
import { BrowserWindow, nativeTheme, screen } from 'electron';
import type { Bridge } from '../../shared/bridge.ts';
import { packagePath } from '../programs/installation.ts';
import { serveIpc } from './ipc.ts';
import { PAGE_ORIGIN } from './page.ts';

export async function openWindow(bridge: Bridge): Promise<void> {
  const room = screen.getPrimaryDisplay().workAreaSize;
  const window = new BrowserWindow({
    width: Math.min(1280, room.width),
    height: Math.min(780, room.height),
    minWidth: 720,
    minHeight: 480,
    icon: packagePath('resources', 'icon.png'),
    backgroundColor: nativeTheme.shouldUseDarkColors ? '#14171a' : '#f6f5f1',
    webPreferences: {
      preload: path.join(import.meta.dirname, 'preload.cjs'),
      sandbox: true,
      contextIsolation: true,
      spellcheck: false,
    },
  });
  const { webContents } = window;
  window.removeMenu();
  webContents.on('will-frame-navigate', (event) => event.preventDefault());
  webContents.setWindowOpenHandler(() => ({ action: 'deny' }));
  serveIpc(webContents, bridge);
  await window.loadURL(`${PAGE_ORIGIN}/index.html`).catch((error: unknown) => {
    if (!window.isDestroyed()) throw error;
  });
}
