import os from 'node:os';
import { ignore } from '../../../shared/waiting.ts';
import type { SystemMemory } from '../headroom.ts';

/** A request that the PC stay awake. */
export interface Vigil {
  /** False if the system has refused it. */
  readonly isHeld: () => boolean;
  readonly release: () => void;
}

/** All that lending asks of the system. A sensor opens nothing before it is first read. */
export interface Sensors {
  /** The clock on the wall, which alone goes on during sleep on every system. */
  readonly nowMs: () => number;
  /** Since the last key or mouse movement. Undefined where that can't be observed. */
  readonly idleSeconds: () => number | undefined | Promise<number | undefined>;
  readonly isOnBattery: () => boolean;
  readonly isMetered: () => boolean | Promise<boolean>;
  readonly memory: () => SystemMemory;
  /** CPU time that other programs have used, divided by the cores. Only its growth has a meaning. */
  readonly othersCpuSeconds: () => number;
  /** Tells of a sleep that is about to begin. Returns how to stop listening. */
  readonly onSleep: (listener: () => void) => () => void;
  readonly keepAwake: () => Vigil;
  readonly close: () => void;
}

/** What holds where a system has no sensor of its own. */
export const PLAIN_SENSORS: Sensors = {
  nowMs: () => Date.now(),
  idleSeconds: ignore,
  isOnBattery: () => false,
  isMetered: () => false,
  memory: () => ({
    totalBytes: os.totalmem(),
    // macOS leaves out all that its caches would give back, so it always looks short.
    availableBytes: process.platform === 'darwin' ? os.totalmem() : os.freemem(),
  }),
  othersCpuSeconds: () => 0,
  onSleep: () => ignore,
  keepAwake: () => ({ isHeld: () => false, release: ignore }),
  close: ignore,
};

export async function platformSensors(): Promise<Partial<Sensors>> {
  if (process.platform === 'win32') return (await import('./windows.ts')).windowsSensors();
  if (process.platform === 'linux') return (await import('./linux.ts')).linuxSensors();
  return {};
}
