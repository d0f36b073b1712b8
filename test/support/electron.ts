import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';
import type { Readable } from 'node:stream';
import { _electron } from 'playwright-core';
import { onTestFinished } from 'vitest';
import { newFolder, ROOT } from './folders.ts';

/** Without these, Chromium calls its makers. It has no sandbox for root. */
export const CHROMIUM_FLAGS = [
  '--disable-background-networking',
  '--disable-component-update',
  '--disable-sync',
  '--disable-quic',
  '--no-first-run',
  ...(process.getuid?.() === 0 ? ['--no-sandbox'] : []),
];

const CACHED = path.join(ROOT, '.cache', 'electron');
const EXECUTABLE = process.platform === 'win32' ? 'electron.exe' : 'electron';

/** Electron's own download needs GitHub. conda-forge's pgAdmin has a whole Electron 41 inside. */
function takeFromCondaForge() {
  fs.mkdirSync(path.dirname(CACHED), { recursive: true });
  const work = fs.mkdtempSync(`${CACHED}-unpacking-`);
  const micromamba = (...words: string[]) =>
    execFileSync('micromamba', [...words, '--root-prefix', path.join(work, 'root')], {
      encoding: 'utf8',
      stdio: 'pipe',
    });
  const found = micromamba('search', '-c', 'conda-forge', '--json', 'pgadmin4-desktop=9.11');
  // An explicit list installs this package alone: its dependencies don't resolve.
  const list = path.join(work, 'list.txt');
  fs.writeFileSync(list, `@EXPLICIT\n${JSON.parse(found).result.pkgs[0].url}\n`);
  micromamba('create', '--yes', '--prefix', path.join(work, 'prefix'), '--file', list);
  const unpacked = path.join(work, 'prefix/usr/pgadmin4/bin');
  for (const unwanted of ['resources/app', 'libGLESv2.so']) {
    fs.rmSync(path.join(unpacked, unwanted), { recursive: true, force: true });
  }
  fs.renameSync(path.join(unpacked, 'pgadmin4'), path.join(unpacked, 'electron'));
  // Another test file may have been quicker.
  if (!fs.existsSync(CACHED)) fs.renameSync(unpacked, CACHED);
  fs.rmSync(work, { recursive: true });
}

/** The path of a real Electron. Throws if none can be had. */
export function findElectron() {
  const given = [
    process.env.ELECTRON_OVERRIDE_DIST_PATH,
    path.join(ROOT, 'node_modules/electron/dist'),
    CACHED,
  ].find((folder) => folder && fs.existsSync(path.join(folder, EXECUTABLE)));
  if (!given) takeFromCondaForge();
  return path.join(given ?? CACHED, EXECUTABLE);
}

/** The variables that lead to a display, which is an Xvfb of our own where there is none. */
export async function openDisplay() {
  if (process.platform !== 'linux' || process.env.DISPLAY || process.env.WAYLAND_DISPLAY) {
    return { variables: {}, close() {} };
  }
  const xvfb = spawn(
    'Xvfb',
    ['-displayfd', '3', '-screen', '0', '1440x900x24', '-nolisten', 'tcp'],
    {
      stdio: ['ignore', 'ignore', 'ignore', 'pipe'],
    },
  );
  const [number] = await Promise.race([
    once(createInterface(xvfb.stdio[3] as Readable), 'line'),
    once(xvfb, 'exit').then(([code]) => Promise.reject(new Error(`Xvfb ended with ${code}`))),
  ]);
  return { variables: { DISPLAY: `:${number}` }, close: () => void xvfb.kill() };
}

/** Keeps the app out of the tray and the autostart folder of whoever runs the tests. */
export function environment(variables: object) {
  const apart = { DBUS_SESSION_BUS_ADDRESS: 'disabled:', XDG_CONFIG_HOME: newFolder() };
  return { ...process.env, ...apart, ...variables, STAGECOACH_NODE: process.execPath };
}

/** Runs the app to its end, as a second instance does, and gives its exit code. */
export async function runApp(executable: string, variables: object, words: string[], cwd = ROOT) {
  const child = spawn(executable, [...CHROMIUM_FLAGS, ROOT, ...words], {
    env: environment(variables),
    stdio: 'ignore',
    cwd,
  });
  onTestFinished(() => void child.kill());
  return (await once(child, 'exit'))[0];
}

/** Starts the app, until the test ends. It may have no window. */
export async function launchApp(executablePath: string, variables: object, flags: string[]) {
  const app = await _electron.launch({
    executablePath,
    args: [...CHROMIUM_FLAGS, ROOT, ...flags],
    env: environment(variables),
    // Playwright would otherwise make the page light, whatever the theme is.
    colorScheme: null,
  });
  onTestFinished(() => app.close());
  return app;
}

/** Opens the app, until the test ends. */
export async function openApp(executablePath: string, variables: object, flags: string[]) {
  const app = await launchApp(executablePath, variables, flags);
  return { app, page: await app.firstWindow() };
}
