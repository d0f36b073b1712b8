import { messageOf } from '../../shared/errors.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import { CPU_SAMPLES, isBusy, isShortOfMemory, type Conditions } from './lending-policy.ts';
import { PLAIN_SENSORS, type Sensors, type Vigil } from './sensors/sensors.ts';

/** A quarter of the second within which lent work must stop. */
const TICK_MS = 250;
const POWER_INTERVAL_MS = 2_000;
const CPU_INTERVAL_MS = 5_000;
const METERED_INTERVAL_MS = 60_000;
/** A fetch asks more often. */
const METERED_FRESH_MS = 5_000;
const INPUT_WAIT_MS = 2_000;
/** Longer than any stall of the host, and than the silence after which peers drop their links. */
const CLOCK_JUMP_MS = 20_000;
/** Ending the loans cures a shortage at once. Without a wait, the same peer would come straight back. */
const SHORTAGE_HOLD_MS = 60_000;
/** Covers the time from the notice to the sleep, and the owner's first moments after it. */
const SLEEP_HOLD_MS = 30_000;

type Moment = 'look' | 'power' | 'cpu' | 'metered' | 'shortage' | 'sleep';

export interface LookoutParts {
  readonly sensors: Sensors;
  readonly cpuLimitPercent: () => number;
  /** Called after each look, and at once when the PC is about to sleep. */
  readonly onLook: () => void;
  readonly log: (line: string) => void;
}

/** Reads the sensors, each as seldom as will do, and steadies what they say. */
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
    // Here too, since a peer's request may be the first thing that runs after a sleep.
    if (this.stopWatching) this.checkClock();
    return {
      ...this.seen,
      isShortOfMemory: this.isRecent('shortage', SHORTAGE_HOLD_MS),
      isNearSleep: this.isRecent('sleep', SLEEP_HOLD_MS),
    };
  }

  start(): void {
    if (this.stopWatching) return;
    const { sensors, onLook } = this.parts;
    const timer = setInterval(() => void this.tick().then(onLook), TICK_MS);
    const stopListening = this.read(() =>
      sensors.onSleep(() => {
        this.mark('sleep');
        onLook();
      }),
    );
    this.mark('look');
    this.stopWatching = () => {
      clearInterval(timer);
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
    // A reading that is under way may be from before what the caller knows of.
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

  /** Infinite for what never happened, or lies ahead because the clock was set back. */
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
