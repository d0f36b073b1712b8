import { StagecoachError } from './errors.ts';
import { ignore } from './waiting.ts';

/** A host that gives no sign of life for this long counts as frozen. */
export const FROZEN_AFTER_SECONDS = 8;
/** How often a healthy host gives a sign of life. */
export const HEARTBEAT_MS = 2000;

const PROBE_AFTER_SECONDS = 3;

export function frozen(subject: string): StagecoachError {
  return new StagecoachError(
    'host_unreachable',
    `${subject} has given no sign of life for ${FROZEN_AFTER_SECONDS} s.`,
    'It may be suspended or frozen. Let it go on, or end it and start it again.',
  );
}

/**
 * Tells a frozen host from a slow one. It counts its own timer's ticks and not the clock's time,
 * so that it does not blame the host for a time in which this process itself stood still.
 */
export class Watchdog {
  /** While it is set, a silent host is asked for a sign of life. It resolves if one came. */
  probe: (() => Promise<unknown>) | undefined;
  private silentSeconds = 0;
  private readonly timer: ReturnType<typeof setInterval>;

  constructor(onFrozen: () => void) {
    this.timer = setInterval(() => {
      this.silentSeconds += 1;
      if (this.silentSeconds === PROBE_AFTER_SECONDS)
        this.probe?.().then(() => this.heard(), ignore);
      if (this.silentSeconds === FROZEN_AFTER_SECONDS) onFrozen();
    }, 1000);
  }

  heard(): void {
    this.silentSeconds = 0;
  }

  stop(): void {
    clearInterval(this.timer);
  }
}
