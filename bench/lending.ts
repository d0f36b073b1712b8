import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { create, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { Home } from '../src/main/home/home.ts';
import { Host, type HostOptions } from '../src/main/host.ts';
import { inlineTensor, makeNode } from '../src/main/models/nodes.ts';
import { declare } from '../src/main/models/ports.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import { at } from '../src/shared/lists.ts';
import type { Settings } from '../src/shared/settings.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { DTYPES, type Tensor } from '../src/shared/tensor.ts';
import { ignore } from '../src/shared/waiting.ts';
import { atMost, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { stagecoach } from './stagecoach-engine.ts';

const ON_LOOPBACK = { discovery: 'off', peer_host: '127.0.0.1', peer_port: 0 } as const;
const KERNEL_LENGTH = 2 ** 21;
const SIGNAL_LENGTH = 2 * KERNEL_LENGTH;
const WAIT_MS = 60_000;
const SETTLE_MS = 15_000;
/** V8 compacts the heap once, about a minute after the start. In 30 s, those 0.3 s alone would be 1%. */
const IDLE_MS = 120_000;

function ones(name: string, length: number): Tensor {
  return tensorOf(name, 'float32', [1, 1, length], new Float32Array(length).fill(1));
}

/** One node that takes many minutes. The runtime can cancel a run only between nodes. */
function writeModel(file: string): void {
  const type = DTYPES.float32.onnx;
  const graph = {
    name: 'long',
    input: [declare('x', type, [1, 1, SIGNAL_LENGTH])],
    output: [declare('y', type, [1, 1, SIGNAL_LENGTH - KERNEL_LENGTH + 1])],
    node: [makeNode('Conv', ['x', 'w'], ['y'])],
    initializer: [inlineTensor(ones('w', KERNEL_LENGTH))],
  };
  const model = create(ModelProtoSchema, { irVersion: 9n, opsetImport: [{ version: 18n }], graph });
  fs.writeFileSync(file, toBinary(ModelProtoSchema, model));
}

function openHost(
  folder: string,
  flags: Partial<Settings>,
  sensors?: HostOptions['sensors'],
): Promise<Host> {
  const home = new Home(folder);
  const unlock = home.tryLock() ?? ignore;
  const all = { ...ON_LOOPBACK, ...flags };
  return Host.open({ home, unlock, flags: all, reach: 'listen', log: ignore, sensors });
}

async function cpuSecondsOf(pid: number): Promise<number | undefined> {
  const own =
    process.platform === 'win32'
      ? (await import('../src/main/machine/sensors/windows.ts')).windowsProcesses()
      : (await import('../src/main/machine/sensors/linux.ts')).ownProcesses();
  return own.get(pid);
}

/** Resolves with the seconds that it took. */
async function until(isDone: () => boolean | Promise<boolean>): Promise<number> {
  const startMs = performance.now();
  while (!(await isDone())) {
    if (performance.now() - startMs > WAIT_MS) throw new Error(`Timed out: ${isDone.toString()}`);
    await sleep(10);
  }
  return (performance.now() - startMs) / 1000;
}

/** The seconds from the owner's return until the lent worker is gone, and until its bytes are back. */
async function measureReturn(
  requester: Host,
  lender: Host,
  owner: { idleSeconds: number },
): Promise<[number, number]> {
  owner.idleSeconds = 600;
  await until(async () =>
    (await requester.network.survey()).some(({ advert }) => advert.contributing),
  );
  const run = requester.call('run', { model: 'long', inputs: [ones('x', SIGNAL_LENGTH)] });
  await Promise.race([run, until(() => lender.stages.list().length > 0)]);
  const { pid } = at(lender.stages.list(), 0).figures();
  const loadedSeconds = (await cpuSecondsOf(pid)) ?? 0;
  await until(async () => ((await cpuSecondsOf(pid)) ?? 0) > loadedSeconds + 2);
  owner.idleSeconds = 0;
  const seconds = await Promise.all([
    until(async () => (await cpuSecondsOf(pid)) === undefined),
    until(() => lender.ledger.reservedBytes === 0),
  ]);
  await run.catch(ignore);
  return seconds;
}

/** The share of one core that a real `serve` uses, with its real sensors and a peer. */
async function measureIdle(home: string, peer: Host): Promise<number> {
  stagecoach(home, ['network', 'join', peer.network.invite()]);
  const flags = ['--home', home, '--port', '0', '--discovery', 'off', '--json'];
  const links = ['--peer-host', '127.0.0.1', '--peer-port', '0'];
  const words = ['serve', ...flags, ...links, '--peer', peer.network.status()?.address ?? ''];
  const child = spawn(process.execPath, [packagePath('dist/main/cli/main.js'), ...words], {
    stdio: ['ignore', 'pipe', 'ignore'],
  });
  const exited = once(child, 'exit');
  try {
    await Promise.race([once(createInterface(child.stdout), 'line'), exited]);
    await until(() => peer.network.peers().some(({ state }) => state === 'online'));
    await sleep(SETTLE_MS);
    const used = async (): Promise<number> => (await cpuSecondsOf(child.pid ?? 0)) ?? NaN;
    const before = await used();
    await sleep(IDLE_MS);
    return (100 * ((await used()) - before)) / (IDLE_MS / 1000);
  } finally {
    child.kill();
    await exited;
  }
}

/** How soon the owner has the PC back, and what it costs to wait for them to leave. */
export async function measureLending(folder: string, { rounds }: Options): Promise<Measured> {
  console.error('Measuring lending');
  writeModel(path.join(folder, 'long.onnx'));
  const owner = { idleSeconds: 0 };
  const returns: [number, number][] = [];
  const requester = await openHost(path.join(folder, 'requester'), { memory: '1m' });
  try {
    await requester.call('add', {
      source: path.join(folder, 'long.onnx'),
      name: 'long',
      private: false,
    });
    const invite = await requester.network.create();
    const lender = await openHost(
      path.join(folder, 'lender'),
      { peer: [requester.network.status()?.address ?? ''], idle_cpu_percent: 100 },
      { idleSeconds: () => owner.idleSeconds, isOnBattery: () => false },
    );
    try {
      await lender.network.join(invite);
      while (returns.length < rounds) returns.push(await measureReturn(requester, lender, owner));
    } finally {
      await lender.close();
    }
    await until(() => requester.network.peers().every(({ state }) => state === 'offline'));
    const idlePercent = await measureIdle(path.join(folder, 'idle'), requester);
    const longest = (index: 0 | 1): number => Math.max(...returns.map((pair) => pair[index]));
    return {
      comparisons: [],
      targets: [
        atMost("From the owner's return until lent computing stops, s", longest(0), 1),
        atMost("From the owner's return until lent memory is back, s", longest(1), 5),
        atMost('An idle host with a peer, % of a core', idlePercent, 1),
      ],
    };
  } finally {
    await requester.close();
  }
}
