// Every screen, empty, busy and failing, on real hosts. See docs/app.md.
import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { launchChromium, openServed } from '../support/browser.ts';
import { ON_LOOPBACK } from '../support/cli.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { ANSWER, bridgeOf } from '../support/journey.ts';
import { meddle } from '../support/network.ts';
import { partlyOnNpu } from '../support/npu-graph.ts';
import { reciter } from '../support/reciter.ts';
import { tinyAdapter } from '../support/tiny-adapter.ts';
import { HYBRIDS, tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { VIRTUAL_NPU_PROVIDER, virtualNpu } from '../support/virtual-npu.ts';
import { catalogLibrary } from '../support/windows-libraries.ts';
import { cameraOf } from './camera.ts';

async function start(...flags: string[]) {
  const browser = await launchChromium();
  onTestFinished(() => browser.close());
  const home = newFolder();
  const opened = await openServed(browser, home, [...ON_LOOPBACK, '--name', 'Laptop', ...flags]);
  return { ...opened, call: bridgeOf(home), shoot: await cameraOf(opened.ui) };
}

test('empty', async () => {
  const { ui, page, shoot } = await start('--first-start', 'false');
  for (const screen of [
    'Overview',
    'Chat',
    'Models',
    'Memory',
    'Devices',
    'Network',
    'Settings',
    'Connect',
  ]) {
    await ui.open(screen);
    await shoot(`empty-${screen.toLowerCase()}`);
  }
  await shoot('empty-settings-lending', ui.card('Lending'));
  await shoot('empty-settings-programs', ui.card('Programs'));
  await page.keyboard.press('F1');
  await shoot('empty-shortcuts');
  await ui.answer('Close');
  await ui.open('Models');
  await page.getByText('Best for this PC').waitFor();
  await shoot('empty-catalogue', ui.card('Chat models on Hugging Face'));
});

test('with a hybrid', async () => {
  const { ui, page, call, shoot } = await start('--first-start', 'false');
  const withoutTemplate = { 'tokenizer_config.json': { eos_token: '<|end|>' } };
  const source = folderWith({ ...tinyCheckpoint(HYBRIDS.qwen3_5), ...withoutTemplate }, 'hybrid');
  await call('add', { source });
  await ui.open('Chat');
  await ui.say('Hello');
  await ui.button('Have it continue a text').waitFor();
  await shoot('failing-no-template');
  await ui.button('Have it continue a text').click();
  await ui.button('Continue').dblclick();
  await ui.expectText(page.getByRole('log')).toMatch(/^Once upon a time./s);
  await ui.button('Cancel').waitFor({ state: 'hidden' });
  expect(await page.getByRole('alert').count()).toBe(0);
  await shoot('busy-completion', ui.heading('hybrid'));
  await ui.open('Memory');
  await page.getByRole('button', { name: /^Open.*hybrid/ }).click();
  await shoot('busy-hybrid-reservation');
});

test('with prompts apart', async () => {
  const npu = ['--provider-library', virtualNpu().library, '--device', 'cpu', '--context', '256'];
  const { ui, page, call, shoot } = await start('--first-start', 'false', ...npu);
  await call('add', { source: tinyLlama(), quantize: 'none' });
  await ui.open('Settings');
  await page.getByLabel('Device for prompts').getByText('NPU').click();
  await expect.poll(async () => (await call('status', {})).settings.prefill_device).toBe('npu');
  await shoot('busy-prefill-settings', page.getByLabel('Workers for prompts'));
  await call('load', { model: 'tiny' });
  await ui.open('Overview');
  await shoot('busy-prefill-overview', page.getByText('(reads prompts)'));
  await ui.open('Models');
  await page.getByRole('main').getByText('tiny', { exact: true }).first().click();
  await page.reload();
  await shoot('busy-prefill-stages', ui.heading('Writes answers'));
  await ui.button('embedding, layers 0–5').click();
  await page.getByRole('dialog').getByText('Virtual NPU').first().waitFor();
});

test('with adapters', async () => {
  const { ui, page, call, shoot } = await start('--first-start', 'false');
  for (const quantize of ['none', 'int8'] as const)
    await call('add', { source: tinyLlama(), quantize });
  await ui.open('Models');
  await ui.drop(
    folderWith(tinyAdapter({ config: { base_model_name_or_path: 'acme/other' } }), 'pirate'),
  );
  await page.getByRole('radio', { name: 'Run it on tiny-int8' }).check();
  await shoot('busy-adapter-base', ui.card('pirate: choose its base'));
  await ui.button('Add').dblclick();
  await ui.card('Base').waitFor();
  await shoot('busy-adapter', ui.heading('pirate'));
  await ui.open('Models');
  await ui.drop(folderWith(tinyAdapter({ config: { use_dora: true } }), 'dora'));
  await shoot('failing-adapter', ui.card('dora was not added'));
  await ui.open('Chat');
  await page.getByLabel('Model', { exact: true }).selectOption('pirate');
  await ui.say('Hello');
  await page.getByText('to first token').waitFor();
  await shoot('busy-adapter-chat');
  await ui.open('Models');
  await page.getByRole('button', { name: /^tiny-int8/ }).click();
  await shoot('busy-adapter-list', ui.card('Adapters'));
  await ui.button('Remove').click();
  await shoot('busy-adapter-removal');
  await ui.answer('Remove');
  await expect.poll(() => call('models', {})).toMatchObject([{ name: 'tiny' }]);
});

test('with an NPU', async () => {
  const npu = virtualNpu();
  const catalog = catalogLibrary([
    { name: VIRTUAL_NPU_PROVIDER, library: npu.library, stepMs: 3000 },
  ]);
  vi.stubEnv('STAGECOACH_WINDOWS_ML', catalog.library);
  onTestFinished(() => void vi.unstubAllEnvs());
  const { ui, page, call, shoot } = await start();
  await ui.resultRow();
  await shoot('busy-guide');
  await ui.button('Join a network').click();
  await shoot('empty-join');
  await ui.button('Install VirtualNpu').click();
  await page.getByText(/Installing.*%/).waitFor();
  await shoot('busy-join', page.getByRole('progressbar'));
  await page.getByText('Installed').waitFor();
  await ui.answer('Not now');
  await ui.button('See its stages').click();
  await ui.resultRow();
  await shoot('busy-sample');

  await ui.drop(partlyOnNpu());
  await ui.button('Run').click();
  await ui.output('y').waitFor();
  await shoot('busy-model', ui.heading('classify'));
  await ui.button('backbone').click();
  await shoot('busy-stage');
  await ui.answer('Close');
  await ui.open('Memory');
  await shoot('busy-memory');
  await page.getByLabel('NPU limit as a size').fill('64 MiB');
  await page.getByText('This would unload').waitFor();
  await shoot('busy-memory-preview', ui.card('Limits'));
  await page.getByRole('button', { name: /^Open.*backbone/ }).click();
  await shoot('busy-reservation');
  await ui.answer('Close');
  await shoot('busy-reservations', ui.card('Reservations'));
  await ui.open('Devices');
  await ui.button('Run the self-test').click();
  await ui.button('Copy the report').waitFor({ timeout: 300_000 });
  await shoot('busy-devices', ui.heading('Devices'));

  npu.set({ wrong_numbers: true, driver: 2 });
  await call('unload', { model: 'classify' });
  await call('devices', { refresh: true });
  await ui.button('Run the self-test').click();
  await page.getByRole('note').first().waitFor({ timeout: 300_000 });
  await shoot('failing-devices', ui.card('Self-test'));
  await call('pin', { model: 'classify', stage: 'backbone', device: 'npu' });
  await ui.open('Models');
  await page.getByRole('button', { name: /^classify/ }).click();
  await ui.button('Run').click();
  await page.getByRole('alert').waitFor();
  await shoot('failing-model', ui.heading('classify'));
});

test('in a network', async () => {
  const founder = await openHost({ name: 'Study PC', max_layers: 2, contribute: 'always' });
  await founder.call('add', { source: tinyLlama(), private: false });
  const { invite } = await founder.call('network_create', {});
  const peer = founder.host.network.status()!.address!;
  const { ui, page, call, shoot } = await start(
    ...['--first-start', 'false', '--peer', peer, '--contribute', 'always', '--max-layers', '4'],
  );
  await call('network_join', { invite });
  await call('add', { source: reciter(ANSWER), private: false });
  await ui.open('Chat');
  await shoot('empty-chat-with-model');
  await ui.say('Tell me about coaches.');
  await page.getByText('to first token').waitFor();
  await shoot('busy-chat');
  await ui.button('Show code').click();
  await shoot('busy-chat-api');
  await ui.answer('Close');
  await ui.button('Options of this chat').click();
  await shoot('busy-chat-options');
  await ui.answer('Close');
  await ui.open('Overview');
  for (let round = 0; round < 4; round++) await founder.greedy('tiny', [1, 2, 3], 200);
  await shoot('busy-overview');
  await ui.open('Network');
  await shoot('busy-network');
  await ui.open('Models');
  await page.getByRole('button', { name: /^reciter/ }).click();
  await shoot('busy-language-model');

  await founder.close();
  await ui.open('Network');
  await page.getByRole('alert').waitFor();
  await shoot('failing-network');
  await ui.open('Chat');
  await ui.say('And about horses?');
  await page.getByRole('alert').waitFor();
  await shoot('failing-chat');
  await ui.open('Overview');
  await page.getByRole('radio', { name: 'On a schedule' }).check();
  await ui.button('Add hours').click();
  await ui.button('Add hours').click();
  await shoot('busy-schedule', ui.card('When to lend'));
  await ui.button('Pause for an hour').click();
  await ui.button('Resume now').waitFor();
  await shoot('failing-overview', ui.heading('Overview'));
});

test('as a founder', async () => {
  const { ui, page, call, shoot } = await start(
    ...['--first-start', 'false', '--max-layers', '2', '--lend-models', 'approved'],
  );
  await ui.open('Network');
  await ui.button('Create a network').click();
  await shoot('empty-create');
  await ui.answer('Create');
  await ui.card('Peers').waitFor();
  const [{ invite }, { network }] = [await call('network_invite', {}), await call('status', {})];
  const [study, garage] = await Promise.all(
    ['Study PC', 'Garage PC'].map((name, index) =>
      openHost({ name, peer: [network!.address!], contribute: index === 0 ? 'never' : 'always' }),
    ),
  );
  for (const peer of [study, garage]) await peer.call('network_join', { invite });
  await study.call('add', { source: reciter(ANSWER), private: false });
  await ui.button('Use reciter').waitFor();
  await shoot('busy-members');
  await call('add', { source: tinyLlama(), private: false });
  await call('load', { model: 'tiny' });
  meddle(garage, ([{ tensors }]) => tensors[0].data.fill(60));
  await call('chat', { model: 'tiny', prompt: 'Hello', max_tokens: 4 });
  await page.getByText('Dropped', { exact: true }).waitFor();
  await shoot('failing-members', page.getByRole('alert'));
  await ui.button('Remove Garage PC').click();
  await shoot('busy-removal');
});

test('failing', async () => {
  const { ui, page, host, shoot } = await start();
  await ui.resultRow();
  const cut = fs.readFileSync(path.join(SAMPLE, 'combine.onnx')).subarray(0, 150);
  await ui.drop(path.join(folderWith({ 'cut.onnx': cut }), 'cut.onnx'));
  await page.getByRole('alert').waitFor();
  await shoot('failing-guide');
  await ui.button('Browse more models').click();
  await ui.heading('Models').waitFor();
  await shoot('failing-models');
  await ui.drop(path.join(SAMPLE, 'grey.onnx'), path.join(SAMPLE, 'across.onnx'));
  await page.getByLabel('The manifest').waitFor();
  await shoot('busy-proposal');
  for (const [screen, label, text] of [
    ['Memory', 'CPU limit as a size', 'plenty'],
    ['Settings', 'Away after', '0'],
  ] as const) {
    await ui.open(screen);
    await page.getByLabel(label).fill(text);
    await page.keyboard.press('Enter');
    await shoot(`failing-${screen.toLowerCase()}`, page.getByRole('alert'));
  }
  await ui.open('Network');
  await ui.button('Join a network').click();
  await page.keyboard.type('stagecoach://join/AbC\n');
  await shoot('failing-join', page.getByRole('alert'));
  await host.stop();
  await ui.heading('Stagecoach is not answering').waitFor();
  await shoot('failing-host');
});

test('with the starter model', async () => {
  // With more memory, the starter would be a model of gigabytes.
  const { ui, page, shoot } = await start('--stages', '3', '--memory', '1100m');
  await ui.resultRow();
  await ui.button('Get the starter model').click();
  await page.getByText(/ of [\d.]+ MiB/).waitFor();
  await shoot('starter-fetching');
  await page.getByRole('button', { name: /^Ask “/ }).click({ timeout: 600_000 });
  await page.getByText('to first token').waitFor({ timeout: 300_000 });
  await ui.expectText(page.locator('.answer')).toContain('Paris');
  await ui.say('Write a Python function that reverses a string.');
  await page.locator('.answer').nth(1).waitFor();
  await shoot('starter-answering');
  await page.getByText('to first token').nth(1).waitFor({ timeout: 600_000 });
  await shoot('starter-chat');
  for (const screen of ['Overview', 'Memory', 'Models']) {
    await ui.open(screen);
    await shoot(`starter-${screen.toLowerCase()}`);
  }
  await page
    .getByRole('button', { name: /^SmolLM2/ })
    .first()
    .click();
  await shoot('starter-model');
});
