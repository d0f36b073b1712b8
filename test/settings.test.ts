import fs from 'node:fs';
import { afterAll, describe, expect, test } from 'vitest';
import { serveAtSetAddress } from '../src/main/api/server.ts';
import { Home } from '../src/main/home/home.ts';
import { readSettings, repairSettings } from '../src/main/home/settings-file.ts';
import { Host } from '../src/main/host.ts';
import { DEFAULT_SETTINGS } from '../src/shared/settings.ts';
import { failure, serve } from './support/cli.ts';
import { newFolder } from './support/folders.ts';
import { startHost } from './support/host.ts';
import { answer, eventually, meddle } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

/** Set aside for documentation, so no PC has it. It is only ever listened on, never dialled. */
const NOT_OURS = '192.0.2.1';

const host = await startHost({ speculation: false, context: 128 });
afterAll(() => host.close());
const { call, status } = host;
await call('add', { source: tinyLlama(), quantize: 'none' });
const set = (key: string, value: unknown) => call('config_set', { key, value });

function homeWith(settings: object | string) {
  const home = new Home(newFolder());
  const text = typeof settings === 'string' ? settings : JSON.stringify(settings);
  fs.writeFileSync(home.path('settings.json'), text);
  return home;
}

describe('a setting on which the next start would fail', () => {
  test.each([
    ['host', '127.0.0.1:8080', /an address and a port/],
    ['host', 'http://localhost', /not an address of this PC/],
    ['host', '0.0.0.0', /needs an API key/],
    ['host', NOT_OURS, /not an address of this PC/],
    ['peer_host', NOT_OURS, /not an address of this PC/],
    ['api_key', 'ключ', /HTTP header/],
    ['shard', 'other:0-1', /no model "other"/],
    ['shard', 'tiny:0-6', /layers 0 to 5/],
  ])('is refused: %s %s', async (key, value, reason) => {
    await expect(set(key, value)).rejects.toThrow(reason);
    expect(readSettings(host.home)).toEqual(DEFAULT_SETTINGS);
  });

  test('is refused in either order, and a sound one shows as due until the restart', async () => {
    await set('api_key', 'key');
    expect(await set('host', '0.0.0.0')).toMatchObject({ restart_needed: true });
    expect((await status()).pending_settings).toEqual({ host: 'restart' });
    await expect(set('api_key', null)).rejects.toThrow(/open to other PCs/);
    expect(await set('host', '127.0.0.1')).toMatchObject({ restart_needed: false });
    await set('api_key', null);
  });

  test('stops no start if it is stored already, but does as a flag', async () => {
    const { folder } = homeWith({ host: '0.0.0.0', shard: 'gone:0-1' });
    expect(await failure(folder, 'serve', '--host', '0.0.0.0')).toMatchObject({
      code: 'invalid_setting',
    });
    const { url, log } = await serve(folder, '--shard', 'null');
    expect((await fetch(`${url}/health`)).status).toBe(200);
    await eventually(log).toMatch(/beyond loopback.*serves only this PC/);
    expect(new Home(folder).notices.list()).toMatchObject([
      { text: expect.stringMatching(/shard gone:0-1 can't be loaded/) },
      { text: expect.stringMatching(/serves only this PC/) },
    ]);
  });

  test("doesn't shut the window when the PC has lost its addresses and its port", async () => {
    const port = Number(new URL(host.url).port);
    const home = homeWith({ host: NOT_OURS, port, api_key: 'key', peer_host: NOT_OURS });
    const open = (reach: 'none' | 'listen') =>
      Host.open({ home, unlock: home.tryLock()!, flags: {}, reach, log: () => {} });
    const founder = await open('none');
    await founder.call('network_create', { discovery: 'off' });
    await founder.close();

    const moved = await open('listen');
    const server = await serveAtSetAddress(moved, true);
    const now = await moved.call('status', {});
    await server.close();
    await moved.close();
    expect(now.url).toMatch(/^http:\/\/127\.0\.0\.1:/);
    expect(now.network?.address).toMatch(/^127\.0\.0\.1:/);
    expect(now.notices).toHaveLength(2);
    expect(readSettings(home)).toMatchObject({ host: NOT_OURS, peer_host: NOT_OURS });
  });
});

describe("the app's repair of the settings file", () => {
  const setAside = (home: Home) =>
    fs
      .readdirSync(home.folder)
      .filter((name) => name.startsWith('settings.json.'))
      .map((name) => fs.readFileSync(home.path(name), 'utf8'));

  test('keeps what is sound, and replaces a wrong safeguard by the safe value', () => {
    const written = { theme: 'dark', port: 'eighty', contribute: 'nevr' };
    const home = homeWith(written);
    repairSettings(home);
    expect(readSettings(home)).toEqual({ ...DEFAULT_SETTINGS, theme: 'dark', contribute: 'never' });
    expect(home.notices.list()[0].text).toMatch(/Settings: port, contribute\./);
    expect(setAside(home)).toEqual([JSON.stringify(written)]);
  });

  test('opens nothing that a file which is cut short may have closed', () => {
    const home = homeWith('{"api_key": "se');
    repairSettings(home);
    expect(readSettings(home)).toMatchObject({ api_key: expect.any(String), contribute: 'never' });
    expect(setAside(home)).toEqual(['{"api_key": "se']);
  });

  test('leaves a sound file alone', () => {
    const home = homeWith({ theme: 'dark' });
    repairSettings(home);
    expect([readSettings(home).theme, setAside(home), home.notices.list()]).toEqual([
      'dark',
      [],
      [],
    ]);
  });
});

test('a setting that is changed during an answer waits for it, shows that, and holds for the next', async () => {
  await call('load', { model: 'tiny' });
  const [reached, goOn] = [withResolvers(), withResolvers()];
  meddle(host, () => (reached.resolve(), goOn.promise));
  const running = answer(host);
  await reached.promise;
  expect(await set('context', 256)).toMatchObject({ waits_for_requests: true });
  await set('stages', 2);
  expect((await status()).pending_settings).toEqual({ context: 'requests', stages: 'requests' });

  const long = call('chat', { model: 'tiny', input_ids: Array(200).fill(7), max_tokens: 1 });
  goOn.resolve();
  expect(await running).toEqual(SHORT.output_ids);
  expect(await long).toMatchObject({ prompt_tokens: 200, route: [{}, {}] });
  expect((await status()).pending_settings).toEqual({});
});

function withResolvers() {
  let resolve!: () => void;
  const promise = new Promise<void>((done) => (resolve = done));
  return { promise, resolve };
}

test('the self-test has an unused model make way, and says "not tested" where a kept one stays', async () => {
  await set('stages', 2);
  await call('load', { model: 'tiny', keep: true });
  await set('memory', host.host.ledger.reservedBytes + 2 ** 20);
  const onCpu = async () => {
    const { devices, text } = await call('doctor', {});
    return { text, checks: devices.find(({ ep }) => ep === 'cpu')!.checks };
  };
  const blocked = await onCpu();
  expect(blocked.checks).toMatchObject([{ tested: false }, { tested: false }]);
  expect(blocked.text).toMatch(/graph +not tested/);
  expect(host.host.routes.has('tiny')).toBe(true);

  await call('load', { model: 'tiny', keep: false });
  expect((await onCpu()).checks).toMatchObject([{ passed: true }, { passed: true }]);
  expect(host.host.routes.has('tiny')).toBe(false);
});

test.skipIf(process.platform === 'win32')(
  'a home in a folder that others can read keeps its models from them',
  async () => {
    const folder = newFolder();
    fs.chmodSync(folder, 0o755);
    await (await startHost({}, { home: new Home(folder) })).close();
    for (const name of ['blobs', 'tmp', 'downloads', 'compiled'])
      expect(fs.statSync(`${folder}/${name}`).mode & 0o077, name).toBe(0);
  },
);
