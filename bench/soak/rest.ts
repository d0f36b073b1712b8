// What a host may still hold when nothing is asked of it.
import { setTimeout as sleep } from 'node:timers/promises';
import { listProcesses, readOfProcess } from '../process-tree.ts';
import type { Host } from './hosts.ts';
import { DEADLINE_MS, type Journal } from './journal.ts';
import { usageOf, type Usage } from './usage.ts';

/** Below a lease's lifetime, so that one that nobody gave back can't expire unnoticed. */
const GIVE_BACK_MS = 10_000;
/** Long enough for the soak's own idle connections to close. */
const QUIET_MS = 3_000;

/** Records what `find` still finds after so long. */
export async function expectNone(
  journal: Journal,
  find: () => Promise<string[]> | string[],
  patienceMs = GIVE_BACK_MS,
): Promise<void> {
  const deadlineMs = performance.now() + patienceMs;
  let found = await find();
  while (found.length > 0 && performance.now() < deadlineMs) found = await sleep(500).then(find);
  for (const text of found) journal.fault(`Left over: ${text}`);
}

async function requestsOn({ name, url, status }: Host): Promise<string[]> {
  const signal = AbortSignal.timeout(DEADLINE_MS);
  const metrics = await (await fetch(`${url}/metrics`, { signal })).text();
  const { stages } = await status();
  return [
    ...(metrics.match(/^stagecoach_requests_(active|waiting) [1-9].*/gm) ?? []),
    ...stages
      .filter((stage) => stage.active_sequences > 0)
      .map((stage) => `a sequence in ${stage.model}, ${stage.name}`),
  ].map((text) => `${text} on ${name}`);
}

/** A lease holds its loan, and a loan its worker and its reservation. */
async function loadsOn({ name, status }: Host): Promise<string[]> {
  const { stages, routes, memory } = await status();
  return [
    ...routes.map(({ model }) => `the route of ${model}`),
    ...stages.map(({ model }) => `a worker of ${model}`),
    ...memory.reservations.map(({ owner }) => `the reservation for ${owner}`),
  ].map((text) => `${text} on ${name}`);
}

function childrenOf(host: Host): { pid: number; command: string }[] {
  return listProcesses()
    .filter(({ parent }) => parent === host.pid)
    .map(({ pid }) => ({ pid, command: readOfProcess(pid, 'cmdline').replaceAll('\0', ' ') }));
}

/** The tokenizer's program and one grammar's for each client may stay. Their pipes would count. */
async function endPrograms(host: Host, journal: Journal, clients: number): Promise<void> {
  const programs = childrenOf(host).filter(({ command }) => command.includes('/tasks/text/'));
  if (programs.length > 1 + clients)
    journal.fault(`Left over: ${programs.length} text and grammar programs on ${host.name}`);
  for (const { pid } of programs) process.kill(pid, 'SIGKILL');
  await expectNone(journal, () =>
    childrenOf(host).map(({ pid, command }) => `process ${pid} of ${host.name}: ${command}`),
  );
}

/** Unloads everything, checks that it is given back, and returns what each host still uses. */
export async function bringToRest(
  hosts: readonly Host[],
  journal: Journal,
  clients: number,
): Promise<Usage[]> {
  const onAll = async (find: (host: Host) => Promise<string[]>): Promise<string[]> =>
    (await Promise.all(hosts.map(find))).flat();
  await expectNone(journal, () => onAll(requestsOn));
  for (const host of hosts) {
    for (const { model } of (await host.status()).routes)
      await journal.attempt('unload', { host, model }, (signal) =>
        host.call('unload', { model }, { signal }),
      );
  }
  await expectNone(journal, () => onAll(loadsOn));
  for (const host of hosts) await endPrograms(host, journal, clients);
  await sleep(QUIET_MS);
  return Promise.all(hosts.map((host) => usageOf(host, journal)));
}
