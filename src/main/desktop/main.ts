import { Command } from 'commander';
import { app, BrowserWindow, dialog, session } from 'electron';
import { asStagecoachError } from '../../shared/errors.ts';
import { ignore } from '../../shared/waiting.ts';
import { addFlags, flagsOf } from '../cli/flags.ts';
import type { Context } from '../cli/session.ts';
import { Terminal } from '../cli/terminal.ts';
import { Home } from '../home/home.ts';
import { attachToHost, type Attachment } from './attach.ts';
import { registerPageScheme, servePage } from './page.ts';
import { openWindow } from './window.ts';

const terminal = new Terminal(false);
const quitting = new AbortController();
let attaching: Promise<Attachment> | undefined;

/** The app takes the flags of `serve`. Those that it doesn't know are Chromium's. */
function readCommandLine(): Context {
  const command = addFlags(new Command(), 'all')
    .option('--home <DIR>')
    .allowUnknownOption()
    .allowExcessArguments()
    .exitOverride()
    .parse(process.argv.slice(1), { from: 'user' });
  const home = new Home(command.opts<{ home?: string }>().home);
  return { home, terminal, flags: flagsOf(command), signal: quitting.signal };
}

function showWindow(): void {
  const [window] = BrowserWindow.getAllWindows();
  if (window?.isMinimized()) window.restore();
  window?.focus();
}

async function start(): Promise<void> {
  const context = readCommandLine();
  app.setPath('userData', context.home.path('window'));
  app.setPath('crashDumps', context.home.path('window', 'crashes'));
  // This lock is in the profile, so each home can have a window.
  if (!app.requestSingleInstanceLock()) {
    app.quit();
    return;
  }
  app.on('second-instance', showWindow);
  registerPageScheme();
  await app.whenReady();
  servePage(session.defaultSession);
  attaching = attachToHost(context);
  const { bridge } = await attaching;
  if (!quitting.signal.aborted) await openWindow(bridge);
}

async function closeAndExit(exitCode: number): Promise<void> {
  quitting.abort();
  try {
    await (await attaching?.catch(ignore))?.close();
  } finally {
    app.exit(exitCode);
  }
}

app.on('will-quit', (event) => {
  event.preventDefault();
  if (!quitting.signal.aborted) void closeAndExit(0);
});

// Not awaited: Electron becomes ready only after this module has finished.
start().catch(async (thrown: unknown) => {
  if (quitting.signal.aborted) return;
  const error = asStagecoachError(thrown);
  terminal.log(error.describe());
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
