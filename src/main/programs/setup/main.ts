// The steps that Windows' installer and uninstaller run on the installed Node. A later version's
// installer calls the first two on this one, so their names and exit codes must stay.
import { spawn } from 'node:child_process';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../../shared/waiting.ts';
import { packagePath } from '../installation.ts';
import { endProcesses, processesOf } from './processes.ts';
import { changeUserPath, withFolder, withoutFolder } from './user-path.ts';

const ROOT = packagePath('..', '..');
const APP = path.join(ROOT, 'Stagecoach.exe');
const PROGRAMS = [APP, process.execPath];
const COMMAND_FOLDER = path.join(ROOT, 'bin');
const STILL_RUNNING = 3;
/** The app gives its host 20 s to close. */
const PATIENCE_MS = 25_000;
const POLL_MS = 200;

async function untilGone(programs: readonly string[]): Promise<void> {
  const deadline = performance.now() + PATIENCE_MS;
  while (processesOf(programs).length > 0 && performance.now() < deadline) await sleep(POLL_MS);
}

async function stopRunning(): Promise<void> {
  if (processesOf([APP]).length > 0) {
    // Given the chance, the app hands over what it has lent.
    spawn(APP, ['--quit'], { stdio: 'ignore' }).on('error', ignore).unref();
    await untilGone([APP]);
  }
  endProcesses(PROGRAMS);
  await untilGone(PROGRAMS);
}

const step = process.argv[2];
switch (step) {
  case 'find-running':
  case 'stop-running':
    if (step === 'stop-running') await stopRunning();
    if (processesOf(PROGRAMS).length > 0) process.exitCode = STILL_RUNNING;
    break;
  case 'add-to-path':
    changeUserPath((list) => withFolder(list, COMMAND_FOLDER));
    break;
  case 'remove-from-path':
    changeUserPath((list) => withoutFolder(list, COMMAND_FOLDER));
    break;
  default:
    throw new Error(`There is no setup step "${step ?? ''}".`);
}
