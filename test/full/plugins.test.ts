import { once } from 'node:events';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { blake2b } from '@noble/hashes/blake2.js';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { sha256 } from '../../scripts/package/cache.ts';
import { pluginNotice } from '../../scripts/package/notices.ts';
import { addPlugins } from '../../scripts/package/plugins.ts';
import { Home } from '../../src/main/home/home.ts';
import * as emulation from '../../src/main/machine/emulation.ts';
import { PLUGIN_PACKAGES } from '../../src/main/stages/plugins/packages.ts';
import { PluginStore } from '../../src/main/stages/plugins/plugin-store.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { cLibrary } from '../support/c-library.ts';
import { failure, json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense, npuFirst } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { linksOf, nativeFiles } from '../support/native-files.ts';
import { operate } from '../support/page.ts';
import { VIRTUAL_NPU_PROVIDER, virtualNpu } from '../support/virtual-npu.ts';
import { pinWheel, publishedWheel, serveWheels } from '../support/wheels.ts';
import { catalogLibrary } from '../support/windows-libraries.ts';

/** A library with the files that tell it how to behave. */
function filesOf(library: string) {
  const folder = path.dirname(library);
  const names = fs.readdirSync(folder).sort();
  return Object.fromEntries(names.map((name) => [name, fs.readFileSync(path.join(folder, name))]));
}

const npuWheel = (more = {}) => pinWheel(filesOf(virtualNpu().library), more);
const npusOf = ({ devices }) => devices.filter(({ type }) => type === 'npu');

function nameProcessor(model: string) {
  const cpus = os.cpus().map((cpu) => ({ ...cpu, model }));
  const spy = vi.spyOn(os, 'cpus').mockReturnValue(cpus);
  onTestFinished(() => spy.mockRestore());
}

async function openPage(context, host: { url: string; home: Home }) {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const ui = await operate(await browser.newPage());
  await ui.page.goto(`${host.url}/#token=${host.home.identity().owner_token}`);
  return ui;
}

