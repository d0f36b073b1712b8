import { messageOf } from '../../shared/errors.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import { CPU_SAMPLES, isBusy, isShortOfMemory, type Conditions } from './lending-policy.ts';
import { PLAIN_SENSORS, type Sensors, type Vigil } from './sensors/sensors.ts';

/** Lent work must stop within a second of the owner's return. Without any, fewer looks save CPU time. */
const TICK_MS = { lending: 250, waiting: 750 };
const POWER_INTERVAL_MS = 2_000;
const CPU_INTERVAL_MS = 5_000;
const METERED_INTERVAL_MS = 60_000;
/** Before it fetches weights, the host wants a reading that is no older than this. */
const METERED_FRESH_MS = 5_000;
const INPUT_WAIT_MS = 2_000;
/** A gap in the clock that means sleep. It is longer than any stall, and peers have dropped their links by then. */
const CLOCK_JUMP_MS = 20_000;
/** A shortage of memory counts for this long. Ending the loans cures it at once, and the peer would come straight back. */
const SHORTAGE_HOLD_MS = 60_000;
/** A sleep counts for this long: from its notice until it begins, and for the owner's first moments after it. */
const SLEEP_HOLD_MS = 30_000;

type Moment = 'look' | 'power' | 'cpu' | 'metered' | 'shortage' | 'sleep';

export interface LookoutParts {
  readonly sensors: Sensors;
  readonly cpuLimitPercent: () => number;
  readonly hasLoans: () => boolean;
  /** Called after each look, and at once when the PC is about to sleep. */
  readonly onLook: () => void;
  readonly log: (line: string) => void;
}

/** Reads each sensor as seldom as will do, and smooths out short changes in the readings. */
export class Lookout {
  private readonly seen = {
    idleSeconds: undefined as number | undefined,
    isOnBattery: false,
    isBusy: false,
    isMetered: false,
  };
  private readonly lastMs = new Map<Moment, number>();
  private readonly complaints = new Set<string>();
  private cpu = { seconds: 0, percents: [] as number[] };
  private input: Promise<void> | undefined;
  private metering: Promise<void> | undefined;
  private stopWatching: (() => void) | undefined;

  constructor(private readonly parts: LookoutParts) {}

  conditions(): Conditions {
    // After a sleep, a peer's request may come before the next tick.
    if (this.stopWatching) this.checkClock();
    return {
      ...this.seen,
      isShortOfMemory: this.isRecent('shortage', SHORTAGE_HOLD_MS),
      isNearSleep: this.isRecent('sleep', SLEEP_HOLD_MS),
    };
  }

  start(): void {
    if (this.stopWatching) return;
    const { sensors, onLook, hasLoans } = this.parts;
    let timer: NodeJS.Timeout;
    const schedule = (): void => {
      timer = setTimeout(onTime, hasLoans() ? TICK_MS.lending : TICK_MS.waiting);
    };
    const onTime = (): void => {
      schedule();
      void this.tick().then(onLook);
    };
    schedule();
    const stopListening = this.read(() =>
      sensors.onSleep(() => {
        this.mark('sleep');
        onLook();
      }),
    );
    this.mark('look');
    this.stopWatching = () => {
      clearTimeout(timer);
      stopListening?.();
    };
  }

  stop(): void {
    this.stopWatching?.();
    this.stopWatching = undefined;
    this.lastMs.delete('cpu');
    this.cpu.percents = [];
    this.seen.isBusy = false;
  }

  /** Looks now, without waiting for the next tick. */
  async look(): Promise<void> {
    this.lastMs.delete('power');
    // A reading that is under way may have begun before the change that the caller wants seen.
    if (this.input) await settlesWithin(this.input, INPUT_WAIT_MS);
    await (this.stopWatching ? this.tick() : this.readInput());
  }

