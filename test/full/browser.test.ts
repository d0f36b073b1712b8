import { execFile } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import path from 'node:path';
import { promisify } from 'node:util';
import type { Browser } from 'playwright-core';
import { afterAll, expect, onTestFinished, test, vi, type TestContext } from 'vitest';
import { DEFAULT_SETTINGS } from '../../src/shared/settings.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium, openServed } from '../support/browser.ts';
import { ON_LOOPBACK, serve } from '../support/cli.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { needsHub } from '../support/hub-models.ts';
import { bridgeOf, journey, twoFilters } from '../support/journey.ts';
import { nextCall } from '../support/overhear.ts';
import { RAN_ON_CPU } from '../support/page.ts';
import { reciter } from '../support/reciter.ts';

let browser: Browser | undefined;
afterAll(() => browser?.close());

async function open(context: TestContext, home: string, flags: string[]) {
  browser ??= await orSkip(context, launchChromium);
  const opened = await openServed(browser, home, flags);
  onTestFinished(() => opened.page.close());
  return opened;
}

/** The app after its first start. */
async function start(context: TestContext, ...flags: string[]) {
  const home = newFolder();
  const opened = await open(context, home, [...ON_LOOPBACK, '--first-start', 'false', ...flags]);
  const clipboard = () => opened.page.evaluate(() => navigator.clipboard.readText());
  return { ...opened, home, call: bridgeOf(home), clipboard };
}

test('the journey, in Chromium against serve', (context) =>
  journey((home, flags) => open(context, home, flags)));

test("the page needs the owner's token, hides it, and outlasts a restart of the host", async (context) => {
  const { home, host, page, ui } = await start(context);
  await ui.heading('Overview').waitFor();
  expect(page.url()).toBe(`${host.url}/`);
  await page.reload();
  await ui.heading('Overview').waitFor();

  await host.stop();
  await ui.heading('Stagecoach is not answering').waitFor();
  await ui.audit();
  await serve(home, '--port', new URL(host.url).port);
  await ui.button('Go to the app').click();
  await ui.heading('Overview').waitFor();

  await page.goto(`${host.url}/#token=wrong`);
  await ui.heading('This token is not the owner’s').waitFor();
  await page.evaluate(() => sessionStorage.clear());
  await page.reload();
  await ui.heading('This page needs the owner’s token').waitFor();
});

test('imports fail in words, are cancelled, and get a manifest to confirm', async (context) => {
  const silentHub = http.createServer().listen(0, '127.0.0.1');
  await once(silentHub, 'listening');
  onTestFinished(() => void silentHub.close());
  vi.stubEnv('HF_ENDPOINT', `http://127.0.0.1:${(silentHub.address() as AddressInfo).port}`);
  vi.stubEnv('HF_HUB_DOWNLOAD_TIMEOUT', '3600');
  onTestFinished(() => void vi.unstubAllEnvs());
  const { page, ui, call, home } = await start(context, '--memory', '1GiB');

  const cut = fs.readFileSync(path.join(SAMPLE, 'combine.onnx')).subarray(0, 150);
  await ui.drop(path.join(folderWith({ 'cut.onnx': cut }), 'cut.onnx'));
  await ui.expectText(ui.card('cut.onnx was not added')).toMatch(/cut\.onnx.*\n+.*again/s);
  await ui.button('Dismiss').click();

  const asked = once(silentHub, 'request');
  await ui.button('Get the starter model').click();
  const [request] = await asked;
  expect(request.url).toContain('HuggingFaceTB/SmolLM2-135M-Instruct');
  const adding = ui.card('Adding SmolLM2 135M');
  expect(await adding.innerText()).toContain(
    'Shared with your network if its repository is public',
  );
  // The host hears of Private at once, since in the app an import outlasts its window.
  const told = nextCall(page, home, 'add');
  const askedAgain = once(silentHub, 'request');
  await adding.getByRole('radio', { name: 'Private' }).check();
  expect(await told).toMatchObject({ private: true });
  const [second] = await askedAgain;
  await ui.button('Cancel').click();
  await expect
    .poll(() => [request.socket.destroyed, second.socket.destroyed], { timeout: 30_000 })
    .toEqual([true, true]);
  await adding.waitFor({ state: 'detached' });
  expect(await page.getByRole('alert').count()).toBe(0);

  await ui.drop(path.join(SAMPLE, 'grey.onnx'), path.join(SAMPLE, 'across.onnx'));
  const editor = page.getByLabel('The manifest');
  const proposed = JSON.parse(await editor.inputValue());
  expect(proposed.edges).toContainEqual({ from: 'grey.grey', to: 'across.grey' });
  await editor.fill(JSON.stringify(proposed).replace('across.slope', 'across.slop'));
  await ui.button('Add as a stage graph').click();
  await ui.expectText(page.getByRole('alert')).toContain('"across.slop" names an unknown tensor');
  await editor.fill(JSON.stringify({ ...proposed, name: 'slopes' }));
  await ui.button('Add as a stage graph').click();

  await ui.heading('slopes').waitFor();
  await page.getByLabel('What to run').selectOption('grey');
  await page.getByLabel('Values of picture').fill('[[[255, 0, 0], [1]]]');
  await ui.button('Run').click();
  await ui.expectText(page.getByRole('alert')).toContain('its rows differ in length');
  await page.getByLabel('Values of picture').fill('[[[255, 0, 0]]]');
  await ui.button('Run').click();
  expect(Number(await ui.output('grey').innerText())).toBeCloseTo(76.245, 4);
  await ui.button('Remove').click();
  await ui.answer('Remove');
  await ui.button('Add the sample').waitFor();
  expect(await call('models', {})).toEqual([]);
});

