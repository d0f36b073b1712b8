import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../../src/shared/errors.ts';
import { at } from '../../src/shared/lists.ts';
import { settlesWithin } from '../../src/shared/waiting.ts';
import { owning } from '../owned.ts';
import { listProcesses, readOfProcess } from '../process-tree.ts';
import { startHosts, type Host, type Hosts } from './hosts.ts';
import { DEADLINE_MS, Journal } from './journal.ts';
import { bringToRest, expectNone } from './rest.ts';
import { CLIENTS, sendEachOnce, sendMix } from './traffic.ts';
import { KILLS } from './upsets.ts';
import { trendsOf, usageOf, type Trend, type Usage } from './usage.ts';

const SAMPLE_EVERY_MS = 5_000;

export interface Figures {
  readonly trends: readonly Trend[];
  /** With nothing loaded, before the mix and after it. */
  readonly at_rest: readonly { host: string; before: Usage; after: Usage }[];
}

export interface Findings extends Figures {
  readonly counts: Journal['counts'];
  readonly longest_request_s: number;
  readonly faults: readonly string[];
}

async function watch(host: Host, journal: Journal, isOver: () => boolean): Promise<Trend[]> {
  const samples: Usage[] = [];
  while (samples.length < 2 || !isOver()) {
    await sleep(SAMPLE_EVERY_MS);
    const usage = await usageOf(host, journal);
    if (samples.push(usage) % 12 > 0) continue;
    const { heap_mib: heap, rss_mib: rss } = usage;
    console.error(`${host.name}: heap ${heap.toFixed(1)} MiB, RSS ${rss.toFixed(1)} MiB`);
  }
  return trendsOf(host.name, samples, journal);
}

async function exercise(
  hosts: Hosts,
  journal: Journal,
  minutes: number,
  seed: string,
): Promise<Figures> {
  // Links and files that open at their first use belong to the state to return to.
  await sendEachOnce(hosts, journal, seed);
  const before = await bringToRest(hosts.all, journal, CLIENTS);
  console.error(`Soaking for ${minutes} min with seed ${seed}`);
  const endMs = performance.now() + minutes * 60_000;
  const isOver = (): boolean => performance.now() >= endMs;
  const [watched] = await Promise.all([
    Promise.all(hosts.all.map((host) => watch(host, journal, isOver))),
    sendMix(hosts, journal, seed, isOver),
  ]);
  const after = await bringToRest(hosts.all, journal, CLIENTS);
  return {
    trends: watched.flat(),
    at_rest: hosts.all.map(({ name }, index) => ({
      host: name,
      before: at(before, index),
      after: at(after, index),
    })),
  };
}

function growthIn({ trends, at_rest: atRest }: Figures): string[] {
  return [
    ...trends
      .filter(({ late, most }) => late > most)
      .map(
        ({ host, measure, early, late }) =>
          `${measure} of ${host} grew from ${early.toFixed(1)} to ${late.toFixed(1)}`,
      ),
    ...atRest.flatMap(({ host, before, after }) =>
      (['descriptors', 'handles'] as const)
        .filter((measure) => after[measure] > before[measure])
        .map((measure) => `Left over: ${after[measure] - before[measure]} ${measure} on ${host}`),
    ),
  ];
}

async function stop(host: Host, journal: Journal): Promise<void> {
  if (await settlesWithin(host.close(), DEADLINE_MS)) return;
  journal.fault(`${host.name} does not stop`);
  if (host.pid) process.kill(host.pid, 'SIGKILL');
}

export async function soak(folder: string, minutes: number, seed: string): Promise<Findings> {
  const journal = new Journal();
  // Every process that is started inherits this, so that it is found even as an orphan.
  const mark = (process.env.SOAK_MARK = randomUUID());
  const figures = await owning(async (own) => {
    const hosts = await startHosts(own, folder);
    for (const host of hosts.all) own({ close: () => stop(host, journal) });
    return exercise(hosts, journal, minutes, seed).catch((error: unknown): Figures => {
      journal.fault(`The soak could not go on: ${messageOf(error)}`);
      return { trends: [], at_rest: [] };
    });
  });
  for (const text of growthIn(figures)) journal.fault(text);
  for (const kind of Object.values(KILLS))
    if (!journal.counts[kind]) journal.fault(`The soak ended without a ${kind}`);
  await expectNone(journal, () =>
    listProcesses()
      .filter(({ pid }) => readOfProcess(pid, 'environ').includes(mark))
      .map(({ pid }) => `process ${pid}: ${readOfProcess(pid, 'cmdline').replaceAll('\0', ' ')}`),
  );
  const { counts, faults, longestMs } = journal;
  return { ...figures, counts, longest_request_s: longestMs / 1000, faults };
}
