import fs from 'node:fs';
import { sum } from '../src/shared/lists.ts';
import { KIB } from '../src/shared/sizes.ts';

function statusOf(pid: string): string {
  try {
    return fs.readFileSync(`/proc/${pid}/status`, 'utf8');
  } catch {
    // It has ended since the listing.
    return '';
  }
}

/**
 * The peak RSS of a Linux process plus that of each living descendant. Pages that they share, such
 * as Node's binary, count once for each.
 */
export function peakBytesOfTree(rootPid: number | undefined): number {
  const processes = fs
    .readdirSync('/proc')
    .filter((name) => /^\d+$/.test(name))
    .map((name) => {
      const status = statusOf(name);
      const field = (key: string): number =>
        Number(new RegExp(`^${key}:\\s*(\\d+)`, 'm').exec(status)?.[1] ?? 0);
      return { pid: Number(name), parent: field('PPid'), peakBytes: field('VmHWM') * KIB };
    });
  const total = ({ pid, peakBytes }: (typeof processes)[number]): number =>
    peakBytes + sum(processes.filter(({ parent }) => parent === pid).map(total));
  const root = processes.find(({ pid }) => pid === rootPid);
  if (!root) throw new Error(`Process ${String(rootPid)} has ended`);
  return total(root);
}