test('a pinned stage runs on its device or not at all, and the self-test gives a report', async (context) => {
  const { page, ui, call, clipboard } = await start(context);
  await ui.open('Models');
  await ui.choose('Choose a folder…', twoFilters());
  await ui.button('second').click();
  await page.getByRole('radio', { name: 'NPU' }).check();
  await ui.audit();
  await ui.answer('Apply');
  await page.getByText('second is pinned to the NPU').waitFor();
  await ui.button('Generate values instead').click();
  await page.getByLabel('in the shape of x').fill('1, 1, 1, 3');
  await ui.button('Run').click();
  await ui.expectText(page.getByRole('alert')).toContain('no_runnable_device');
  await ui.button('Unpin second').click();
  await ui.button('Unpin second').waitFor({ state: 'detached' });
  await ui.button('Run').click();
  // The filter, twice, on 0.1, 0.2, 0.3.
  expect((await ui.output('y').innerText()).split(', ').map(Number)).toEqual(
    [0.8, -1.6, -0.8].map((value) => expect.closeTo(value, 5)),
  );
  await ui.expectText(ui.stage('second')).toMatch(RAN_ON_CPU);
  await page.getByRole('radio', { name: 'Shared' }).click();
  await expect.poll(() => call('models', {})).toMatchObject([{ private: false, pins: {} }]);

  await ui.open('Devices');
  await ui.button('Run the self-test').click();
  await ui
    .expectRows('Self-test')
    .toContainEqual(expect.arrayContaining(['Decoder', 'Passed', '100%']));
  await ui.button('Copy the report').click();
  await expect.poll(clipboard).toContain((await call('devices', {})).onnxruntime);
  await ui.audit();
});

test('a chat stops, goes on, and is kept and deleted, by keyboard; its snippet works', async (context) => {
  const { home, page, ui, call, clipboard } = await start(context);
  const { keyboard } = page;
  await call('add', { source: reciter(['Good ', 'day.']), name: "o'clock" });
  await ui.heading('Overview').waitFor();
  await keyboard.press('Control+2');
  await ui.heading("Ask o'clock something").waitFor();
  await keyboard.type('<i>Hello</i>\n');
  await page.getByText('to first token').waitFor();
  expect(await page.locator('.question, .answer').allInnerTexts()).toEqual([
    '<i>Hello</i>',
    'Good day.',
  ]);

  // With its worker frozen, the answer can't be over before it is stopped.
  const { pid } = (await call('status', {})).stages[0]!;
  await keyboard.press('Control+Shift+O');
  process.kill(pid, 'SIGSTOP');
  try {
    await keyboard.type('Again\n');
    await ui.button('Stop').waitFor();
    await keyboard.press('Escape');
    await page.getByText('Stopped').waitFor();
  } finally {
    process.kill(pid, 'SIGCONT');
  }
  await ui.button('Options of this chat').press('Enter');
  await page.getByLabel('Most tokens').fill('1');
  await keyboard.press('Enter');
  await ui.button('Ask again').press('Enter');
  await ui.expectText(page.getByRole('article')).toMatch(/^Again\s+Good\s+.*1 token · .*cut off/s);
  await ui.button('Ask again').press('Enter');
  await ui.expectText(page.getByRole('article')).toMatch(/1 token · \d+ earlier tokens reused/);

  await ui.button('Show code').press('Enter');
  await page.getByRole('radio', { name: 'Python' }).press('ArrowLeft');
  await ui.dialog.locator('.code-block button').press('Enter');
  await expect.poll(clipboard).toMatch(/^curl /);
  const { stdout } = await promisify(execFile)('sh', ['-c', await clipboard()]);
  expect(JSON.parse(stdout).choices[0].message.content).toBe('Good day.');
  await ui.audit();
  await keyboard.press('Escape');
  expect(await page.locator(':focus').innerText()).toBe('Show code');

  const titles = async () => (await call('conversations', {})).map(({ title }) => title);
  expect(await titles()).toEqual(['Again', '<i>Hello</i>']);
  await ui.button('Delete').first().press('Enter');
  await keyboard.press('Tab');
  await keyboard.press('Enter');
  await expect.poll(titles).toEqual(['<i>Hello</i>']);
  expect(fs.readdirSync(path.join(home, 'conversations'))).toHaveLength(1);
});