describe("a maker's provider", () => {
  test('is fetched once, when the owner asks, runs a stage, and can be removed', async () => {
    const { site } = await npuWheel();
    vi.stubEnv('HF_TOKEN', 'hf_secret');
    const { call, home } = await openHost({ device: 'npu' });
    expect((await call('devices', {})).offers).toMatchObject([{ installed: false }]);
    expect(site.requests).toEqual([]);
    const install = () => call('provider_install', { name: 'ACME' });
    const [list] = await Promise.all([install(), install()]);
    expect(npusOf(list)).toMatchObject([
      { plugin: { path: expect.stringContaining(home.path('plugins')) } },
    ]);
    expect(site.requests.map(({ headers }) => headers.authorization)).toEqual([undefined]);
    await call('add', { source: folderWith({ 'm.onnx': dense() }, 'm') });
    expect((await call('load', { model: 'm' })).stages).toMatchObject([{ device: 'npu' }]);
    await call('unload', { model: 'm' });
    expect(npusOf(await call('provider_remove', { name: 'acme' }))).toEqual([]);
    expect(['plugins', 'tmp'].flatMap((name) => fs.readdirSync(home.path(name)))).toEqual([]);
    for (const command of ['provider_install', 'provider_remove'] as const)
      await expect(call(command, { name: 'other' })).rejects.toMatchObject({ code: 'not_found' });
  });

  test('is not installed if it is altered, cut, too long, refused or cancelled', async () => {
    const { site } = await npuWheel();
    const { call, home } = await openHost();
    const install = (signal?: AbortSignal) =>
      call('provider_install', { name: 'acme' }, { signal });
    for (const [answer, reason] of [
      [(reply, wheel) => reply.end(wheel.with(100, ~wheel[100])), 'its hash differs'],
      [(reply, wheel) => reply.end(wheel.subarray(0, -1)), 'its hash differs'],
      [(reply, wheel) => reply.end(Buffer.concat([wheel, wheel])), 'its hash differs'],
      [(reply) => reply.writeHead(403).end(), 'HTTP 403'],
    ] as const) {
      site.intercept = answer;
      await expect(install()).rejects.toThrow(reason);
    }
    const cancel = new AbortController();
    const closed = new Promise((resolve) => {
      site.intercept = (reply) => (cancel.abort(), resolve(once(reply, 'close')), true);
    });
    await expect(install(cancel.signal)).rejects.toMatchObject({ code: 'cancelled' });
    await closed;
    await expect.poll(() => fs.readdirSync(home.path('tmp'))).toEqual([]);
    expect(fs.existsSync(home.path('plugins'))).toBe(false);
  });

  test('resumes after a broken connection, and starts again if what it had was wrong', async () => {
    const { site, known } = await npuWheel();
    const { call, home } = await openHost();
    const part = home.path('downloads', known.sha256);
    const install = () => call('provider_install', { name: 'acme' });
    for (const isSound of [true, false]) {
      site.requests.length = 0;
      site.intercept = async (reply, wheel) => {
        reply.write(isSound ? wheel.subarray(0, 1000) : Buffer.alloc(1000));
        await vi.waitUntil(() => fs.statSync(part).size === 1000, 30_000);
        reply.destroy();
      };
      await expect(install()).rejects.toMatchObject({ remedy: expect.stringMatching(/resumes/) });
      site.intercept = () => false;
      expect(npusOf(await install())).toHaveLength(1);
      expect(site.requests.slice(1).map(({ headers }) => headers.range)).toEqual(
        isSound ? ['bytes=1000-'] : ['bytes=1000-', undefined],
      );
      expect(fs.existsSync(part)).toBe(false);
      await call('provider_remove', { name: 'acme' });
    }
  });

  test('is tried for a model that was loaded and kept before it came', async () => {
    await npuWheel();
    const { call, status } = await openHost();
    await call('add', { source: npuFirst() });
    expect((await call('load', { model: 'm', keep: true })).stages).toMatchObject([
      { device: 'cpu' },
    ]);
    await call('provider_install', { name: 'acme' });
    await expect
      .poll(async () => (await status()).stages, { timeout: 60_000 })
      .toMatchObject([{ device: 'npu' }]);
  });

  test('goes on arriving through a reload, and another tab can cancel it', async (context) => {
    const { site } = await npuWheel();
    const host = await openHost();
    let finish = () => {};
    site.intercept = (reply, wheel) => {
      reply.write(wheel.subarray(0, 1000));
      return (finish = () => void reply.end(wheel.subarray(1000)));
    };
    const ui = await openPage(context, host);
    await ui.button('Install a provider for this PC').click();
    await ui.heading('Devices').waitFor();
    const other = await openPage(context, host);
    await other.open('Devices');
    const shows = (tab) =>
      tab.expectText(tab.card('Providers for this PC')).toMatch(/Downloading Acme/);
    await ui.button("Install Acme's provider").click();
    await shows(other);
    await other.button('Cancel').click();
    await ui.button("Install Acme's provider").click();
    await shows(ui);
    await ui.page.reload();
    await shows(ui);
    finish();
    await ui.heading('Virtual NPU').waitFor();
    expect(site.requests).toHaveLength(2);
  });

  test('that an earlier release fetched serves until the newer one replaces it', async () => {
    const { known } = await npuWheel({ version: '1.9.0' });
    const { call, home } = await openHost();
    await call('provider_install', { name: 'acme' });
    known.version = '1.10.0';
    const list = await call('devices', { refresh: true });
    expect(npusOf(list)).toMatchObject([{ plugin: { path: expect.stringContaining('1.9.0') } }]);
    expect(list.offers).toMatchObject([{ installed: false, package: { fetched: true } }]);
    await call('provider_install', { name: 'acme' });
    expect(fs.readdirSync(home.path('plugins', `${known.name}-${known.target}`))).toEqual([
      '1.10.0',
    ]);
  });

  test("comes with Windows ML's library on the same click, if only the catalog has it", async () => {
    const catalog = catalogLibrary([{ name: VIRTUAL_NPU_PROVIDER, library: virtualNpu().library }]);
    await pinWheel(filesOf(catalog.library), { brings: VIRTUAL_NPU_PROVIDER });
    const { call } = await openHost({ device: 'npu' });
    const { offers } = await call('provider_install', { name: 'acme' });
    expect(offers).toMatchObject([
      { installed: true },
      { name: VIRTUAL_NPU_PROVIDER, installed: true },
    ]);
    await call('add', { source: folderWith({ 'm.onnx': dense() }, 'm') });
    expect((await call('load', { model: 'm' })).stages).toMatchObject([{ device: 'npu' }]);
  });

  test('is installed from the guide, also after a failure and by a double click', async (context) => {
    const { site } = await npuWheel();
    const ui = await openPage(context, await openHost());
    await ui.button('Install a provider for this PC').click();
    const card = ui.card('Providers for this PC');
    await ui.expectText(card).toMatch(/from PyPI.*you accept its terms/);
    site.intercept = (reply) => reply.end('Please log in');
    await ui.button("Install Acme's provider").click();
    await ui.expectText(card).toContain('its hash differs');
    await ui.audit();
    site.intercept = () => false;
    await ui.button("Install Acme's provider").dblclick();
    await ui.heading('Virtual NPU').waitFor();
    expect(site.requests).toHaveLength(2);
    await ui.button('Remove').dblclick();
    await ui.heading('No NPU found').waitFor();
    await ui.button("Install Acme's provider").waitFor();
    expect(site.requests).toHaveLength(2);
  });
});

