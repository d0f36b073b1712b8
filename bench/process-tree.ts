import fs from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { ownProcesses } from '../src/main/machine/sensors/linux.ts';
import { sum } from '../src/shared/lists.ts';
import { KIB } from '../src/shared/sizes.ts';

const REST_MS = 40;
const LONGEST_UNREST_MS = 120_000;

export interface ProcessFacts {
  readonly pid: number;
  readonly parent: number;
  readonly rssBytes: number;
  readonly peakBytes: number;
}

/** A file of a Linux process, which is empty once the process has ended. */
export function readOfProcess(pid: number | string, file: string): string {
  try {
    return fs.readFileSync(`/proc/${pid}/${file}`, 'utf8');
  } catch {
    return '';
  }
}

export function listProcesses(): ProcessFacts[] {
  return fs
    .readdirSync('/proc')
    .filter((name) => /^\d+$/.test(name))
    .map((name) => {
      const status = readOfProcess(name, 'status');
      const field = (key: string): number =>
        Number(new RegExp(`^${key}:\\s*(\\d+)`, 'm').exec(status)?.[1] ?? 0);
      return {
        pid: Number(name),
        parent: field('PPid'),
        rssBytes: field('VmRSS') * KIB,
        peakBytes: field('VmHWM') * KIB,
      };
    });
}

/**
 * The peak RSS of a Linux process plus that of each living descendant. Pages that they share, such
 * as Node's binary, count once for each.
 */
export function peakBytesOfTree(rootPid: number | undefined): number {
  const processes = listProcesses();
  const total = ({ pid, peakBytes }: ProcessFacts): number =>
    peakBytes + sum(processes.filter(({ parent }) => parent === pid).map(total));
  const root = processes.find(({ pid }) => pid === rootPid);
  if (!root) throw new Error(`Process ${String(rootPid)} has ended`);
  return total(root);
}

/** An engine's threads spin for a while after a trial, and would take a core from the next engine. */
export async function untilChildrenRest(): Promise<void> {
  const cpuSeconds = (): number =>
    sum([...ownProcesses()].map(([pid, seconds]) => (pid === process.pid ? 0 : seconds)));
  for (let waitedMs = 0; waitedMs < LONGEST_UNREST_MS; waitedMs += REST_MS) {
    const before = cpuSeconds();
    await sleep(REST_MS);
    if (cpuSeconds() === before) return;
  }
  throw new Error('An engine keeps computing after its trial');
}
