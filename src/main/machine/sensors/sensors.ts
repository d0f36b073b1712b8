import os from 'node:os';
import { sum } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { SystemMemory } from '../lending-policy.ts';

/** A request that the PC stay awake. */
export interface Vigil {
  /** False if the system has refused it. */
  readonly isHeld: () => boolean;
  readonly release: () => void;
}

/** All that lending asks of the system. A sensor opens nothing before it is first read. */
export interface Sensors {
  /** Wall-clock time, as no other clock goes on during sleep on every system. */
  readonly nowMs: () => number;
  /** The time since the last key or mouse movement. Undefined where that can't be observed. */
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

/** The readings of a system that has no sensors of its own. */
export const PLAIN_SENSORS: Sensors = {
  nowMs: () => Date.now(),
  idleSeconds: ignore,
  isOnBattery: () => false,
  isMetered: () => false,
  memory: () => ({
    totalBytes: os.totalmem(),
    // The free memory that macOS reports leaves out its caches, so it would always seem short.
    availableBytes: process.platform === 'darwin' ? os.totalmem() : os.freemem(),
  }),
  othersCpuSeconds: () => 0,
  onSleep: () => ignore,
  keepAwake: () => ({ isHeld: () => false, release: ignore }),
  close: ignore,
};

/** The CPU seconds so far of this process and of each that descends from it, by process id. */
type OwnProcesses = () => ReadonlyMap<number, number>;

/** Makes the sensor `othersCpuSeconds`: what the system has used, less what is ours. */
export function othersCpu(
  ownProcesses: OwnProcesses,
  cpus: () => Pick<os.CpuInfo, 'times'>[] = os.cpus,
): () => number {
  let last: ReadonlyMap<number, number> = new Map();
  let ownSeconds = 0;
  return () => {
    const own = ownProcesses();
    // Adding up the growth keeps a worker's time counted as ours after the worker has gone.
    for (const [pid, seconds] of own) ownSeconds += Math.max(seconds - (last.get(pid) ?? 0), 0);
    last = own;
    const cores = cpus();
    const busySeconds = sum(cores.map(({ times }) => times.user + times.nice + times.sys)) / 1000;
    return (busySeconds - ownSeconds) / Math.max(cores.length, 1);
  };
}

/** What Windows tells of its sessions. It shows input only to programs in the same session. */
export interface Sessions {
  readonly ownId: number;
  readonly consoleId: () => number;
  readonly ownIdleSeconds: () => number | undefined;
  /** The sessions that somebody is signed in and connected to. Undefined if Windows won't say. */
  readonly active: () => Promise<readonly { id: number; isLocked: boolean }[] | undefined>;
}

/**
 * Makes the sensor `idleSeconds`. For a host that a service, SSH or another user started, a
 * session that is locked or signed out counts as away, and an open one can't be observed.
 */
export function sessionInput(
  sessions: Sessions,
  nowMs: () => number,
): () => Promise<number | undefined> {
  let lastPresenceMs = nowMs();
  return async () => {
    const { ownId } = sessions;
    // The usual case needs no call to the session service.
    const active =
      sessions.consoleId() === ownId ? [{ id: ownId, isLocked: false }] : await sessions.active();
    const isOwnActive = active?.some(({ id }) => id === ownId);
    if (!isOwnActive && active?.every(({ isLocked }) => isLocked))
      return (nowMs() - lastPresenceMs) / 1000;
    lastPresenceMs = nowMs();
    return isOwnActive ? sessions.ownIdleSeconds() : undefined;
  };
}
