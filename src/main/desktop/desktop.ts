import { nativeTheme } from 'electron';
import type { Bridge, BridgeEvent, Command } from '../../shared/bridge.ts';
import { asStagecoachError } from '../../shared/errors.ts';
import type { Status } from '../../shared/status.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import type { Intent } from './command-line.ts';
import { hasTray, StatusTray } from './tray.ts';
import { readWindowState, storeWindowState } from './window-state.ts';
import { AppWindow } from './window.ts';

const POLL_MS = 15_000;
const ANSWER_WITHIN_MS = 5000;
const SEEN_AT_ONCE: readonly Command[] = ['config_set', 'pause'];

/**
 * The host's status for the tray and the desktop's settings, at next to no cost: it overhears an
 * open window's `watch`, and otherwise asks seldom. Undefined stands for a host that doesn't answer.
 */
export class StatusFeed {
  private timer: NodeJS.Timeout | undefined;
  private isClosed = false;

  constructor(
    private readonly bridge: Bridge,
    private readonly listener: (status: Status | undefined) => void,
  ) {}

  /** The host's bridge, overheard. */
  readonly call: Bridge = async (command, parameters, options = {}) => {
    const onEvent = (event: BridgeEvent): void => {
      if (event.type === 'status') this.publish(event.status);
      options.onEvent?.(event);
    };
    const result = await this.bridge(command, parameters, { ...options, onEvent });
    if (SEEN_AT_ONCE.includes(command)) await this.refresh();
    return result;
  };

  async refresh(): Promise<void> {
    const signal = AbortSignal.timeout(ANSWER_WITHIN_MS);
    this.publish(await this.bridge('status', {}, { signal }).catch(ignore));
  }

  close(): void {
    this.isClosed = true;
    clearTimeout(this.timer);
  }

  private publish(status: Status | undefined): void {
    if (this.isClosed) return;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => void this.refresh(), POLL_MS);
    this.listener(status);
  }
}

interface DesktopOptions {
  readonly home: Home;
  readonly bridge: Bridge;
  readonly log: (line: string) => void;
  readonly quit: () => void;
  readonly setStartAtLogin: (isOn: boolean) => void;
}

/** What the owner sees of a host: the tray, the window while it is open, and their settings. */
export class Desktop {
  private readonly feed: StatusFeed;
  private readonly tray: StatusTray;
  private window: AppWindow | undefined;
  private settings: Status['settings'] | undefined;
  private isClosed = false;

  constructor(private readonly options: DesktopOptions) {
    this.feed = new StatusFeed(options.bridge, (status) => this.follow(status));
    this.tray = new StatusTray({
      open: () => this.showWindow(),
      pause: (minutes) => {
        this.feed.call('pause', { minutes }).catch(this.report('Lending was not changed'));
      },
      refresh: () => void this.feed.refresh(),
      quit: options.quit,
    });
  }

  /** The theme must be known before a window is painted. */
  async start(intent: Intent): Promise<void> {
    await this.feed.refresh();
    if (intent.type !== 'hidden' && intent.type !== 'login') this.grant(intent);
    else if (!(await hasTray())) this.showWindow()?.minimize();
  }

  grant(intent: Intent): void {
    if (intent.type === 'window') this.showWindow();
    if (intent.type === 'files' || intent.type === 'invite') this.showWindow()?.send(intent);
  }

  close(): void {
    this.isClosed = true;
    this.feed.close();
    this.window?.destroy();
    this.tray.close();
  }

  private follow(status: Status | undefined): void {
    this.tray.show(status);
    if (!status) return;
    const [before, now] = [this.settings, status.settings];
    this.settings = now;
    if (now.theme !== before?.theme) nativeTheme.themeSource = now.theme;
    if (now.start_at_login === before?.start_at_login) return;
    try {
      this.options.setStartAtLogin(now.start_at_login);
    } catch (error) {
      this.report('Start at login was not changed')(error);
    }
  }

  private showWindow(): AppWindow | undefined {
    if (this.isClosed) return undefined;
    if (this.window && !this.window.isClosing) {
      this.window.show();
      return this.window;
    }
    const window: AppWindow = new AppWindow({
      ...this.options,
      bridge: this.bridgeFor(() => window.isClosing),
      onClosed: () => {
        if (this.window === window) this.window = undefined;
        void this.goToTrayOrQuit();
      },
    });
    this.window = window;
    return window;
  }

  /** A page's calls end with the page, but an import, which can take an hour, goes on. */
  private bridgeFor(isPageGone: () => boolean): Bridge {
    return async (command, parameters, options) => {
      if (command !== 'add') return this.feed.call(command, parameters, options);
      const cancelled = new AbortController();
      onAbort(options?.signal, () => {
        if (!isPageGone()) cancelled.abort();
      });
      try {
        const result = await this.feed.call(command, parameters, {
          ...options,
          signal: cancelled.signal,
        });
        if (isPageGone()) this.tray.notify('The model was added', 'Open Stagecoach to use it.');
        return result;
      } catch (error) {
        if (isPageGone() && !this.isClosed) this.report('The model was not added')(error);
        throw error;
      }
    };
  }

  private async goToTrayOrQuit(): Promise<void> {
    const { home, quit } = this.options;
    const staysInTray = !this.isClosed && this.settings?.close_to_tray && (await hasTray());
    if (this.window) return;
    if (!staysInTray) quit();
    if (!staysInTray || readWindowState(home).knows_tray) return;
    this.tray.notify(
      'Stagecoach is still running',
      'Its icon in the tray opens, pauses or quits it. You can change this in Settings.',
    );
    storeWindowState(home, { knows_tray: true });
  }

  private report(title: string): (thrown: unknown) => void {
    return (thrown) => {
      const reason = asStagecoachError(thrown).describe();
      this.options.log(`${title}. ${reason}`);
      this.tray.notify(title, reason);
    };
  }
}
