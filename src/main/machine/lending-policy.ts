import { describeTime, nextScheduled } from '../../shared/schedule.ts';
import type { Settings } from '../../shared/settings.ts';
import { GIB, MIB } from '../../shared/sizes.ts';

/** The latest samples of CPU use that count. A short spike can touch two, so three must be high. */
export const CPU_SAMPLES = 4;
const BUSY_SAMPLES = 3;

/** What is known of the PC and its owner. */
export interface Conditions {
  /** Undefined where input can't be observed. */
  readonly idleSeconds: number | undefined;
  readonly isOnBattery: boolean;
  readonly isBusy: boolean;
  readonly isShortOfMemory: boolean;
  /** The PC is about to sleep, or has just woken. */
  readonly isNearSleep: boolean;
  readonly isMetered: boolean;
}

export interface Situation extends Conditions {
  readonly now: Date;
  readonly isInNetwork: boolean;
  readonly pausedUntil: Date | undefined;
}

export interface Verdict {
  readonly lends: boolean;
  /** True if the host lends, or only waits for the PC to be idle. */
  readonly isAvailable: boolean;
  readonly reason: string;
}

type Policy = Pick<Settings, 'contribute' | 'idle_minutes' | 'idle_cpu_percent' | 'schedule'>;

/** Whether to lend now, and why. */
export function lendingVerdict(policy: Policy, situation: Situation): Verdict {
  const barrier = whyUnavailable(policy, situation);
  const delay = barrier ?? whyNotYet(policy, situation);
  if (delay !== undefined) return { lends: false, isAvailable: !barrier, reason: delay };
  const metered = situation.isMetered
    ? ' On this metered connection, it runs only what it has stored.'
    : '';
  return { lends: true, isAvailable: true, reason: whyLending(policy, situation) + metered };
}

function whyUnavailable(
  { contribute, schedule }: Policy,
  situation: Situation,
): string | undefined {
  const { now, pausedUntil } = situation;
  if (!situation.isInNetwork) return 'This PC is in no network.';
  if (contribute === 'never') return 'Lending is switched off.';
  if (pausedUntil) return `Lending is paused until ${describeTime(pausedUntil, now)}.`;
  if (situation.isNearSleep) return 'This PC is going to sleep, or has just woken.';
  if (contribute === 'always') return undefined;
  if (contribute === 'schedule') {
    const next = nextScheduled(schedule, now);
    if (!next) return 'Lending follows a schedule, but no hours are set.';
    if (next > now) return `It is outside the lending hours until ${describeTime(next, now)}.`;
  } else if (situation.idleSeconds === undefined) {
    return 'This host can\'t see the keyboard and mouse, so it can\'t tell when you are away. Set "contribute" to "schedule" or "always" to lend.';
  }
  return situation.isOnBattery ? 'This PC is on battery.' : undefined;
}

function whyNotYet(policy: Policy, conditions: Conditions): string | undefined {
  const { contribute, idle_minutes: minutes, idle_cpu_percent: percent } = policy;
  if (contribute !== 'always') {
    if ((conditions.idleSeconds ?? Infinity) < minutes * 60) {
      const wait = minutes === 1 ? 'a minute' : `${minutes} minutes`;
      return `This PC is in use; it lends after ${wait} without input.`;
    }
    if (conditions.isBusy) return `Other programs are using ${percent}% of the CPU or more.`;
  }
  return conditions.isShortOfMemory ? 'This PC is short of memory.' : undefined;
}

function whyLending({ contribute }: Policy, { idleSeconds }: Conditions): string {
  if (contribute === 'always') return 'Lending is always on, at low priority.';
  if (contribute === 'idle') return 'This PC is idle.';
  return idleSeconds === undefined
    ? "It is within the lending hours. This host can't see the keyboard and mouse, so it also lends while you work."
    : 'It is within the lending hours, and this PC is idle.';
}

/** Judges the latest samples of other programs' CPU use. A busy PC stays busy until all are low. */
export function isBusy(wasBusy: boolean, percents: readonly number[], limit: number): boolean {
  const high = percents.filter((percent) => percent >= limit).length;
  return high > 0 && (wasBusy || high >= Math.min(BUSY_SAMPLES, percents.length));
}

/** Spare memory is rounded to this, so that adverts don't change with every page that a program touches. */
const OFFER_STEP_BYTES = 64 * MIB;

export interface SystemMemory {
  readonly totalBytes: number;
  readonly availableBytes: number;
}

/** What no loan may take of the system's free memory. */
function headroomBytes({ totalBytes }: SystemMemory): number {
  return Math.min(Math.max(totalBytes / 10, 512 * MIB), 2 * GIB);
}

/** Memory is short only at half the headroom, so that a loan that just fits doesn't end itself. */
export function isShortOfMemory(memory: SystemMemory): boolean {
  return memory.availableBytes < headroomBytes(memory) / 2;
}

/** What a new loan may take. `promisedBytes` are reserved, but not yet touched by their workers. */
export function spareBytes(memory: SystemMemory, promisedBytes: number): number {
  const bytes = Math.max(memory.availableBytes - headroomBytes(memory) - promisedBytes, 0);
  return Math.floor(bytes / OFFER_STEP_BYTES) * OFFER_STEP_BYTES;
}
