import os from 'node:os';
import { sum } from '../../../shared/lists.ts';

/** The CPU seconds so far of this process and of each that descends from it, by process id. */
export type OwnProcesses = () => ReadonlyMap<number, number>;

/** Makes the sensor `othersCpuSeconds`: what the system has used, less what is ours. */
export function othersCpu(
  ownProcesses: OwnProcesses,
  cpus: () => Pick<os.CpuInfo, 'times'>[] = os.cpus,
): () => number {
  let last: ReadonlyMap<number, number> = new Map();
  let ownSeconds = 0;
  return () => {
    const own = ownProcesses();
    // By growth, so that what a worker used stays ours when it is gone.
    for (const [pid, seconds] of own) ownSeconds += Math.max(seconds - (last.get(pid) ?? 0), 0);
    last = own;
    const cores = cpus();
    const busySeconds = sum(cores.map(({ times }) => times.user + times.nice + times.sys)) / 1000;
    return (busySeconds - ownSeconds) / Math.max(cores.length, 1);
  };
}