  async isMetered(maxAgeMs = METERED_FRESH_MS): Promise<boolean> {
    if (this.isDue('metered', maxAgeMs)) {
      this.metering = this.readAsync(this.parts.sensors.isMetered).then((isMetered = false) => {
        this.seen.isMetered = isMetered;
      });
    }
    await this.metering;
    return this.seen.isMetered;
  }

  keepAwake(): Vigil {
    return this.read(this.parts.sensors.keepAwake) ?? PLAIN_SENSORS.keepAwake();
  }

  private async tick(): Promise<void> {
    const { sensors } = this.parts;
    this.checkClock();
    if (this.read(() => isShortOfMemory(sensors.memory()))) this.mark('shortage');
    if (this.isDue('power', POWER_INTERVAL_MS))
      this.seen.isOnBattery = this.read(sensors.isOnBattery) ?? false;
    this.read(() => this.sampleCpu());
    void this.isMetered(METERED_INTERVAL_MS);
    await this.readInput();
  }

  private async readInput(): Promise<void> {
    this.input ??= this.readAsync(this.parts.sensors.idleSeconds).then((seconds) => {
      this.seen.idleSeconds = seconds;
      this.input = undefined;
    });
    // A sensor that hangs must not go on saying that the owner is away.
    if (!(await settlesWithin(this.input, INPUT_WAIT_MS))) this.seen.idleSeconds = undefined;
  }

  private sampleCpu(): void {
    const { sensors, cpuLimitPercent } = this.parts;
    const elapsedMs = this.ageMs('cpu');
    if (!this.isDue('cpu', CPU_INTERVAL_MS)) return;
    const seconds = sensors.othersCpuSeconds();
    const percent = (100 * (seconds - this.cpu.seconds)) / (elapsedMs / 1000);
    const percents = elapsedMs === Infinity ? [] : [...this.cpu.percents, percent];
    this.cpu = { seconds, percents: percents.slice(-CPU_SAMPLES) };
    this.seen.isBusy = isBusy(this.seen.isBusy, this.cpu.percents, cpuLimitPercent());
  }

  /** Not every sleep is announced, but each leaves a gap in the clock. */
  private checkClock(): void {
    const gapMs = this.parts.sensors.nowMs() - (this.lastMs.get('look') ?? 0);
    if (gapMs > CLOCK_JUMP_MS) this.mark('sleep');
    this.mark('look');
  }

  private mark(moment: Moment): void {
    this.lastMs.set(moment, this.parts.sensors.nowMs());
  }

  /** Infinite for a moment that never came, or that lies ahead because the clock was set back. */
  private ageMs(moment: Moment): number {
    const ageMs = this.parts.sensors.nowMs() - (this.lastMs.get(moment) ?? -Infinity);
    return ageMs < 0 ? Infinity : ageMs;
  }

  private isRecent(moment: Moment, withinMs: number): boolean {
    return this.ageMs(moment) < withinMs;
  }

  private isDue(moment: Moment, intervalMs: number): boolean {
    if (this.isRecent(moment, intervalMs)) return false;
    this.mark(moment);
    return true;
  }

  private read<Value>(sensor: () => Value): Value | undefined {
    try {
      return sensor();
    } catch (error) {
      this.complain(error);
      return undefined;
    }
  }

  private readAsync<Value>(sensor: () => Value | Promise<Value>): Promise<Value | undefined> {
    return Promise.resolve(this.read(sensor)).catch((error: unknown) => {
      this.complain(error);
      return undefined;
    });
  }

  private complain(error: unknown): void {
    const line = `A sensor of this PC failed: ${messageOf(error)}.`;
    if (!this.complaints.has(line)) this.parts.log(line);
    this.complaints.add(line);
  }
}

/** Loads the sensors of the system that this is. Their files call libraries that only it has. */
export async function platformSensors(): Promise<Partial<Sensors>> {
  if (process.platform === 'win32') return (await import('./sensors/windows.ts')).windowsSensors();
  if (process.platform === 'linux') return (await import('./sensors/linux.ts')).linuxSensors();
  return {};
}
