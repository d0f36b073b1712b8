import { once } from 'node:events';
import fs from 'node:fs';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import path from 'node:path';
import type { ElectronApplication, Page } from 'playwright-core';
import { afterAll, expect, onTestFinished, test, type TestContext } from 'vitest';
import { lockOrFindHost, type Context } from '../../src/main/cli/session.ts';
import { Home } from '../../src/main/home/home.ts';
import { httpBridge } from '../../src/shared/http-bridge.ts';
import { orSkip } from '../support/available.ts';
import { ON_LOOPBACK, serve } from '../support/cli.ts';
import { findElectron, launchApp, openDisplay, runApp } from '../support/electron.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { openPanel } from '../support/panel.ts';
import { descendantsOf, isRunning } from '../support/processes.ts';

const eventually = (get: () => unknown) => expect.poll(get, { timeout: 60_000 });
const GRAPH = path.join(SAMPLE, 'down.onnx');

let display: Awaited<ReturnType<typeof openDisplay>> | undefined;
afterAll(() => display?.close());

/** A home past its first start, and the ways to start the app on it. */
async function prepare(context: TestContext, settings: object, given: object = {}) {
  const electron = await orSkip(context, findElectron);
  display ??= await orSkip(context, openDisplay);
  const home = folderWith({ 'settings.json': { first_start: false, ...settings } }, 'a $home');
  const config = newFolder();
  const variables = { ...display.variables, XDG_CONFIG_HOME: config, ...given };
  const flags = ['--home', home, '--port', '0', ...ON_LOOPBACK];
  const read = (name: string) => fs.readFileSync(path.join(home, name), 'utf8');
  const autostart = path.join(config, 'autostart');
  return {
    home,
    read,
    launch: (...words: string[]) => launchApp(electron, variables, [...flags, ...words]),
    run: (words: string[], cwd?: string) => runApp(electron, variables, [...flags, ...words], cwd),
    /** Calls the host as the command line does. */
    call: (command: string, parameters = {}) =>
      httpBridge(JSON.parse(read('running.json')).url, JSON.parse(read('home.json')).owner_token)(
        command as 'status',
        parameters,
      ),
    loginEntries: () =>
      (fs.existsSync(autostart) ? fs.readdirSync(autostart) : []).map((name) =>
        fs.readFileSync(path.join(autostart, name), 'utf8'),
      ),
  };
}

async function listen() {
  const server = http.createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => void server.close());
  return { server, url: `http://127.0.0.1:${(server.address() as AddressInfo).port}` };
}

const windowCount = (app: ElectronApplication) =>
  app.evaluate(({ BrowserWindow }) => BrowserWindow.getAllWindows().length);

const rendererCount = (app: ElectronApplication) =>
  app.evaluate(({ app }) => app.getAppMetrics().filter(({ type }) => type === 'Tab').length);

/** Playwright's own keys go to the page, past the window. */
const pressControl = (app: ElectronApplication, keyCode: string) =>
  app.evaluate(({ BrowserWindow }, keyCode) => {
    const { webContents } = BrowserWindow.getAllWindows()[0]!;
    webContents.sendInputEvent({ type: 'keyDown', keyCode, modifiers: ['control'] });
  }, keyCode);

const windowOf = (app: ElectronApplication) =>
  app.evaluate(({ BrowserWindow }) => {
    const window = BrowserWindow.getAllWindows()[0]!;
    return { ...window.getBounds(), zoom: Math.round(100 * window.webContents.getZoomFactor()) };
  });

const isDark = (page: Page) =>
  page.evaluate(() => matchMedia('(prefers-color-scheme: dark)').matches);

async function loaded(opening: Promise<Page>) {
  const page = await opening;
  await page.getByRole('heading').first().waitFor();
  return page;
}

