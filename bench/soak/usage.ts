import fs from 'node:fs';
import { sum } from '../../src/shared/lists.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { unlessAborted } from '../../src/shared/waiting.ts';
import { spreadOf } from '../figures.ts';
import { listProcesses } from '../process-tree.ts';
import type { Host } from './hosts.ts';
import { DEADLINE_MS, type Journal } from './journal.ts';
import { STEADY } from './models.ts';

/** What `report-usage.js` answers. */
interface Report {
  readonly rssBytes: number;
  readonly heapBytes: number;
  readonly handles: readonly string[];
  readonly warnings: readonly string[];
}

/** What is sampled, and by how much its median may grow. Counts move with what is loaded. */
const ALLOWED_GROWTH = {
  heap_mib: { share: 0.03, amount: 0 },
  rss_mib: { share: 0.05, amount: 0 },
  steady_workers_rss_mib: { share: 0.05, amount: 0 },
  descriptors: { share: 0, amount: 16 },
  handles: { share: 0, amount: 16 },
  children: { share: 0, amount: 4 },
};
type Measure = keyof typeof ALLOWED_GROWTH;
export type Usage = Readonly<Record<Measure, number>> & { readonly steady_pids: string };

export interface Trend {
  readonly host: string;
  readonly measure: Measure;
  readonly early: number;
  readonly late: number;
  readonly most: number;
}

export async function usageOf(host: Host, journal: Journal): Promise<Usage> {
  const { stages } = await host.status();
  const asked = host.askPreload({});
  const report = (await unlessAborted(asked, AbortSignal.timeout(DEADLINE_MS))) as Report;
  for (const warning of report.warnings) journal.fault(`${host.name} warns: ${warning}`);
  const children = listProcesses().filter(({ parent }) => parent === host.pid);
  const steady = children.filter(({ pid }) =>
    stages.some((stage) => stage.pid === pid && stage.model === STEADY),
  );
  return {
    heap_mib: report.heapBytes / MIB,
    rss_mib: report.rssBytes / MIB,
    steady_workers_rss_mib: sum(steady.map(({ rssBytes }) => rssBytes)) / MIB,
    descriptors: fs.readdirSync(`/proc/${String(host.pid)}/fd`).length,
    handles: report.handles.length,
    children: children.length,
    steady_pids: steady.map(({ pid }) => pid).join(' '),
  };
}

/** The first third of the samples is warm-up. The medians of the other two are compared. */
export function trendsOf(host: string, samples: readonly Usage[], journal: Journal): Trend[] {
  const third = Math.max(Math.floor(samples.length / 3), 1);
  const pids = new Set(samples.slice(-2 * third).map((sample) => sample.steady_pids));
  if (pids.size > 1 || pids.has('')) journal.fault(`${host} has no workers that stay throughout`);
  return (Object.keys(ALLOWED_GROWTH) as Measure[]).map((measure) => {
    const values = samples.map((sample) => sample[measure]);
    const early = spreadOf(values.slice(-2 * third, -third)).median;
    const late = spreadOf(values.slice(-third)).median;
    const { share, amount } = ALLOWED_GROWTH[measure];
    return { host, measure, early, late, most: early * (1 + share) + amount };
  });
}
