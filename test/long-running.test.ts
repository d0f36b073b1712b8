import { once } from 'node:events';
import fs from 'node:fs';
import net, { type AddressInfo } from 'node:net';
import path from 'node:path';
import { Duplex } from 'node:stream';
import Protomux from 'protomux';
import { expect, onTestFinished, test, vi } from 'vitest';
import { openChannelStream } from '../src/main/network/links/mux.ts';
import { json, ON_LOOPBACK, serve } from './support/cli.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { dense } from './support/graphs.ts';
import { openHost } from './support/host.ts';
import { eventually } from './support/network.ts';

test('downloads and uploads that nobody came back for are deleted while the host runs', async () => {
  const { host, home } = await openHost();
  const leave = (name: string, days: number) => {
    const file = home.path(name);
    fs.mkdirSync(path.dirname(file), { recursive: true });
    fs.writeFileSync(file, '');
    const seconds = Date.now() / 1000 - days * 24 * 3600;
    for (let place = file; place !== home.folder; place = path.dirname(place))
      fs.utimesSync(place, seconds, seconds);
    return file;
  };
  const kept = [
    leave(`downloads/${'a'.repeat(64)}`, 6),
    leave('downloads/not-ours', 8),
    leave('tmp/import-slow/blobs/weight', 2),
    leave('tmp/upload-slow/dropped/last', 0.5),
    leave('tmp/upload-slow/dropped/first', 2),
  ];
  const gone = [leave(`downloads/${'b'.repeat(64)}`, 8), leave('tmp/upload-old/dropped/m', 2)];
  await host.importer.deleteAbandoned();
  expect([...kept, ...gone].filter((file) => fs.existsSync(file))).toEqual(kept);
});

test('a host outlives whoever read its log', async () => {
  const home = newFolder();
  await json(home, 'network', 'create', '--discovery', 'off');
  const { closeLog, url } = await serve(home, ...ON_LOOPBACK);
  closeLog();
  const logFile = path.join(home, 'logs/serve.log');
  for (const [contribute, line] of [
    ['never', /switched off/],
    ['always', /always on/],
  ] as const) {
    await json(home, 'config', 'set', 'contribute', contribute);
    await eventually(() => fs.readFileSync(logFile, 'utf8')).toMatch(line);
  }
  expect(await json(home, 'status')).toMatchObject({ url });
});

test('a model that is kept no longer stays loaded', async () => {
  const { call, status } = await openHost();
  await call('add', { source: folderWith({ 'm.onnx': dense() }), name: 'a' });
  await call('load', { model: 'a', keep: true });
  await call('load', { model: 'a', keep: false });
  expect(await call('models', {})).toMatchObject([{ kept: false }]);
  expect((await status()).stages).toHaveLength(1);
});

test('joining that is cancelled leaves the PC in no network', async () => {
  const founder = await openHost();
  const { invite } = await founder.call('network_create', {});
  await founder.close();
  const silent = net.createServer((socket) => socket.resume()).listen(0, '127.0.0.1');
  onTestFinished(() => void silent.close());
  await once(silent, 'listening');
  const joiner = await openHost({ peer: [`127.0.0.1:${(silent.address() as AddressInfo).port}`] });
  const cancel = new AbortController();
  silent.once('connection', () => cancel.abort());
  await expect(
    joiner.call('network_join', { invite }, { signal: cancel.signal }),
  ).rejects.toThrow();
  expect((await joiner.status()).network).toBeNull();
});

test('the list of devices is kept for a while, and then made again', async () => {
  const { hardware } = (await openHost()).host;
  const devices = async () => (await hardware.list()).devices;
  const first = await devices();
  expect(await devices()).toBe(first);
  const clock = vi.spyOn(Date, 'now').mockReturnValue(Date.now() + 25 * 3600 * 1000);
  onTestFinished(() => clock.mockRestore());
  expect(await devices()).not.toBe(first);
});

test('closing a channel ends the writes that wait for the link', async () => {
  const stalled = new Duplex({ read() {}, write() {} });
  const channel = openChannelStream(new Protomux(stalled as never), 'test', 'one');
  const writes = [1, 2].map(() => new Promise((done) => channel.write(Buffer.alloc(1e6), done)));
  channel.destroy();
  expect(await Promise.all(writes)).toHaveLength(2);
});
