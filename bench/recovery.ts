import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { Home } from '../src/main/home/home.ts';
import { Host } from '../src/main/host.ts';
import { blobsOf, totalBytes } from '../src/main/models/manifest.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import { at } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { ignore } from '../src/shared/waiting.ts';
import { atLeast, atMost, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { SMOLLM2_360M, writeRandomCheckpoint } from './random-checkpoint.ts';
import { stagecoach } from './stagecoach-engine.ts';

const MODEL = 'measured';
const PROMPT_TOKENS = 200;
const TOKENS = { beforeFault: 50, all: 80 };
const LENT_LAYERS = 8;
const ON_LOOPBACK = { discovery: 'off', peer_host: '127.0.0.1', peer_port: 0 } as const;

async function until(isSo: () => boolean): Promise<void> {
  for (let waitedMs = 0; !isSo(); waitedMs += 100) {
    if (waitedMs > 120_000) throw new Error(`Gave up waiting for ${isSo.toString()}`);
    await sleep(100);
  }
}

/** A real `serve` in the network of `invite`. */
async function serve(
  home: string,
  invite: string,
  flags: string[],
): Promise<ReturnType<typeof spawn>> {
  if (!fs.existsSync(home)) stagecoach(home, ['network', 'join', invite]);
  const all = [
    '--home',
    home,
    '--json',
    '--port',
    '0',
    '--peer-host',
    '127.0.0.1',
    '--peer-port',
    '0',
    '--discovery',
    'off',
  ];
  const child = spawn(
    process.execPath,
    [packagePath('dist/main/cli/main.js'), 'serve', ...all, ...flags],
    {
      stdio: ['ignore', 'pipe', 'ignore'],
    },
  );
  await once(createInterface(child.stdout), 'line');
  return child;
}

/** The longest wait for a token, in seconds, of a generation during which `fault` happens. */
async function longestPause(host: Host, fault: () => void): Promise<number> {
  const [stage] = host.stages.list().filter((one) => one.status().name.endsWith('head'));
  const runsBefore = stage?.figures().runs ?? 0;
  let last = { runs: 0, atMs: performance.now() };
  let longestMs = 0;
  // The head runs once for each token.
  const watch = setInterval(() => {
    const runs = (stage?.figures().runs ?? 0) - runsBefore;
    if (runs === last.runs) return;
    if (last.runs >= TOKENS.beforeFault)
      longestMs = Math.max(longestMs, performance.now() - last.atMs);
    else if (runs >= TOKENS.beforeFault) fault();
    last = { runs, atMs: performance.now() };
  }, 5);
  const prompt = Array.from({ length: PROMPT_TOKENS }, (_, index) => index);
  await host
    .call('chat', {
      model: MODEL,
      input_ids: prompt,
      max_tokens: TOKENS.all,
      ignore_eos: true,
      speculation: false,
    })
    .finally(() => clearInterval(watch));
  if (last.runs < TOKENS.all - 1) throw new Error('The head did not outlast the fault.');
  return longestMs / 1000;
}

/** MiB/s, from the request until every file is verified and on the disk of a host that had none. */
async function measureTransfer(folder: string, invite: string, address: string): Promise<number> {
  const home = new Home(folder);
  const flags = { ...ON_LOOPBACK, peer: [address] };
  const host = await Host.open({
    home,
    unlock: home.tryLock() ?? ignore,
    flags,
    reach: 'dial',
    log: ignore,
  });
  try {
    await host.network.join(invite);
    const signal = AbortSignal.timeout(600_000);
    const model = await host.library.model(MODEL, signal);
    const files = host.library.supply.missing(blobsOf(model.manifest));
    const startMs = performance.now();
    await host.library.supply.provide(model, files, { signal });
    return totalBytes(files) / MIB / ((performance.now() - startMs) / 1000);
  } finally {
    await host.close();
    fs.rmSync(folder, { recursive: true });
  }
}

export async function measureRecovery(
  folder: string,
  { rounds, threads }: Options,
): Promise<Measured> {
  const homeOf = (name: string): string => path.join(folder, name);
  writeRandomCheckpoint(homeOf('checkpoint'), SMOLLM2_360M);
  stagecoach(homeOf('requester'), [
    'add',
    '--no-private',
    homeOf('checkpoint'),
    '--name',
    MODEL,
    '--quantize',
    'int4',
  ]);
  const { invite } = stagecoach(homeOf('requester'), [
    'network',
    'create',
    '--discovery',
    'off',
  ]) as { invite: string };

  const source = await serve(homeOf('requester'), invite, []);
  const { network } = stagecoach(homeOf('requester'), ['status']) as {
    network: { address: string };
  };
  const rates: number[] = [];
  for (let round = 0; round < rounds; round++)
    rates.push(await measureTransfer(homeOf('fetcher'), invite, network.address));
  source.kill();
  await once(source, 'exit');

  const home = new Home(homeOf('requester'));
  const flags = {
    ...ON_LOOPBACK,
    threads,
    context: 1024,
    spot_check: 0,
    max_layers: SMOLLM2_360M.num_hidden_layers - LENT_LAYERS,
  };
  const host = await Host.open({
    home,
    unlock: home.tryLock() ?? ignore,
    flags,
    reach: 'listen',
    log: ignore,
  });
  const lending = [
    '--contribute',
    'always',
    '--threads',
    String(threads),
    '--max-layers',
    String(LENT_LAYERS),
    '--peer',
    host.network.status()?.address ?? '',
  ];
  const lenders = new Map<string, ReturnType<typeof spawn>>();
  const start = async (name: string): Promise<unknown> =>
    lenders.set(name, await serve(homeOf(name), invite, [...lending, '--name', name]));
  const pauses = { SIGKILL: [] as number[], SIGSTOP: [] as number[] };
  try {
    await Promise.all([start('one'), start('two')]);
    for (let round = 0; round < 2 * rounds; round++) {
      await until(() => host.network.online().length === 2);
      for (const { id } of host.network.online()) host.network.standing.pardon(id);
      const { stages } = await host.call('load', { model: MODEL, keep: true });
      await until(() => host.network.online().every(({ advert }) => advert.loaded[0]?.is_ready));
      const name = at(
        stages.flatMap(({ peer }) => peer?.name ?? []),
        0,
      );
      const signal = round % 2 === 0 ? 'SIGKILL' : 'SIGSTOP';
      pauses[signal].push(await longestPause(host, () => lenders.get(name)?.kill(signal)));
      lenders.get(name)?.kill('SIGKILL');
      await sleep(500);
      await start(name);
    }
  } finally {
    await host.close();
    for (const lender of lenders.values()) lender.kill('SIGKILL');
  }
  return {
    comparisons: [],
    targets: [
      atMost('The longest pause after a kill, s', Math.max(...pauses.SIGKILL), 2),
      atMost('The longest pause after a freeze, s', Math.max(...pauses.SIGSTOP), 5),
      atLeast(
        'Weights between two hosts, MiB/s',
        at(
          rates.toSorted((a, b) => a - b),
          rates.length >> 1,
        ),
        150,
      ),
    ],
  };
}
