import { app, dialog, session } from 'electron';
import { asStagecoachError } from '../../shared/errors.ts';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import { Terminal } from '../cli/terminal.ts';
import { Home } from '../home/home.ts';
import { describeUncaught, openLogFile } from '../home/log-file.ts';
import { readSettings, repairSettings } from '../home/settings-file.ts';
import type { Attachment } from './attach.ts';
import { intentSchema, readCommandLine, type Intent } from './command-line.ts';
import { Desktop } from './desktop.ts';
import { onSessionEnd, setStartAtLogin } from './login.ts';
import { confinePages, servePage } from './page.ts';

/** The installer's `appId`. Windows groups the taskbar's buttons and notifications by it. */
const APP_ID = 'app.stagecoach.desktop';
/** More than a stuck worker gets before it is killed. What is left then dies with this process. */
const CLOSE_WITHIN_MS = 20_000;

const terminal = new Terminal(false);
const quitting = new AbortController();
let logToFile: (line: string) => void = ignore;
let attaching: Promise<Attachment> | undefined;
let desktop: Desktop | undefined;

function log(line: string): void {
  logToFile(line);
  terminal.log(line);
}

async function start(): Promise<void> {
  const { flags, intent, ...given } = readCommandLine(process.argv.slice(1), app.getAppPath());
  const home = new Home(given.home);
  const namedHome = (given.home ?? process.env.STAGECOACH_HOME) ? home.folder : undefined;
  app.setPath('userData', home.path('window'));
  app.setPath('crashDumps', home.path('window', 'crashes'));
  // This lock is in the profile, so each home can have a window. The intent goes with it, because
  // Chromium reorders the arguments that it passes on.
  if (!app.requestSingleInstanceLock(intent) || intent.type === 'quit') return closeAndExit(0);
  logToFile = openLogFile(home, 'app');
  if (process.platform === 'win32') app.setAppUserModelId(APP_ID);
  repairSettings(home);
  // Start at login was switched off from the command line, while the app wasn't running.
  if (intent.type === 'login' && !readSettings(home).start_at_login) {
    setStartAtLogin(false, namedHome);
    return closeAndExit(0);
  }
  const early: Intent[] = [];
  let grant = (later: Intent): void => void early.push(later);
  app.on('second-instance', (_event, _words, _folder, sent) => {
    const later = intentSchema.safeParse(sent).data ?? { type: 'window' };
    if (later.type === 'quit') quit();
    else grant(later);
  });
  confinePages();
  await app.whenReady();
  servePage(session.defaultSession);
  onSessionEnd(quit);
  // Loaded only now, so that a second instance hands over its intent sooner.
  const { attachToHost } = await import('./attach.ts');
  quitting.signal.throwIfAborted();
  attaching = attachToHost({ home, terminal, flags, signal: quitting.signal }, log);
  const { bridge } = await attaching;
  if (quitting.signal.aborted) return;
  desktop = new Desktop({
    home,
    bridge,
    log,
    quit,
    setStartAtLogin: (isOn) => setStartAtLogin(isOn, namedHome),
  });
  await desktop.start(intent);
  grant = (later) => desktop?.grant(later);
  early.forEach(grant);
}

function quit(): void {
  void closeAndExit(0);
}

async function closeAndExit(exitCode: number): Promise<void> {
  if (quitting.signal.aborted) return;
  quitting.abort();
  try {
    desktop?.close();
    const closing =
      attaching?.then((attachment) => attachment.close(), ignore) ?? Promise.resolve();
    const isInTime = await settlesWithin(
      closing.catch((error: unknown) => log(describeUncaught(error))),
      CLOSE_WITHIN_MS,
    );
    logToFile(isInTime ? 'Stopped.' : 'Stopped, though the host had not finished closing.');
  } finally {
    app.exit(exitCode);
  }
}

app.on('before-quit', (event) => {
  event.preventDefault();
  quit();
});
app.on('child-process-gone', (_event, { type, reason }) => {
  if (!quitting.signal.aborted) log(`Chromium's ${type} process ended (${reason}).`);
});
// Electron's own handler opens a dialog that blocks the process, and with it the host.
process.on('uncaughtException', (error) => log(describeUncaught(error)));
process.on('unhandledRejection', (error) => log(describeUncaught(error)));
// The terminal that started the app may close before it.
process.stderr.on('error', ignore);

// Not awaited: Electron becomes ready only after this module has finished.
start().catch(async (thrown: unknown) => {
  if (quitting.signal.aborted) return;
  const error = asStagecoachError(thrown);
  log(error.describe());
  await app.whenReady();
  // Not showErrorBox, which blocks the process so that no signal ends it.
  await dialog.showMessageBox({
    type: 'error',
    title: 'Stagecoach',
    message: 'Stagecoach could not start',
    detail: `${error.message}\n\n${error.remedy}`,
  });
  await closeAndExit(1);
});