test('the app lives in the tray, which shows its state, pauses it, opens it and quits it', async (context) => {
  const panel = await orSkip(context, openPanel);
  const silentHub = await listen();
  const { home, launch, run, call, read, loginEntries } = await prepare(
    context,
    { start_at_login: true, contribute: 'always', theme: 'dark' },
    {
      ...panel.variables,
      HF_ENDPOINT: silentHub.url,
    },
  );
  const tray = async () => (await panel.look()).tray;
  const app = await launch('--at-login');
  await eventually(tray).toMatchObject({ actions: ['Open Stagecoach', 'Quit'] });
  const resting = await tray();
  expect(resting.lines.join(' ')).toContain((await call('status')).contributing_reason);
  await eventually(loginEntries).toEqual([
    expect.stringContaining(`"--at-login" "--home=${home.replace('$', '\\\\$')}"`),
  ]);
  expect([await windowCount(app), await rendererCount(app)]).toEqual([0, 0]);

  const opening = app.waitForEvent('window');
  await panel.click('Open Stagecoach');
  const page = await loaded(opening);
  expect(await isDark(page)).toBe(true);
  await call('config_set', { key: 'theme', value: 'light' });
  await call('config_set', { key: 'start_at_login', value: false });
  await call('network_create');
  await eventually(() => isDark(page)).toBe(false);
  await eventually(loginEntries).toEqual([]);
  await eventually(async () => (await tray()).tooltip).toMatch(/^Stagecoach: Lending this PC/);
  const lending = await tray();

  const asked = once(silentHub.server, 'request');
  await page.evaluate(
    `stagecoach.call({ command: 'add', parameters: { source: 'owner/slow' } }, () => {}), 0`,
  );
  const [, response] = await asked;
  await app.evaluate(({ BrowserWindow }) => {
    BrowserWindow.getAllWindows()[0]!.setBounds({ x: 40, y: 50, width: 900, height: 600 });
  });
  await pressControl(app, '=');
  await eventually(() => windowOf(app)).toMatchObject({ zoom: 110 });
  await pressControl(app, 'W');
  await eventually(() => rendererCount(app)).toBe(0);
  const notifications = async () => (await panel.look()).notifications;
  await eventually(notifications).toEqual(['Stagecoach is still running']);
  // The import has outlived its page, and tells how it ends.
  expect(response.destroyed).toBe(false);
  response.writeHead(404).end();
  await eventually(notifications).toContain('The model was not added');

  await panel.click('Pause for an hour');
  await eventually(async () => (await tray()).actions).toContain('Resume lending');
  const { contributing, lending: state } = await call('status');
  expect(contributing).toBe(false);
  expect(Math.round((Date.parse(state.paused_until!) - Date.now()) / 600_000)).toBe(6);
  expect(new Set([resting.icon, lending.icon, (await tray()).icon]).size).toBe(3);
  await panel.click('Resume lending');
  await eventually(async () => (await tray()).tooltip).toBe(lending.tooltip);

  const reopening = app.waitForEvent('window');
  expect(await run([])).toBe(0);
  await loaded(reopening);
  expect(await windowOf(app)).toEqual({ x: 40, y: 50, width: 900, height: 600, zoom: 110 });
  await pressControl(app, 'W');
  await eventually(() => rendererCount(app)).toBe(0);
  const exited = once(app.process(), 'exit');
  await panel.click('Quit');
  expect(await exited).toEqual([0, null]);
  expect(await notifications()).toHaveLength(2);
  expect(read('logs/app.log')).toMatch(/starts on linux.*was not added.*Stopped\.\n$/s);

  // An entry that outlived its setting starts nothing.
  expect(await run(['--at-login'])).toBe(0);
});

test('files and links reach the page, and what follows a link is no flag', async (context) => {
  const { launch, run, call, home } = await prepare(context, {});
  const link = 'stagecoach://join/AbC-_9';
  // The app waits for the home, so its page can't load before the test is ready.
  const { unlock } = (await lockOrFindHost({ home: new Home(home) } as Context)) as {
    unlock: () => void;
  };
  const app = await launch('--', link, '--worker', 'calc', '--remote-allow-origins=*', GRAPH);
  // A blank page in the UI's place, so that nothing listens before the test does.
  await app.evaluate(async ({ app, session }) => {
    await app.whenReady();
    session.defaultSession.webRequest.onBeforeRequest(({ url }, respond) =>
      respond({ cancel: url.endsWith('.js') }),
    );
  });
  expect(await run(['--', 'down.onnx'], SAMPLE)).toBe(0);
  unlock();
  const page = await app.firstWindow();
  await page.waitForLoadState();
  const { settings } = await call('status');
  expect(settings.worker).toBeNull();
  expect(await app.evaluate(({ app }) => app.commandLine.hasSwitch('remote-allow-origins'))).toBe(
    false,
  );
  await page.evaluate(`heard = [], stagecoach.onOpen((request) => heard.push(request)), 0`);
  await eventually(() => page.evaluate('heard')).toEqual([
    { type: 'invite', invite: link },
    { type: 'files', paths: [GRAPH] },
  ]);
  expect(await windowCount(app)).toBe(1);

  const exited = once(app.process(), 'exit');
  expect(await run(['--quit'])).toBe(0);
  expect(await exited).toEqual([0, null]);
  expect(fs.existsSync(path.join(home, 'running.json'))).toBe(false);
});

