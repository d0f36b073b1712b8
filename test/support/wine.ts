// Runs Windows programs under Debian's wine64.
import { execFile, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { afterAll } from 'vitest';
import { cachedFolder } from '../../scripts/package/cache.ts';
import { newFolder } from './folders.ts';

const LOADER = '/usr/lib/wine/wine64';
const SERVER = '/usr/lib/wine/wineserver';
const execute = promisify(execFile);

function variablesFor(prefix: string) {
  return {
    ...process.env,
    WINEPREFIX: prefix,
    WINELOADER: LOADER,
    WINEDEBUG: '-all',
    // Otherwise Wine offers to download Mono and Gecko, and writes to the desktop's menus.
    WINEDLLOVERRIDES: 'mscoree,mshtml,winemenubuilder.exe=',
    LC_ALL: 'C.UTF-8',
    DISPLAY: undefined,
    WAYLAND_DISPLAY: undefined,
    ORT_DISABLE_TELEMETRY: '1',
  };
}

/** A file's path as Windows programs see it. */
export function windowsPath(file: string) {
  return `Z:${path.resolve(file).replaceAll('/', '\\')}`;
}

/** Throws if there is no Wine. */
export function wineVersion() {
  return execFileSync(LOADER, ['--version'], { encoding: 'utf8' });
}

function pristinePrefix() {
  return cachedFolder('wine-prefix', wineVersion(), async (prefix) => {
    // The user's folders are links into HOME.
    const env = { ...variablesFor(prefix), HOME: path.join(prefix, 'no-home') };
    await execute(LOADER, ['winecfg', '-v', 'win10'], { env });
    await execute(SERVER, ['--wait'], { env });
  });
}

/** A prefix of its own has a server and a registry of its own. Its 700 MB of DLLs are hard links. */
async function newPrefix() {
  const pristine = await pristinePrefix();
  const prefix = fs.mkdtempSync(`${pristine}-`);
  await execute('cp', ['--archive', '--link', `${pristine}/.`, prefix]);
  fs.rmSync(path.join(prefix, 'wineserver'), { force: true });
  for (const name of ['system.reg', 'user.reg', 'userdef.reg']) {
    fs.rmSync(path.join(prefix, name));
    fs.copyFileSync(path.join(pristine, name), path.join(prefix, name));
  }
  return prefix;
}

const cleanUps: (() => unknown)[] = [];
afterAll(async () => {
  for (const cleanUp of cleanUps.reverse()) await cleanUp();
});

/**
 * Starts a Wine, which ends with all its processes after the file's tests. Throws if there is none.
 * `variables` reach every process; DirectML needs a DISPLAY among them.
 */
export async function openWine(variables: NodeJS.ProcessEnv = {}) {
  const prefix = await newPrefix();
  const base = variablesFor(prefix);
  const overrides = [base.WINEDLLOVERRIDES, variables.WINEDLLOVERRIDES ?? []].flat().join(';');
  const env = { ...base, ...variables, WINEDLLOVERRIDES: overrides };
  cleanUps.push(async () => {
    await execute(SERVER, ['--kill'], { env }).catch(() => 'It has ended already.');
    await execute(SERVER, ['--wait'], { env });
    fs.rmSync(prefix, { recursive: true, force: true });
  });
  // Without a server that stays, each command would boot Windows' services again.
  await once(spawn(SERVER, ['--persistent=600'], { env, stdio: 'ignore' }), 'exit');

  /** Starts a Windows program. Its streams are files, because Node there can't use a Unix pipe. */
  function start(program: string, words: string[], own: NodeJS.ProcessEnv = {}) {
    const folder = newFolder();
    const [input, output, errors] = ['in', 'out', 'err'].map((name) => path.join(folder, name));
    fs.writeFileSync(input, '');
    const stdio = [fs.openSync(input, 'r'), fs.openSync(output, 'a'), fs.openSync(errors, 'a')];
    const child = spawn(LOADER, [program, ...words], {
      env: { ...env, ...own },
      cwd: folder,
      stdio,
    });
    stdio.forEach((descriptor) => fs.closeSync(descriptor));
    const stdout = () => fs.readFileSync(output, 'utf8');
    const stderr = () => fs.readFileSync(errors, 'utf8');
    const exited = once(child, 'exit');
    const ended = async () => ({ code: (await exited)[0], stdout: stdout(), stderr: stderr() });
    return { stdout, stderr, ended };
  }

  const run = (program: string, words: string[]) => start(program, words).ended();

  return { prefix, start, run };
}

export type Wine = Awaited<ReturnType<typeof openWine>>;
