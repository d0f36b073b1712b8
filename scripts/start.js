// Opens the app in Electron or, where that can't be done, serves the same UI for a browser.
// Both take the flags of `stagecoach serve`.
import { spawn } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { pathToFileURL } from 'node:url';

const ROOT = path.resolve(import.meta.dirname, '..');
const ELECTRON_PACKAGE = path.join(ROOT, 'node_modules', 'electron');
const DOWNLOAD_TIMEOUT_MS = 120_000;
/** An Electron that fails sooner lacks a library, a working display or its sandbox. */
const STARTING_MS = 10_000;
const SIGNALS = /** @type {const} */ (['SIGINT', 'SIGTERM', 'SIGHUP']);

const flags = process.argv.slice(2);

/**
 * Runs a program to its end. A signal to this script ends the program, and then the script.
 * @param {string} program
 * @param {string[]} words
 * @param {import('node:child_process').SpawnOptions} options
 * @returns {Promise<string | undefined>} How it failed, if it did.
 */
async function run(program, words, options) {
  const child = spawn(program, words, { stdio: 'inherit', ...options });
  let isInterrupted = false;
  const interrupt = () => {
    isInterrupted = true;
    child.kill();
  };
  for (const signal of SIGNALS) process.on(signal, interrupt);
  const failure = await new Promise((resolve) => {
    child.once('error', (error) => resolve(error.message));
    child.once('exit', (code, signal) => {
      if (options.timeout && child.killed) resolve(`not done after ${options.timeout / 1000} s`);
      else resolve(code === 0 ? undefined : (signal ?? `exit code ${code}`));
    });
  });
  if (isInterrupted) process.exit(0);
  for (const signal of SIGNALS) process.off(signal, interrupt);
  return failure;
}

/** Asking the electron package for this would start a download that has no time limit. */
function electronBinary() {
  const folder = process.env.ELECTRON_OVERRIDE_DIST_PATH || path.join(ELECTRON_PACKAGE, 'dist');
  if (process.platform === 'darwin')
    return path.join(folder, 'Electron.app/Contents/MacOS/Electron');
  return path.join(folder, process.platform === 'win32' ? 'electron.exe' : 'electron');
}

/** @returns {Promise<string | undefined>} Why there is no binary, if there is none. */
async function getElectron() {
  const binary = electronBinary();
  if (process.env.ELECTRON_OVERRIDE_DIST_PATH) {
    return fs.existsSync(binary) ? undefined : `ELECTRON_OVERRIDE_DIST_PATH has no ${binary}.`;
  }
  // The installer writes path.txt last, so a binary without it may be half unpacked.
  if ([binary, path.join(ELECTRON_PACKAGE, 'path.txt')].every(fs.existsSync)) return undefined;
  console.error('Downloading Electron, which is needed once.');
  const failure = await run(process.execPath, [path.join(ELECTRON_PACKAGE, 'install.js')], {
    stdio: 'ignore',
    timeout: DOWNLOAD_TIMEOUT_MS,
  });
  return (
    failure &&
    `Electron could not be downloaded (${failure}). "npx install-electron" tries again, with no time limit, and shows why it fails.`
  );
}

/** @returns {Promise<string | undefined>} Why no window could be opened, if none could. */
async function openWindow() {
  const hasDisplay = process.env.DISPLAY || process.env.WAYLAND_DISPLAY;
  if (process.platform === 'linux' && !hasDisplay) return 'There is no display.';
  const missing = await getElectron();
  if (missing) return missing;
  const startedMs = performance.now();
  // Chromium refuses to run its sandbox as root.
  const sandbox = process.getuid?.() === 0 ? ['--no-sandbox'] : [];
  const failure = await run(electronBinary(), [...sandbox, ROOT, ...flags], {
    // Some editors set ELECTRON_RUN_AS_NODE in their terminals.
    env: { ...process.env, STAGECOACH_NODE: process.execPath, ELECTRON_RUN_AS_NODE: undefined },
  });
  if (!failure) return undefined;
  if (performance.now() - startedMs < STARTING_MS) return `Electron did not start (${failure}).`;
  console.error(`Stagecoach ended unexpectedly (${failure}).`);
  process.exitCode = 1;
  return undefined;
}

const obstacle = await openWindow();
if (obstacle) {
  console.error(`${obstacle}\nServing the same UI instead: open the address below in a browser.`);
  // In this process, so that it can't outlive the script.
  process.argv.splice(2, 0, 'serve');
  await import(pathToFileURL(path.join(ROOT, 'dist/main/cli/main.js')).href);
}
