// Runs Windows programs under Debian's wine64.
import { execFile, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { promisify } from 'node:util';
import { afterAll } from 'vitest';
import { newFolder } from './folders.ts';
import { forwardingDll } from './forwarding-dll.ts';

const LOADER = '/usr/lib/wine/wine64';
const SERVER = '/usr/lib/wine/wineserver';
const SCRATCH = path.dirname(newFolder());
const execute = promisify(execFile);

function variablesFor(prefix: string) {
  return {
    ...process.env,
    WINEPREFIX: prefix,
    WINELOADER: LOADER,
    // Wine links the user's Desktop and Documents into HOME, and asks D-Bus for disks to map.
    HOME: path.join(prefix, 'no-home'),
    XDG_CONFIG_HOME: undefined,
    XDG_DATA_HOME: undefined,
    DBUS_SYSTEM_BUS_ADDRESS: 'disabled:',
    WINEDEBUG: '-all',
    // Otherwise Wine offers to download Mono and Gecko, and writes to the desktop's menus.
    WINEDLLOVERRIDES: 'mscoree,mshtml,winemenubuilder.exe=',
    LC_ALL: 'C.UTF-8',
    DISPLAY: undefined,
    WAYLAND_DISPLAY: undefined,
    ORT_DISABLE_TELEMETRY: '1',
  };
}

/** The path for Windows programs of a file in a newFolder(). They can reach no other. */
export function windowsPath(file: string) {
  const relative = path.relative(SCRATCH, file);
  if (relative.startsWith('..')) throw new Error(`No drive has ${file}. Copy it to a newFolder().`);
  return `T:\\${relative.replaceAll('/', '\\')}`;
}

/** Throws if there is no Wine. */
export function wineVersion() {
  return execFileSync(LOADER, ['--version'], { encoding: 'utf8' });
}

/**
 * Wine maps Z: to / in a prefix that has no drives yet. An uninstaller with a wrong folder empties
 * its drive, so this prefix has only its own C:, and a T: for the test file's temporary folders.
 */
function newPrefix() {
  const prefix = fs.mkdtempSync(path.join(os.tmpdir(), 'stagecoach-wine-'));
  for (const folder of ['drive_c', 'dosdevices']) fs.mkdirSync(path.join(prefix, folder));
  fs.symlinkSync('../drive_c', path.join(prefix, 'dosdevices/c:'));
  fs.symlinkSync(SCRATCH, path.join(prefix, 'dosdevices/t:'));
  return prefix;
}

function checkDrives(prefix: string) {
  const drives = fs.readdirSync(path.join(prefix, 'dosdevices')).filter((name) => /:$/.test(name));
  if (drives.sort().join(' ') !== 'c: t:') throw new Error(`Wine has the drives ${drives}.`);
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
  const prefix = newPrefix();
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
    checkDrives(prefix);
    const folder = newFolder();
    const [input, output, errors] = ['in', 'out', 'err'].map((name) => path.join(folder, name));
    fs.writeFileSync(input, '');
    const stdio = [fs.openSync(input, 'r'), fs.openSync(output, 'a'), fs.openSync(errors, 'a')];
    const child = spawn(
      LOADER,
      [path.isAbsolute(program) ? windowsPath(program) : program, ...words],
      {
        env: { ...env, ...own },
        cwd: folder,
        stdio,
      },
    );
    stdio.forEach((descriptor) => fs.closeSync(descriptor));
    const stdout = () => fs.readFileSync(output, 'utf8');
    const stderr = () => fs.readFileSync(errors, 'utf8');
    const exited = once(child, 'exit');
    const ended = async () => ({ code: (await exited)[0], stdout: stdout(), stderr: stderr() });
    return { stdout, stderr, ended };
  }

  const run = (program: string, words: string[]) => start(program, words).ended();

  const booted = await run('winecfg', ['-v', 'win10']);
  if (booted.code !== 0) throw new Error(`Wine did not start: ${booted.stderr}`);
  // Windows 10 has this library and Wine 8 does not. Rust's programs take random numbers from it.
  const primitives = path.join(prefix, 'drive_c/windows/system32/bcryptprimitives.dll');
  if (!fs.existsSync(primitives))
    fs.writeFileSync(primitives, forwardingDll('ProcessPrng', 'advapi32.SystemFunction036'));
  return { prefix, start, run };
}

export type Wine = Awaited<ReturnType<typeof openWine>>;
