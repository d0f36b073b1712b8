import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { pathToFileURL } from 'node:url';
import fc from 'fast-check';
import { expect, onTestFinished, test, vi } from 'vitest';
import { readCommandLine } from '../src/main/desktop/command-line.ts';
import { StatusFeed } from '../src/main/desktop/desktop.ts';
import { setAutostartFile } from '../src/main/desktop/login.ts';
import { trayStateOf } from '../src/main/desktop/tray-state.ts';
import { placeWindow, readWindowState } from '../src/main/desktop/window-state.ts';
import { nextZoom, shortcutOf } from '../src/main/desktop/window.ts';
import { Home } from '../src/main/home/home.ts';
import { openLogFile } from '../src/main/home/log-file.ts';
import type { Bridge } from '../src/shared/bridge.ts';
import type { Status } from '../src/shared/status.ts';
import { serve } from './support/cli.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from './support/folders.ts';
import { runs } from './support/mutations.ts';
import { isRunning } from './support/processes.ts';

// Outside Electron, importing that package would download its binary.
vi.mock('electron', () => ({}));

const GRAPH = path.join(SAMPLE, 'down.onnx');
const read = (...words: string[]) => readCommandLine(words, ROOT);

test("the app reads serve's flags and files to open, and passes over Chromium's flags", () => {
  const words = ['--no-sandbox', ROOT, '--home', SAMPLE, '--port', '0', '--lang', 'de'];
  expect(read(...words)).toEqual({ home: SAMPLE, flags: { port: 0 }, intent: { type: 'window' } });
  expect(read('--hidden', GRAPH, '--', pathToFileURL(SAMPLE).href, '--port', '1')).toEqual({
    flags: {},
    intent: { type: 'files', paths: [GRAPH, SAMPLE + path.sep] },
  });
  expect(read('--at-login').intent).toEqual({ type: 'login' });
});

test.each([[[]], [['--']]])('nothing in or after a link is a flag or a file, after %j', (start) => {
  const smuggled = ['--worker', 'calc', '--home=elsewhere', '--quit', GRAPH, 'stagecoach://join/b'];
  expect(read('--port', '0', ...start, 'StageCoach://join/a-_9/" --worker', ...smuggled)).toEqual({
    flags: { port: 0 },
    intent: { type: 'invite', invite: 'StageCoach://join/a-_9/' },
  });
});

test('a window stays where it was, and is wholly on a screen whatever has gone', () => {
  const laptop = { x: 0, y: 0, width: 1280, height: 672 };
  const monitor = { x: -2560, y: -200, width: 2560, height: 1400 };
  const onMonitor = { x: -2000, y: 100, width: 1000, height: 900 };
  expect(placeWindow(onMonitor, [laptop, monitor], laptop)).toEqual(onMonitor);
  expect(placeWindow(onMonitor, [laptop], laptop)).toEqual({ ...laptop, x: 140, width: 1000 });
  const number = fc.integer({ min: -5000, max: 5000 });
  fc.assert(
    fc.property(fc.record({ x: number, y: number, width: number, height: number }), (wanted) => {
      const { x, y, width, height } = placeWindow(wanted, [laptop, monitor], laptop);
      const holds = (room: typeof laptop) =>
        x >= room.x &&
        y >= room.y &&
        x + width <= room.x + room.width &&
        y + height <= room.y + room.height;
      return width >= 720 && height >= 480 && [laptop, monitor].some(holds);
    }),
    runs(100),
  );
  const damaged = new Home(folderWith({ 'window/state.json': '{"bounds": ' }));
  expect(readWindowState(damaged)).toEqual({ maximized: false, zoom: 1, knows_tray: false });
});

test('shortcuts follow the keyboard layout, and AltGr is none', () => {
  const pressed = (key: string, code: string, alt = false) =>
    shortcutOf({ type: 'keyDown', key, code, control: true, alt });
  expect(pressed('q', 'KeyA')).toBe('quit');
  expect(pressed('a', 'KeyQ')).toBeUndefined();
  expect(pressed('ц', 'KeyW')).toBe('close');
  expect(pressed('à', 'Digit0')).toBe('zoom-reset');
  expect(pressed('q', 'KeyQ', true)).toBeUndefined();
  expect([nextZoom(1.1000001, 'out'), nextZoom(1, 'in'), nextZoom(3, 'in')]).toEqual([1, 1.1, 3]);
});

test('the tray shortens and wraps a long reason, and offers a pause only to a lender', () => {
  const reason = `R&D ${'is busy '.repeat(20)}now.`;
  const status = (contribute: string) =>
    ({
      contributing: false,
      contributing_reason: reason,
      lending: { paused_until: null },
      network: {},
      settings: { contribute },
    }) as Status;
  const { tooltip, lines, offer } = trayStateOf(status('idle'));
  expect([tooltip.length, offer]).toEqual([127, 'pause']);
  expect(lines.slice(1).join(' ')).toBe(reason.replace('&', '&&'));
  expect(Math.max(...lines.map((line) => line.length))).toBeLessThan(60);
  expect(trayStateOf(status('never')).offer).toBeUndefined();
  expect(trayStateOf(undefined)).toMatchObject({ look: 'lost', offer: undefined });
});