test('the settings page has every setting, and stores only what is valid', async (context) => {
  const { page, ui, call, clipboard } = await start(context);
  const stored = () => expect.poll(() => call('config_get', {}), { timeout: 30_000 });
  const type = async (label: string, text: string) => {
    await page.getByLabel(label, { exact: true }).fill(text);
    await page.keyboard.press('Enter');
  };
  await ui.open('Settings');
  const shown = await page
    .locator('[data-setting]')
    .evaluateAll((rows) => rows.map((row) => row.dataset.setting));
  expect(shown.sort()).toEqual(Object.keys(DEFAULT_SETTINGS).sort());

  await type('Threads', 'many');
  await ui.expectText(page.getByRole('alert')).toContain('Threads can’t be "many"');
  await type('Threads', '0');
  await ui.expectText(page.getByRole('alert')).toContain('"0": it must be at least 1.');
  await type('Threads', '3');
  await type('NPU limit as a size', 'plenty');
  await ui.expectText(page.getByRole('alert')).toContain('"plenty" is not a size');
  await type('NPU limit as a size', '1 GiB');
  await type('Port', '8000');
  await page.getByText('Takes effect when Stagecoach starts again').waitFor();
  await type('Peers to dial', '127.0.0.1:1, [::1]:2');
  await ui.button('Add hours').click();
  await page.getByLabel('Last day of span 1').selectOption('Mon');
  await page.getByLabel('End of span 1').selectOption('07:30');
  await stored().toMatchObject({
    threads: 3,
    npu_memory: '1 GiB',
    port: 8000,
    peer: ['127.0.0.1:1', '[::1]:2'],
    schedule: ['mon 18:00-07:30'],
  });
  await ui.button('Reset Threads').click();
  await type('Peers to dial', '');
  await stored().toMatchObject({ threads: null, peer: [] });

  await ui.open('Network');
  await ui.button('Create a network').click();
  await ui.answer('Create');
  await ui.button('Copy').click();
  await expect.poll(clipboard).toBe((await call('network_invite', {})).invite);
  await ui.button('Leave').click();
  await ui.answer('Leave');
  await ui.button('Create a network').waitFor();
});

test('tables and a drawing of three stages are whole on a small screen at 150%', async (context) => {
  const { page, ui, call } = await start(context, '--stages', '3');
  // 1280 by 720, less a scroll bar.
  await page.setViewportSize({ width: 838, height: 480 });
  await call('add', { source: reciter(['Good ', 'day.']) });
  await call('load', { model: 'reciter' });
  await ui.expectRows('Running on this PC').toHaveLength(3);
  expect(await ui.cutOff()).toEqual([]);
  await ui.open('Models');
  await page.getByRole('button', { name: /^reciter/ }).click();
  await page.getByRole('button', { name: /^embedding, layers/ }).waitFor();
  expect(await ui.cutOff()).toEqual([]);
  await ui.open('Memory');
  await ui.expectRows('Reservations').toHaveLength(3);
  expect(await ui.cutOff()).toEqual([]);
});

test("a model's thoughts are folded above its answer, as text", async (context) => {
  const { page, ui, call } = await start(context);
  await call('add', { source: reciter(['<think>', '<i>Hm</i>', '</think>', 'Good day.']) });
  await ui.open('Chat');
  await ui.say('Hello');
  await page.getByText('to first token').waitFor();
  expect(await page.locator('.answer').innerText()).toBe('Good day.');
  expect(await page.getByText('<i>Hm</i>').isVisible()).toBe(false);
  await page.getByText('Thoughts').click();
  await page.getByText('<i>Hm</i>').waitFor();
  await ui.audit();
});

test('a remedy that names a flag says where Settings has it', async (context) => {
  const { page, ui, call } = await start(context, '--memory', '16MiB');
  await call('add', { source: reciter(['Good ', 'day.']) });
  await ui.open('Chat');
  await ui.say('Hello');
  await ui.expectText(page.getByRole('alert')).toContain('In Settings, --memory is “Whole PC');
});

test('an encoder compares texts', async (context) => {
  await needsHub(context);
  const { page, ui } = await start(context);
  await ui.open('Models');
  await page.getByLabel('Or fetch it from Hugging Face').fill('Xenova/all-MiniLM-L6-v2');
  await page.keyboard.press('Enter');
  await ui.button('Compare').click({ timeout: 300_000 });
  await ui.expectRows('Try it on text').toEqual([
    ['The coach leaves at dawn.', '1.000'],
    [expect.stringMatching(/carriage/), expect.stringMatching(/^0\.[4-9]/)],
    [expect.stringMatching(/strawberries/), expect.stringMatching(/^-?0\.[01]/)],
  ]);
});
