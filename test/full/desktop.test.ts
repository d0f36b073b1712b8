import { once } from 'node:events';
import fs from 'node:fs';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import path from 'node:path';
import { afterAll, expect, onTestFinished, test, vi, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { isAlive, json, ON_LOOPBACK, serve } from '../support/cli.ts';
import { findElectron, openApp, openDisplay } from '../support/electron.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { needsHub } from '../support/hub-models.ts';
import { operate, ranOnCpu } from '../support/page.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const sampleFile = (name: string) => fs.readFileSync(path.join(SAMPLE, name));

let display: Awaited<ReturnType<typeof openDisplay>> | undefined;
afterAll(() => display?.close());

async function start(context: TestContext, home: string, ...flags: string[]) {
  const electron = await orSkip(context, findElectron);
  display ??= await orSkip(context, openDisplay);
  const words = ['--home', home, '--port', '0', ...ON_LOOPBACK, ...flags];
  const { app, page } = await openApp(electron, display.variables, words);
  return { app, page, ui: await operate(page) };
}

async function homeWith(source: string) {
  const home = newFolder();
  await json(home, 'add', source);
  return home;
}

test('the first start shows the sample at work, and quitting leaves no worker', async (context) => {
  const home = newFolder();
  const { app, page, ui } = await start(context, home);
  const row = await ui.resultRow();
  expect([Math.min(...row), Math.max(...row)]).toEqual([0, 255]);
  await ui
    .expectRows('Stages')
    .toEqual(['grey', 'across', 'down', 'combine'].map((stage) => ranOnCpu(stage)));
  await ui.photograph('first-start');
  await ui.open('Memory');
  await ui.expectRows('Reservations').toHaveLength(4);
  await ui.photograph('memory');
  await ui.open('Chat');
  await ui.heading('Chat needs a language model').waitFor();
  await ui.photograph('chat-without-model');

  const { stages, url } = await json(home, 'status');
  expect(await page.evaluate(() => [typeof require, typeof process])).toEqual([
    'undefined',
    'undefined',
  ]);
  expect(await page.evaluate((address) => window.open(address), url)).toBeNull();
  await expect(
    page.evaluate((address) => fetch(`${address}/health`, { mode: 'no-cors' }), url),
  ).rejects.toThrow('Failed to fetch');
  const isNavigationStopped = app.evaluate(({ BrowserWindow }) => {
    const { webContents } = BrowserWindow.getAllWindows()[0]!;
    return new Promise((resolve) => {
      webContents.once('will-frame-navigate', (event) => resolve(event.defaultPrevented));
      void webContents.executeJavaScript('location.href = "elsewhere.html"');
    });
  });
  expect(await isNavigationStopped).toBe(true);
  const areAlive = () => stages.map(({ pid }: { pid: number }) => isAlive(pid));
  expect(areAlive()).toEqual([true, true, true, true]);
  await app.close();
  expect(areAlive()).toEqual([false, false, false, false]);
  expect(fs.existsSync(path.join(home, 'running.json'))).toBe(false);

  await json(home, 'remove', 'find-edges');
  const again = await start(context, home);
  await again.ui.button('Add the sample').waitFor();
  await again.ui.photograph('models-empty');
  expect(await again.ui.heading('Adding The sample').count()).toBe(0);
  expect(await json(home, 'models')).toEqual([]);
});

test('a dropped stage graph runs, shows placement and RSS, and yields to a lower limit', async (context) => {
  const home = await homeWith(path.join(SAMPLE, 'down.onnx'));
  const { page, ui } = await start(context, home);
  await ui.drop(
    folderWith({ 'cut.onnx': sampleFile('combine.onnx').subarray(0, 150) }) + '/cut.onnx',
  );
  const refusal = ui.card('cut.onnx was not added');
  expect(await refusal.getByRole('alert').innerText()).toMatch(/cut\.onnx.*\n+.*again/s);
  await ui.photograph('models-failed');
  await refusal.getByRole('button', { name: 'Dismiss' }).click();

  const edges = [
    { from: 'input.x', to: 'first.grey' },
    { from: 'first.slope', to: 'second.grey' },
    { from: 'second.slope', to: 'output.y' },
  ];
  const stages = {
    first: { graph: 'across.onnx', devices: ['npu', 'cpu'] },
    second: { graph: 'across.onnx' },
  };
  await ui.drop(
    folderWith({
      'across.onnx': sampleFile('across.onnx'),
      'stagecoach.json': { version: 1, name: 'twice', stages, edges },
    }),
  );
  await ui.heading('twice').waitFor();
  await page.getByLabel('Values of x').fill('[[[[1, 2], [3]]]]');
  await ui.button('Run').click();
  expect(await page.getByRole('alert').innerText()).toContain('its rows differ in length');
  // On one row, the filter gives twice the right neighbour less twice the left: 4, 6, -4, and then:
  await page.getByLabel('Values of x').fill('[[[[1, 2, 4]]]]');
  await ui.button('Run').click();
  expect(await page.getByLabel('First values of y').innerText()).toBe('12, -16, -12');
  await ui.expectRows('Stages').toEqual([ranOnCpu('first'), ranOnCpu('second')]);
  await ui.card('Stages').getByText('first is not on the NPU.').waitFor();
  await ui.photograph('dropped');

  await ui.open('Memory');
  const typed = page.getByLabel('Memory limit as a size');
  await typed.fill('plenty');
  await typed.press('Enter');
  expect(await page.getByRole('alert').innerText()).toContain('"plenty" is not a size');
  await page.getByRole('slider').press('Home');
  await ui.card('Limit').getByText('256 MiB of').waitFor();
  await typed.fill('16 MiB');
  await typed.press('Enter');
  await page.getByText('Nothing is reserved.').waitFor();
  expect((await json(home, 'status')).memory.capacity_bytes).toBe(16 * 2 ** 20);

  await ui.open('Models');
  await page.getByRole('button', { name: /^twice/ }).click();
  await ui.button('Load').click();
  expect(await page.getByRole('alert').innerText()).toContain('16.0 MiB');
  await ui.photograph('refused');
  await ui.button('Remove').click();
  await ui.photograph('confirm');
  await page.getByRole('dialog').getByRole('button', { name: 'Remove' }).click();
  await ui.heading('On this PC').waitFor();
  expect(await json(home, 'models')).toMatchObject([{ name: 'down' }]);
});

test('the window joins a network, lends to it, leaves it and founds its own', async (context) => {
  const founder = await homeWith(tinyLlama());
  await json(founder, 'network', 'create');
  const flags = ['--max-layers', '0', '--name', '<b>Study</b>'];
  const { peerAddress, stop } = await serve(founder, ...ON_LOOPBACK, ...flags);
  const home = await homeWith(path.join(SAMPLE, 'down.onnx'));
  const { app, page, ui } = await start(context, home, '--peer', peerAddress, '--name', 'Laptop');
  await ui.open('Network');
  expect(await ui.card('What members can see').innerText()).toMatch(/back into your text/);
  const join = async (invite: string) => {
    await page.getByLabel('Invite to join with').fill(invite);
    await ui.button('Join').click();
  };
  const { invite } = await json(founder, 'network', 'invite');
  await join(invite.slice(0, -5));
  expect(await page.getByRole('alert').innerText()).toMatch(/invite is not valid.*Copy the whole/s);
  await ui.photograph('network-entrance');

  await join(invite);
  await ui
    .expectRows('Peers')
    .toEqual([['<b>Study</b>', 'Online', 'Not now', expect.stringMatching(/\d ms$/)]]);
  await page.getByRole('radio', { name: /^Always/ }).check();
  await page.getByText('Lending is always on').waitFor();
  await json(founder, 'load', 'tiny');
  await ui
    .expectRows('Stages lent to peers')
    .toContainEqual(expect.arrayContaining([expect.stringMatching(/^layers 0/), 'tiny', 'CPU']));
  await ui.photograph('network-member');
  await page.getByRole('radio', { name: /^Never/ }).check();
  await page.getByText('No peer is using this PC.').waitFor();
  await stop();
  await ui.card('Peers').getByRole('alert').getByText(peerAddress).waitFor();
  await ui.photograph('network-broken');

  await ui.button('Leave').click();
  await page.getByRole('dialog').getByRole('button', { name: 'Leave' }).click();
  await ui.button('Create a network').click();
  await ui.button('Copy').click();
  await ui.button('Copied').waitFor();
  expect(await app.evaluate(({ clipboard }) => clipboard.readText())).toBe(
    (await json(home, 'network', 'invite')).invite,
  );
});

test('a chat shows its answer as text with its measures, and goes on after a stop', async (context) => {
  const home = await homeWith(tinyLlama());
  const { page, ui } = await start(context, home, '--context', '96');
  await ui.open('Chat');
  await page.getByLabel('Message').fill('<i>Hello</i>');
  await page.keyboard.press('Enter');
  expect(await page.locator('article footer').innerText()).toMatch(
    /tiny · \d+ ms to first token.*Route: This PC, CPU/s,
  );
  expect(await page.locator('.question').innerText()).toBe('<i>Hello</i>');
  expect(await page.locator('.address').innerText()).toBe(`${(await json(home, 'status')).url}/v1`);

  // With its worker frozen, the answer can't be over before Stop is pressed.
  const [{ pid }] = (await json(home, 'status')).stages;
  await ui.button('New chat').click();
  process.kill(pid, 'SIGSTOP');
  try {
    await page.getByLabel('Message').fill('Again');
    await ui.button('Send').click();
    await ui.button('Stop').click();
    await page.getByText('Stopped').waitFor();
  } finally {
    process.kill(pid, 'SIGCONT');
  }
  await page.getByLabel('Message').fill('Once more');
  await ui.button('Send').click();
  await page.locator('article').nth(1).getByText('to first token').waitFor();
  expect(await page.locator('.answer').innerText()).not.toBe('');
});

test('cancelling an import ends its download in the host', async (context) => {
  const silentHub = http.createServer().listen(0, '127.0.0.1');
  await once(silentHub, 'listening');
  onTestFinished(() => void silentHub.close());
  vi.stubEnv('HF_ENDPOINT', `http://127.0.0.1:${(silentHub.address() as AddressInfo).port}`);
  vi.stubEnv('HF_HUB_DOWNLOAD_TIMEOUT', '3600');
  onTestFinished(() => void vi.unstubAllEnvs());
  const { page, ui } = await start(context, await homeWith(SAMPLE));
  const asked = once(silentHub, 'request');
  await page.getByLabel('Or fetch it from Hugging Face').fill('owner/slow');
  await page.keyboard.press('Enter');
  const [request] = await asked;
  expect(request.url).toContain('owner/slow');
  await ui.button('Cancel').click();
  await expect.poll(() => request.socket.destroyed, { timeout: 30_000 }).toBe(true);
  await ui.heading('Adding slow').waitFor({ state: 'detached' });
  expect(await page.getByRole('alert').count()).toBe(0);
});

test('the window uses a host that already runs on its home, and leaves it running', async (context) => {
  const home = await homeWith(path.join(SAMPLE, 'down.onnx'));
  const host = await serve(home);
  const { app, ui } = await start(context, home);
  await ui.choose('Choose a folder…', SAMPLE);
  expect(await ui.resultRow()).toContain(255);
  await ui.open('Models');
  // Files dropped together are one model, not one for each graph.
  await ui.drop(...fs.readdirSync(SAMPLE).map((name) => path.join(SAMPLE, name)));
  await ui.resultRow();
  expect(await json(home, 'models')).toHaveLength(2);
  await app.close();
  expect(await json(home, 'status')).toMatchObject({ url: host.url, stages: { length: 4 } });
});

test('a taken port does not keep the window shut', async (context) => {
  const other = await serve(newFolder());
  const home = await homeWith(path.join(SAMPLE, 'down.onnx'));
  const { ui } = await start(context, home, '--port', new URL(other.url).port);
  await ui.heading('On this PC').waitFor();
  const status = await json(home, 'status');
  expect(status.url).toMatch(/^http:/);
  expect(status.url).not.toBe(other.url);
});

test('one click fetches the starter model, which answers', async (context) => {
  await needsHub(context);
  const { page, ui } = await start(context, await homeWith(SAMPLE));
  await ui.button('Get the starter model').click();
  await page.getByText(/ of [\d.]+ MiB/).waitFor();
  await ui.photograph('models-fetching');
  await ui.button('Chat with it').click({ timeout: 400_000 });
  await page.getByLabel('Message').fill('What is the capital of France?');
  await ui.button('Send').click();
  await page.locator('article footer').waitFor({ timeout: 150_000 });
  expect(await page.locator('.answer').innerText()).toContain('Paris');
  await ui.photograph('chat');
  await ui.open('Models');
  await ui.photograph('models');
  await page.getByRole('button', { name: /^SmolLM2/ }).click();
  await ui.expectRows('Stages').toContainEqual(expect.arrayContaining(['This PC', 'CPU', '100%']));
  await ui.photograph('language-model');
});

test('several dropped graphs get a manifest to confirm, and a stage runs alone', async (context) => {
  const { page, ui } = await start(
    context,
    await homeWith(path.join(SAMPLE, 'down.onnx')),
    '--memory',
    '4GiB',
  );
  await ui
    .expectRows('Chat models on Hugging Face')
    .toContainEqual(expect.arrayContaining(['Qwen3-0.6B', 'This PC']));
  await ui
    .expectRows('Chat models on Hugging Face')
    .toContainEqual(expect.arrayContaining(['Qwen3-32B', 'Needs more memory']));
  await ui.button('Get Qwen3-32B').scrollIntoViewIfNeeded();
  await ui.photograph('catalogue');

  await ui.drop(path.join(SAMPLE, 'grey.onnx'), path.join(SAMPLE, 'across.onnx'));
  const editor = page.getByLabel('The manifest');
  const proposed = await editor.inputValue();
  expect(JSON.parse(proposed).edges).toContainEqual({ from: 'grey.grey', to: 'across.grey' });
  await editor.fill(proposed.replace('across.slope', 'across.slop'));
  await ui.button('Add as a stage graph').click();
  expect(await page.getByRole('alert').innerText()).toContain(
    '"across.slop" names an unknown tensor',
  );
  await ui.photograph('proposal');
  await editor.fill(proposed.replace('"sample"', '"slopes"'));
  await ui.button('Add as a stage graph').click();

  await ui.heading('slopes').waitFor();
  await page.getByLabel('What to run').selectOption('grey');
  await page.getByLabel('Values of picture').fill('[[[255, 0, 0]]]');
  await ui.button('Run').click();
  expect(await page.getByLabel('First values of grey').innerText()).toBe('76.245');
  await ui.photograph('stage-alone');
});

test('an encoder compares texts', async (context) => {
  await needsHub(context);
  const { page, ui } = await start(context, await homeWith('Xenova/all-MiniLM-L6-v2'));
  await page.getByRole('button', { name: /all-MiniLM-L6-v2/ }).click();
  await ui.button('Compare').click();
  await ui.expectRows('Try it on text').toEqual([
    ['The coach leaves at dawn.', '1.000'],
    [expect.stringMatching(/carriage/), expect.stringMatching(/^0\.[4-9]/)],
    [expect.stringMatching(/strawberries/), expect.stringMatching(/^-?0\.[01]/)],
  ]);
  await ui.photograph('embeddings');
});