test('the page is confined, comes back from a crash, and a logoff leaves no worker', async (context) => {
  const other = await listen();
  const { launch, call, home, read } = await prepare(context, {});
  fs.mkdirSync(path.join(home, 'window'));
  const bounds = { x: 5000, y: -900, width: 4000, height: 600 };
  fs.writeFileSync(path.join(home, 'window/state.json'), JSON.stringify({ bounds }));
  // A taken port does not keep the window shut.
  const app = await launch('--port', new URL(other.url).port);
  const page = await loaded(app.firstWindow());
  const room = await app.evaluate(({ screen }) => screen.getPrimaryDisplay().workArea);
  const placed = await windowOf(app);
  expect(placed).toMatchObject({ x: room.x, height: 600 });
  expect(placed.y).toBeGreaterThanOrEqual(room.y);
  expect(placed.width).toBeLessThanOrEqual(room.width);
  await call('add', { source: GRAPH });
  await call('load', { model: 'down' });
  const { stages, url } = await call('status');
  expect(url).not.toBe(other.url);

  expect(await page.evaluate(() => [typeof require, typeof process])).toEqual([
    'undefined',
    'undefined',
  ]);
  expect(await page.evaluate((address) => window.open(address!), url)).toBeNull();
  await expect(
    page.evaluate((address) => fetch(`${address}/health`, { mode: 'no-cors' }), url),
  ).rejects.toThrow('Failed to fetch');
  const statuses = await app.evaluate(({ net }) =>
    Promise.all(
      ['stagecoach/index.html', 'other/index.html', 'stagecoach/..%2f..%2fpackage.json'].map(
        async (address) => (await net.fetch(`app://${address}`)).status,
      ),
    ),
  );
  expect(statuses).toEqual([200, 404, 404]);
  const isNavigationStopped = app.evaluate(({ BrowserWindow }) => {
    const { webContents } = BrowserWindow.getAllWindows()[0]!;
    return new Promise((resolve) => {
      webContents.once('will-frame-navigate', (event) => resolve(event.defaultPrevented));
      void webContents.executeJavaScript('location.href = "elsewhere.html"');
    });
  });
  expect(await isNavigationStopped).toBe(true);

  const answerAfterCrash = await app.evaluate(async ({ BrowserWindow }) => {
    const { webContents } = BrowserWindow.getAllWindows()[0]!;
    setImmediate(() => {
      throw new Error('no way into stagecoach://join/SeCrEt');
    });
    process.kill(webContents.getOSProcessId(), 'SIGKILL');
    await new Promise<void>((resolve) => webContents.once('did-finish-load', () => resolve()));
    return webContents.executeJavaScript(
      `new Promise((resolve) => stagecoach.call({ command: 'models', parameters: {} }, resolve))`,
    );
  });
  expect(answerAfterCrash.result).toContainEqual(expect.objectContaining({ name: 'down' }));

  expect(isRunning(stages[0]!.pid)).toBe(true);
  const exited = once(app.process(), 'exit');
  // What Windows sends to each window. It must wait until the host has closed.
  const isWaitedFor = await app.evaluate(({ BaseWindow, BrowserWindow }) => {
    let isPrevented = false;
    for (const window of BaseWindow.getAllWindows().filter((w) => !(w instanceof BrowserWindow)))
      window.emit('query-session-end', { preventDefault: () => (isPrevented = true) });
    return isPrevented;
  });
  expect([isWaitedFor, await exited]).toEqual([true, [0, null]]);
  expect(isRunning(stages[0]!.pid)).toBe(false);
  expect(fs.existsSync(path.join(home, 'running.json'))).toBe(false);
  expect(read('logs/app.log')).toMatch(
    /Uncaught: Error: no way into stagecoach:\/\/join\/\[hidden\]\n {2}.*process ended \(killed\)/s,
  );
});

test('without a tray a hidden start has a window, and a killed app leaves no child', async (context) => {
  const { launch, call } = await prepare(context, {});
  const app = await launch('--hidden');
  await app.firstWindow();
  await call('add', { source: GRAPH });
  await call('load', { model: 'down' });
  const pid = await app.evaluate(() => process.pid);
  const children = descendantsOf(pid);
  expect(children).toContain((await call('status')).stages[0]!.pid);
  process.kill(pid, 'SIGKILL');
  await eventually(() => children.filter(isRunning)).toEqual([]);
});

test('the window uses a host that already runs, and without a tray quits when closed', async (context) => {
  const { launch, call, home } = await prepare(context, { name: 'Served' });
  const host = await serve(home);
  const app = await launch();
  const page = await loaded(app.firstWindow());
  expect(
    await page.evaluate(
      `new Promise((resolve) => stagecoach.call({ command: 'status', parameters: {} }, resolve))`,
    ),
  ).toMatchObject({ result: { url: host.url } });
  const exited = once(app.process(), 'exit');
  await pressControl(app, 'W');
  expect(await exited).toEqual([0, null]);
  expect((await call('status')).url).toBe(host.url);
});
