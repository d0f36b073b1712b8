import type { Bridge, BridgeEvent, Command } from '../../shared/bridge.ts';
import type { Status } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';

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
