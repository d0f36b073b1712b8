import { spawn } from 'node:child_process';
import { once } from 'node:events';
import path from 'node:path';
import { chromium } from 'playwright-core';
import { afterAll, expect, onTestFinished, test, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { ON_LOOPBACK } from '../support/cli.ts';
import {
  CHROMIUM_FLAGS,
  environment,
  findElectron,
  openApp,
  openDisplay,
  runApp,
} from '../support/electron.ts';
import { newFolder, SAMPLE } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { bridgeOf, journey } from '../support/journey.ts';
import { packagedLinuxApp } from '../support/packaged.ts';
import { operate } from '../support/page.ts';

let display: Awaited<ReturnType<typeof openDisplay>> | undefined;
afterAll(() => display?.close());

async function prepare(context: TestContext) {
  const electron = await orSkip(context, findElectron);
  display ??= await orSkip(context, openDisplay);
  return { electron, variables: display.variables };
}

test('the journey, in Electron', { tags: 'smoke' }, async (context) => {
  const { electron, variables } = await prepare(context);
  await journey(async (home, flags) => {
    const { app, page } = await openApp(electron, variables, [
      '--home',
      home,
      '--port',
      '0',
      ...flags,
    ]);
    return { ui: await operate(page), quit: () => app.close() };
  });
});

test('the journey, in the packaged Linux app', async (context) => {
  const { variables } = await prepare(context);
  const executable = await orSkip(context, packagedLinuxApp);
  await journey(async (home, flags) => {
    const words = ['--remote-debugging-port=0', '--home', home, '--port', '0', ...flags];
    // Its workers must run on the Node that it ships.
    const env = { ...environment(variables), STAGECOACH_NODE: undefined };
    const app = spawn(executable, [...CHROMIUM_FLAGS, ...words], {
      env,
      stdio: ['ignore', 'ignore', 'pipe'],
    });
    const exited = once(app, 'exit');
    const quit = () => (app.kill(), exited);
    onTestFinished(async () => void (await quit()));
    let log = '';
    app.stderr.on('data', (piece) => (log += piece));
    await expect.poll(() => log, { timeout: 60_000 }).toMatch(/DevTools listening on \S+\s/);
    const browser = await chromium.connectOverCDP(/DevTools listening on (\S+)/.exec(log)![1]!);
    const session = browser.contexts()[0]!;
    const page = session.pages()[0] ?? (await session.waitForEvent('page'));
    return { ui: await operate(page), quit };
  });
});

test('a file that the system opens is added, and an invite link asks before it joins', async (context) => {
  const { electron, variables } = await prepare(context);
  const founder = await openHost({ name: 'Study' });
  const { invite } = await founder.call('network_create', {});
  const home = newFolder();
  const peer = founder.host.network.status()!.address!;
  const flags = [
    '--home',
    home,
    '--port',
    '0',
    ...ON_LOOPBACK,
    '--peer',
    peer,
    '--first-start',
    'false',
  ];
  const { page } = await openApp(electron, variables, [
    ...flags,
    '--',
    path.join(SAMPLE, 'down.onnx'),
  ]);
  const ui = await operate(page);
  await ui.heading('down').waitFor();

  await runApp(electron, variables, ['--home', home, '--', invite]);
  await ui.expectText(ui.dialog).toContain('back into your text');
  expect(await page.getByLabel('Invite to join with').inputValue()).toBe(invite);
  await page.keyboard.press('Enter');
  await ui.dialog.waitFor({ state: 'detached' });
  expect((await bridgeOf(home)('status', {})).network).toBeNull();

  await runApp(electron, variables, ['--home', home, '--', invite]);
  await ui.answer('Join');
  await ui.expectRows('Peers').toEqual([expect.arrayContaining(['Study', 'Online'])]);
});