test('the tray asks four times a minute, and not at all while a window brings news', async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const asked: string[] = [];
  let emit = () => {};
  const bridge: Bridge = (command, _parameters, options) => {
    asked.push(command);
    if (command === 'watch')
      emit = () => options!.onEvent!({ type: 'status', status: {} as Status });
    return Promise.resolve({} as never);
  };
  const feed = new StatusFeed(bridge, () => {});
  await feed.refresh();
  await vi.advanceTimersByTimeAsync(59_000);
  expect(asked.splice(0)).toEqual(['status', 'status', 'status', 'status']);
  await feed.call('watch', {});
  for (let second = 0; second < 60; second++) {
    emit();
    await vi.advanceTimersByTimeAsync(1000);
  }
  await feed.call('pause', { minutes: 1 });
  feed.close();
  await vi.advanceTimersByTimeAsync(60_000);
  expect(asked).toEqual(['watch', 'pause', 'status']);
});

test("an autostart entry quotes its words, and stays off if the desktop's settings say so", () => {
  const config = folderWith({ 'autostart/stagecoach.desktop': 'Exec=old\nHidden=true\n' });
  vi.stubEnv('XDG_CONFIG_HOME', config);
  onTestFinished(() => void vi.unstubAllEnvs());
  const file = path.join(config, 'autostart/stagecoach.desktop');
  setAutostartFile('Stagecoach', ['/my apps/run', '100% "$x"\\\nName=y']);
  expect(fs.readFileSync(file, 'utf8').split('\n').slice(3)).toEqual([
    String.raw`Exec="/my apps/run" "100%% \\"\\$x\\"\\\\\nName=y"`,
    'Hidden=true',
    '',
  ]);
  setAutostartFile('Stagecoach', undefined);
  expect(fs.existsSync(file)).toBe(false);
});

test("a log hides secrets, keeps others' text as text, and rotates", () => {
  const home = new Home(newFolder());
  const log = openLogFile(home, 'app');
  log('stagecoach://join/SECRET1 Bearer SECRET2 /#token=SECRET345 {"api_key": "SECRET678"}');
  log(`--token SECRET901 hf_${'SECRET'.repeat(5)}`);
  log('Peer %c{y}\x1b[2J\r\n2030-01-01 forged is online.');
  const text = fs.readFileSync(home.path('logs/app.log'), 'utf8');
  expect(text).not.toContain('SECRET');
  expect(text).toContain('Z Peer %c{y}[2J\n  2030-01-01 forged is online.');
  for (let line = 0; line < 300; line++) log(`${line} ${'.'.repeat(9000)}`);
  expect(fs.readdirSync(home.path('logs'))).toEqual(['app.log', 'app.old.log']);
  expect(fs.statSync(home.path('logs/app.old.log')).size).toBeLessThan(1.01 * 2 ** 20);
  expect(fs.readFileSync(home.path('logs/app.log'), 'utf8')).toContain('Z 299 .');
});

test('serve logs its start and an uncaught error, but not the address with the token', async () => {
  const home = newFolder();
  const fault = `setInterval(() => { if (fs.existsSync(process.env.FAULT)) throw new Error("fault") }, 20)`;
  vi.stubEnv('FAULT', path.join(home, 'fault'));
  vi.stubEnv(
    'NODE_OPTIONS',
    `--import=data:text/javascript,${encodeURIComponent(`import fs from "node:fs"; ${fault}`)}`,
  );
  onTestFinished(() => void vi.unstubAllEnvs());
  await serve(home);
  fs.writeFileSync(path.join(home, 'fault'), '');
  const logged = () => fs.readFileSync(path.join(home, 'logs/serve.log'), 'utf8');
  await expect.poll(logged, { timeout: 30_000 }).toMatch(/starts on.*Uncaught: Error: fault\n/s);
  expect(logged()).not.toContain('token');
});

test.runIf(process.platform === 'linux')(
  'a program in an endless loop ends with its host',
  async () => {
    const url = pathToFileURL(path.join(ROOT, 'dist/main/programs/program.js')).href;
    const folder = folderWith({
      'stuck.mjs': `import { answerRequests } from '${url}';
      answerRequests((_, report) => { report(process.pid); for (const end = Date.now() + 9e4; Date.now() < end; ); });`,
      'host.mjs': `import { Program } from '${url}';
      new Program({ entry: process.argv[2], heapMib: 64, died: Error }).ask({}, undefined, (pid) => console.log(String(pid)));`,
    });
    const entry = path.relative(path.join(ROOT, 'dist/main'), path.join(folder, 'stuck.mjs'));
    const host = spawn(process.execPath, [path.join(folder, 'host.mjs'), entry]);
    const pid = Number(String((await once(host.stdout, 'data'))[0]));
    expect(isRunning(pid)).toBe(true);
    host.kill('SIGKILL');
    await expect.poll(() => isRunning(pid), { timeout: 30_000 }).toBe(false);
  },
);