describe('the published packages', () => {
  test.for([
    ['Intel(R) Core(TM) Ultra 7 258V', 'onnxruntime-ep-openvino'],
    ['Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU', 'onnxruntime-qnn'],
    ['AMD Ryzen AI 9 HX 370 w/ Radeon 890M', 'windowsml'],
    ['AMD Ryzen 7 PRO 8840HS w/ Radeon 780M Graphics', 'windowsml'],
    ['AMD Ryzen 9 7950X 16-Core Processor', undefined],
    ['12th Gen Intel(R) Core(TM) i7-1260P', undefined],
  ])('%s is offered %s', ([model, name]) => {
    expect(PLUGIN_PACKAGES.find(({ processors }) => processors.test(model!))?.name).toBe(name);
  });

  test.for(PLUGIN_PACKAGES)('$name for $target is as pinned', async (known, context) => {
    const content = await orSkip(context, () => publishedWheel(known));
    expect([content.length, sha256(content)]).toEqual([known.bytes, known.sha256]);
    // PyPI files a wheel under this hash.
    expect(path.dirname(known.wheel).replaceAll('/', '')).toBe(
      Buffer.from(blake2b(content, { dkLen: 32 })).toString('hex'),
    );
    expect(content.includes(known.library)).toBe(true);
  });

  test.for([
    ['arm64', 'Snapdragon(R) X Plus', 'Qualcomm_LICENSE.pdf'],
    ['x64', 'Intel(R) Core(TM) Ultra 5 125H', 'third-party-programs.txt'],
  ] as const)(
    'Windows on %s ships a provider, for its own NPU alone',
    async ([arch, model, licence], context) => {
      const known = PLUGIN_PACKAGES.find((one) => one.isShipped && one.target === `win32-${arch}`)!;
      await serveWheels({ [known.wheel]: await orSkip(context, () => publishedWheel(known)) });
      const app = newFolder();
      const shipped = await addPlugins(app, { platform: 'win32', arch });
      expect(shipped).toMatchObject([{ name: known.name }]);
      expect(fs.readdirSync(shipped[0].folder)).toContain(licence);
      expect(pluginNotice(shipped[0]).text).toContain('Permission is hereby granted');
      // Qualcomm's .so files run on the NPU itself.
      const libraries = nativeFiles(app).filter(({ file }) => file.endsWith('.dll'));
      expect(new Set(libraries.map(({ machine }) => machine))).toEqual(new Set([known.target]));

      const store = new PluginStore(new Home(newFolder()), path.join(app, 'resources'));
      Object.assign(store, { packages: [known] });
      nameProcessor('AMD Ryzen 9 7950X');
      expect([store.libraries().plugins, store.offers([])]).toEqual([[], []]);
      nameProcessor(model);
      expect(store.offers([])).toMatchObject([{ installed: true, package: { fetched: false } }]);
      expect(linksOf(store.libraries().plugins[0].path).exports).toContain('CreateEpFactories');
    },
  );

  test("the command fetches Intel's provider for Linux, which ONNX Runtime loads", async (context) => {
    const known = PLUGIN_PACKAGES.find(({ target }) => target === 'linux-x64')!;
    await serveWheels({ [known.wheel]: await orSkip(context, () => publishedWheel(known)) });
    const home = newFolder();
    const { stdout, stderr } = await stagecoach(home, ['devices', 'install', 'openvino']);
    expect(stderr).toContain("Downloading Intel's OpenVINO provider: 50%");
    // It lists devices only on Intel's processors.
    expect(stdout).toMatch(/OpenVINOExecutionProvider|The provider loads, but finds no device/);
    expect((await json(home, 'devices', 'remove', 'openvino')).problems).toEqual([]);
    expect((await failure(home, 'devices', 'remove', 'openvino')).code).toBe('not_found');
  });
});

test('the x64 build on an Arm PC says which one to take, in its log, its list and its window', async (context) => {
  const error = emulation.wrongBuild(await orSkip(context, () => cLibrary('windows-on-arm')));
  const spy = vi.spyOn(emulation, 'wrongBuild').mockReturnValue(error);
  onTestFinished(() => spy.mockRestore());
  const log = vi.fn();
  const host = await openHost({}, { log });
  const advice = expect.stringContaining('windows-arm64-setup.exe');
  expect(log).toHaveBeenCalledWith(advice);
  expect((await host.call('devices', {})).problems).toMatchObject([{ remedy: advice }]);
  const ui = await openPage(context, host);
  await ui.expectText(ui.card('Your devices')).toEqual(advice);
  await ui.button('Go to the app').click();
  for (const screen of ['Devices', 'Overview']) {
    await ui.open(screen);
    await ui.heading(screen).waitFor();
    await ui.expectText(ui.page.getByRole('main')).toEqual(advice);
  }
});
