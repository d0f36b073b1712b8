import path from 'node:path';
import { app, BrowserWindow, nativeTheme, screen, type Input, type Rectangle } from 'electron';
import type { Bridge } from '../../shared/bridge.ts';
import type { OpenChannel, OpenRequest } from '../../shared/desktop-api.ts';
import { messageOf } from '../../shared/errors.ts';
import type { Home } from '../home/home.ts';
import { packagePath } from '../programs/installation.ts';
import { PAGE_ORIGIN, serveIpc } from './page.ts';
import { placeWindow, readWindowState, SMALLEST_SIZE, storeWindowState } from './window-state.ts';

type Shortcut = 'zoom-in' | 'zoom-out' | 'zoom-reset' | 'close' | 'quit' | 'full-screen';

const WITH_CONTROL: Partial<Record<string, Shortcut>> = {
  '+': 'zoom-in',
  '=': 'zoom-in',
  '-': 'zoom-out',
  '0': 'zoom-reset',
  w: 'close',
  q: 'quit',
};

const ZOOMS = [0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3];

const OPEN: OpenChannel = 'stagecoach:open';
/** A page that keeps crashing is loaded ever more slowly, until it has lasted this long. */
const STEADY_MS = 60_000;

interface WindowOptions {
  readonly home: Home;
  readonly bridge: Bridge;
  readonly log: (line: string) => void;
  readonly quit: () => void;
  readonly onClosed: () => void;
}

function onScreen(bounds: Rectangle | undefined): Rectangle {
  const screens = screen.getAllDisplays().map(({ workArea }) => workArea);
  return placeWindow(bounds, screens, screen.getPrimaryDisplay().workArea);
}

/** The window, from its opening until it is closed, which ends its renderer. */
export class AppWindow {
  /** From the moment that the page starts to go. */
  isClosing = false;
  private readonly window: BrowserWindow;
  private readonly unsent: OpenRequest[] = [];
  private isLoaded = false;
  private lastCrash = { atMs: -Infinity, waitMs: 0 };

  constructor(private readonly options: WindowOptions) {
    const state = readWindowState(options.home);
    const bounds = onScreen(state.bounds);
    this.window = new BrowserWindow({
      ...bounds,
      minWidth: Math.min(SMALLEST_SIZE.width, bounds.width),
      minHeight: Math.min(SMALLEST_SIZE.height, bounds.height),
      icon: packagePath('resources', 'icon.png'),
      backgroundColor: nativeTheme.shouldUseDarkColors ? '#14171a' : '#f6f5f1',
      webPreferences: {
        preload: path.join(import.meta.dirname, 'preload.cjs'),
        sandbox: true,
        contextIsolation: true,
        spellcheck: false,
        devTools: !app.isPackaged,
        zoomFactor: state.zoom,
      },
    });
    this.window.removeMenu();
    // Again, because Windows sizes a new window by the primary screen's scale, wherever it is.
    this.window.setBounds(bounds);
    if (state.maximized) this.window.maximize();
    this.followWindow();
    this.followPage();
    serveIpc(this.window.webContents, options.bridge);
    this.load();
  }

  show(): void {
    if (this.window.isMinimized()) this.window.restore();
    this.window.show();
  }

  minimize(): void {
    this.window.minimize();
  }

  /** Hands the page a request, as soon as there is a page. */
  send(request: OpenRequest): void {
    this.unsent.push(request);
    this.flush();
  }

  /** Closes it without asking the page, which may hang. */
  destroy(): void {
    this.leave();
    this.window.destroy();
  }

  private followWindow(): void {
    const { window } = this;
    const refit = (): void => {
      if (window.isNormal()) window.setBounds(onScreen(window.getBounds()));
    };
    screen.on('display-removed', refit);
    window.on('close', () => this.leave());
    window.on('closed', () => {
      screen.off('display-removed', refit);
      this.options.onClosed();
    });
  }

  private followPage(): void {
    const { webContents } = this.window;
    webContents.on('did-finish-load', () => {
      this.isLoaded = true;
      this.flush();
    });
    webContents.on('render-process-gone', (_event, { reason }) => this.recover(reason));
    webContents.on('console-message', ({ message }) => {
      if (message.startsWith('Uncaught')) this.options.log(`In the page: ${message}`);
    });
    webContents.on('zoom-changed', (_event, direction) => this.obey(`zoom-${direction}`));
    webContents.on('before-input-event', (event, input) => {
      const shortcut = shortcutOf(input);
      if (!shortcut) return;
      event.preventDefault();
      // Chromium is still handling the key in the page that this may destroy.
      setImmediate(() => this.obey(shortcut));
    });
  }

  private load(): void {
    if (this.isClosing) return;
    this.window.loadURL(`${PAGE_ORIGIN}/index.html`).catch((error: unknown) => {
      if (!this.isClosing) this.options.log(`The page did not load: ${messageOf(error)}`);
    });
  }

  private flush(): void {
    if (!this.isLoaded) return;
    for (const request of this.unsent.splice(0)) this.window.webContents.send(OPEN, request);
  }

  private recover(reason: string): void {
    this.isLoaded = false;
    if (this.isClosing) return;
    const atMs = performance.now();
    const wasSteady = atMs - this.lastCrash.atMs > STEADY_MS;
    const waitMs = wasSteady ? 100 : Math.min(4 * this.lastCrash.waitMs, STEADY_MS / 2);
    this.lastCrash = { atMs, waitMs };
    this.options.log(`The page's process ended (${reason}), and is started again.`);
    setTimeout(() => this.load(), waitMs);
  }

  private obey(shortcut: Shortcut): void {
    if (this.isClosing) return;
    const { window } = this;
    const page = window.webContents;
    const actions: Record<Shortcut, () => void> = {
      'zoom-in': () => page.setZoomFactor(nextZoom(page.getZoomFactor(), 'in')),
      'zoom-out': () => page.setZoomFactor(nextZoom(page.getZoomFactor(), 'out')),
      'zoom-reset': () => page.setZoomFactor(1),
      'full-screen': () => window.setFullScreen(!window.isFullScreen()),
      close: () => window.close(),
      quit: this.options.quit,
    };
    actions[shortcut]();
  }

  private leave(): void {
    if (this.isClosing) return;
    this.isClosing = true;
    try {
      storeWindowState(this.options.home, {
        bounds: this.window.getNormalBounds(),
        maximized: this.window.isMaximized(),
        zoom: this.window.webContents.getZoomFactor(),
      });
    } catch (error) {
      this.options.log(`The window's place was not stored: ${messageOf(error)}`);
    }
  }
}

/** The keys that a menu bar would bring. */
export function shortcutOf(
  input: Pick<Input, 'type' | 'key' | 'code' | 'control' | 'alt'>,
): Shortcut | undefined {
  // Windows reports AltGr as Ctrl and Alt, and AltGr+Q types @ on a German keyboard.
  if (input.type !== 'keyDown' || input.alt) return undefined;
  if (!input.control) return input.key === 'F11' ? 'full-screen' : undefined;
  // A key that types no ASCII, as on a Cyrillic keyboard, counts by its place.
  const key = /^[ -~]+$/.test(input.key) ? input.key : input.code.replace(/^(Key|Digit)/, '');
  return WITH_CONTROL[key.toLowerCase()];
}

export function nextZoom(zoom: number, direction: 'in' | 'out'): number {
  const next =
    direction === 'in'
      ? ZOOMS.find((step) => step > zoom + 0.01)
      : ZOOMS.findLast((step) => step < zoom - 0.01);
  return next ?? zoom;
}
