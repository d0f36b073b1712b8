import { createHash } from 'node:crypto';
import { once } from 'node:events';
import fs from 'node:fs';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import path from 'node:path';
import { pathToFileURL } from 'node:url';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Home } from '../../src/main/home/home.ts';
import { Host } from '../../src/main/host.ts';
import { httpBridge } from '../../src/shared/http-bridge.ts';
import { json, ON_LOOPBACK, serve, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from '../support/folders.ts';
import { dense, plain, stockOutputs, X } from '../support/graphs.ts';
import { openHost, startHost } from '../support/host.ts';
import { addressOf } from '../support/network.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { expectWhole } from '../support/whole-home.ts';

const graphFolder = () => folderWith({ 'm.onnx': dense() });

/** Runs a command, and returns a home for each moment at which it could have been killed. */
async function killedDuring(home: string, ...words: string[]) {
  const folder = newFolder();
  const preload = pathToFileURL(path.join(ROOT, 'test/support/snapshots.js'));
  const env = { NODE_OPTIONS: `--import ${preload}`, SNAPSHOT_HOME: home, SNAPSHOT_FOLDER: folder };
  expect(await stagecoach(home, words, { env })).toMatchObject({ code: 0 });
  const names = fs.readdirSync(folder).sort();
  return [...names.map((name) => path.join(folder, name)), home];
}

/** Starts a host on each home, which must then be whole. Returns the different things that `look` saw. */
async function afterRestarts(homes: string[], look: (host: Host) => unknown) {
  const seen = new Map<string, unknown>();
  for (const folder of homes) {
    const home = new Home(folder);
    const unlock = home.tryLock()!;
    const host = await Host.open({ home, unlock, flags: {}, reach: 'none', log: () => {} });
    try {
      expectWhole(folder);
      const state = await look(host);
      seen.set(JSON.stringify(state), state);
    } finally {
      await host.close();
    }
  }
  return [...seen.values()];
}

const modelsOf = async ({ call }: Host) =>
  Object.fromEntries((await call('models', {})).map(({ name, kind }) => [name, kind]));

/** A hub with the one repository owner/net, for this test's child processes. */
async function useHub(contents: Record<string, Uint8Array | object>) {
  const files = Object.entries(contents).map(([name, content]) => {
    const bytes = Buffer.from(content instanceof Uint8Array ? content : JSON.stringify(content));
    return { name, bytes, oid: createHash('sha256').update(bytes).digest('hex') };
  });
  const tree = files.map(({ name, bytes, oid }) => ({
    type: 'file',
    path: name,
    size: bytes.length,
    lfs: { oid },
  }));
  const server = http.createServer(({ url = '', headers: { range } }, response) => {
    const file = files.find(({ name }) => url.endsWith(`/${name}`));
    if (!file) return response.end(JSON.stringify(/tree/.test(url) ? tree : { sha: 'c0' }));
    return response
      .writeHead(range ? 206 : 200)
      .end(file.bytes.subarray(Number(/\d+/.exec(range ?? '0'))));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  vi.stubEnv('HF_ENDPOINT', `http://127.0.0.1:${(server.address() as AddressInfo).port}`);
  onTestFinished(() => void (vi.unstubAllEnvs(), server.close().closeAllConnections()));
}

/** So many of the items, evenly spread. */
const some = <Item>(items: Item[], count: number) =>
  Array.from({ length: count }, (_, index) => items[Math.floor((index * items.length) / count)]);

test("a kill during a home's first start, or a change of a setting, leaves the old value or the new", async () => {
  const home = newFolder();
  const homes = [
    ...(await killedDuring(home, 'config', 'set', 'threads', '2')).slice(0, -1),
    ...(await killedDuring(home, 'config', 'set', 'threads', '3')),
  ];
  expect(await afterRestarts(homes, ({ settings }) => settings.current.threads)).toEqual([
    null,
    2,
    3,
  ]);
});

test('a kill during an import leaves the model that it replaces, or the new one', async () => {
  const home = newFolder();
  await json(home, 'add', graphFolder(), '--name', 'm');
  const homes = await killedDuring(home, 'add', SAMPLE, '--name', 'm');
  expect(homes.length).toBeGreaterThan(20);
  expect(await afterRestarts(homes, modelsOf)).toEqual([{ m: 'graph' }, { m: 'stage_graph' }]);
});

test('a kill during a removal leaves the model whole or gone, and the others whole', async () => {
  const home = newFolder();
  await json(home, 'add', graphFolder(), '--name', 'stays');
  await json(home, 'add', SAMPLE, '--name', 'goes');
  expect(await afterRestarts(await killedDuring(home, 'remove', 'goes'), modelsOf)).toEqual([
    { goes: 'stage_graph', stays: 'graph' },
    { stays: 'graph' },
  ]);
});

test('after a kill during a download from the hub, adding it again gives the same model', async () => {
  await useHub(tinyCheckpoint({ config: { num_hidden_layers: 1 }, shards: 2 }));
  const home = newFolder();
  const homes = await killedDuring(home, 'add', 'owner/net');
  expect(await afterRestarts(homes, modelsOf)).toEqual([{}, { net: 'language' }]);

  // Downloads are all that a restart keeps, so one home for each state of those will do.
  const downloadsOf = (folder: string) =>
    fs
      .readdirSync(folder, { recursive: true, encoding: 'utf8' })
      .filter((name) => /^downloads./.test(name) && !name.endsWith('.tmp'))
      .join();
  const distinct = [...new Map(homes.map((folder) => [downloadsOf(folder), folder])).values()];
  const [{ id }] = await json(home, 'models');
  const addAgain = async ({ call }: Host) => (await call('add', { source: 'owner/net' })).id;
  expect(await afterRestarts(some(distinct, 9), addAgain)).toEqual([id]);
});

test("after a kill while a peer's model arrives, the rest is fetched and it runs", async () => {
  const sharer = await openHost({ contribute: 'never' });
  await sharer.call('add', { source: graphFolder(), name: 'm', private: false });
  const home = newFolder();
  await json(home, 'network', 'join', (await sharer.call('network_create', {})).invite);
  await json(home, 'config', 'set', 'discovery', 'off');
  await json(home, 'config', 'set', 'peer', addressOf(sharer));
  const homes = await killedDuring(home, 'load', 'm');
  expect(await afterRestarts(homes, modelsOf)).toEqual([{}, { m: 'graph' }]);

  const halfway = homes.filter((folder) =>
    fs.readdirSync(path.join(folder, 'blobs')).some((name) => name.endsWith('.part')),
  );
  const expected = await stockOutputs(dense(), [X]);
  const again = await startHost({}, { home: new Home(halfway.at(-1)!) });
  onTestFinished(() => again.close());
  const { outputs } = await again.call('run', { model: 'm', inputs: [X] });
  expect(plain(outputs)).toEqual(plain(expected));
});

test('of hosts that start on one home at once, one runs; killed in an import, it makes way', async () => {
  const home = newFolder();
  await json(home, 'add', SAMPLE, '--name', 'sample');
  const starts = await Promise.allSettled([1, 2, 3].map(() => serve(home, ...ON_LOOPBACK)));
  const running = starts.flatMap((start) => (start.status === 'fulfilled' ? start.value : []));
  const refusals = starts.flatMap((start) =>
    start.status === 'rejected' ? `${start.reason}` : [],
  );
  expect(running).toHaveLength(1);
  for (const refusal of refusals) expect(refusal).toContain('host_running');

  const [{ url, stop }] = running;
  const call = httpBridge(url, new Home(home).identity().owner_token);
  const onEvent = () => void stop('SIGKILL');
  const source = folderWith(tinyCheckpoint({ config: { num_hidden_layers: 100 } }));
  await expect(call('add', { source }, { onEvent })).rejects.toThrow();
  expect(await json(home, 'models')).toMatchObject([{ name: 'sample' }]);
  expectWhole(home);
});
