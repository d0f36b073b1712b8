import fs from 'node:fs';
import path from 'node:path';
import { zipSync } from 'fflate';
import { expect, onTestFinished, test, type TestContext } from 'vitest';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium, openServed } from '../support/browser.ts';
import { ON_LOOPBACK } from '../support/cli.ts';
import { findElectron, openApp, openDisplay } from '../support/electron.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense, externalTensor, randomTensor, WEIGHT } from '../support/graphs.ts';
import { bridgeOf } from '../support/journey.ts';
import { operate } from '../support/page.ts';
import { tinyAdapter } from '../support/tiny-adapter.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { ggufFile, splitGguf, tinyGgufContents, withUnreadType } from '../support/tiny-gguf.ts';

const FLAGS = [...ON_LOOPBACK, '--first-start', 'false'];

const graph = (seed: number) => dense(inlineTensor(randomTensor('w', [64, 64], seed)));
const filesIn = (folder: string) => fs.readdirSync(folder).map((name) => path.join(folder, name));

async function inBrowser(context: TestContext, home: string) {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  return (await openServed(browser, home, FLAGS)).ui;
}

async function inApp(context: TestContext, home: string) {
  const electron = await orSkip(context, findElectron);
  const display = await orSkip(context, openDisplay);
  onTestFinished(() => display.close());
  const flags = ['--home', home, '--port', '0', ...FLAGS];
  return operate((await openApp(electron, display.variables, flags)).page);
}

test.for([
  ['a browser', inBrowser],
  ['the app', inApp],
] as const)(
  'in %s, each dropped model is added, with its own name and sharing',
  async ([, open], context) => {
    const home = newFolder();
    const ui = await open(context, home);
    const { page } = ui;
    const expectSharing = () =>
      expect.poll(
        async () => {
          const models = await bridgeOf(home)('models', {});
          return Object.fromEntries(models.map((model) => [model.name, model.private]));
        },
        { timeout: 60_000 },
      );

    const loose = folderWith({
      'one.zip': zipSync({ 'model.onnx': graph(11) }),
      'two.zip': zipSync({ 'model.onnx': graph(12) }),
      'split.onnx': dense(externalTensor(WEIGHT, 'split.weights')),
      'split.weights': WEIGHT.data,
    });
    const twins = [13, 14].map((seed) => folderWith({ 'model.onnx': graph(seed) }, 'twin'));
    await ui.drop(...filesIn(loose), twins[0], folderWith({ 'model.onnx': graph(10) }, 'single'));
    await ui.drop(twins[1]);
    const first = { one: true, two: true, split: true, single: true, twin: true, 'twin-2': true };
    await expectSharing().toEqual(first);
    await ui.expectText(ui.card('twin-2 was added')).toContain('Another model is called "twin"');
    await ui.audit();

    // Two sources wait for an answer, and only one of them is to be shared.
    const several = Object.fromEntries(
      ['left', 'mid', 'right'].flatMap((name, index) => [
        [`${name}/model.onnx`, graph(15 + index)],
        [`${name}/config.json`, {}],
      ]),
    );
    const pair = folderWith({ 'up.onnx': graph(18), 'down.onnx': graph(19) });
    await ui.drop(folderWith(several, 'all'), ...filesIn(pair));
    const choice = ui.card('all: choose what to add');
    await choice.getByRole('radio', { name: 'Shared' }).check();
    for (const name of ['left', 'right']) await choice.getByRole('checkbox', { name }).check();
    await ui.button('Add each alone').waitFor();
    await ui.audit();
    await ui.button('Add').dblclick();
    await ui.button('Add each alone').click();
    await expectSharing().toEqual({ ...first, left: false, right: false, up: true, down: true });
    await expect.poll(() => fs.readdirSync(path.join(home, 'tmp'))).toEqual([]);

    await page.getByRole('region', { name: /^Adding/ }).waitFor({ state: 'detached' });
    await ui.drop(twins[0]);
    await page.getByRole('region', { name: /^twin.* was here already/ }).waitFor();
    await ui.button('Rename').click();
    await page.getByLabel('Name', { exact: true }).fill('left');
    await ui.answer('Rename');
    await ui.expectText(ui.dialog.getByRole('alert')).toContain('"left" is in use');
    await ui.audit();
    await page.getByLabel('Name', { exact: true }).fill('first twin');
    await page.keyboard.press('Enter');
    await ui.heading('first twin').waitFor();
    await ui.dialog.waitFor({ state: 'detached' });
  },
);

test.for([
  ['a browser', inBrowser],
  ['the app', inApp],
] as const)(
  'in %s, dropped GGUF files are added, or refused with their cause',
  async ([, open], context) => {
    const home = newFolder();
    const ui = await open(context, home);
    const tiny = tinyGgufContents({ config: { num_hidden_layers: 1 }, isQuantized: true });
    const files = {
      ...splitGguf(tiny, 'Tiny-Q8_0', 2),
      'Tiny-NVFP4.gguf': ggufFile(tiny, {}, withUnreadType(tiny)),
      'mmproj-F16.gguf': ggufFile(tiny, { 'general.architecture': 'clip' }),
    };
    await ui.drop(...filesIn(folderWith(files)));
    await ui.expectText(ui.card('Tiny-Q8_0 was added')).toContain('left out: mmproj-F16.gguf');
    await ui.page.getByText(/is NVFP4; Stagecoach reads/).waitFor();
    await ui.audit();
    expect(await bridgeOf(home)('models', {})).toMatchObject([
      { name: 'Tiny-Q8_0', private: true },
    ]);
    await expect.poll(() => fs.readdirSync(path.join(home, 'tmp'))).toEqual([]);
  },
);

test('in a browser, one upload gives a base and then its adapter', async (context) => {
  const home = newFolder();
  const ui = await inBrowser(context, home);
  await ui.drop(folderWith({ ...tinyCheckpoint(), ...tinyAdapter() }, 'tiny'));
  await ui.page.getByRole('radio', { name: 'The model, and on it the adapter' }).check();
  await ui.button('Add').dblclick();
  await ui.heading('tiny-adapter').waitFor();
  expect(await bridgeOf(home)('models', {})).toMatchObject([
    { name: 'tiny', private: true },
    { name: 'tiny-adapter', private: true, base: { name: 'tiny' } },
  ]);
  await expect.poll(() => fs.readdirSync(path.join(home, 'tmp'))).toEqual([]);
});
