import fs from 'node:fs';
import path from 'node:path';
import { chromium } from 'playwright-core';
import { expect, onTestFinished, test, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { json, serve } from '../support/cli.ts';
import { CHROMIUM_FLAGS } from '../support/electron.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { operate, ranOnCpu } from '../support/page.ts';

async function start(context: TestContext) {
  const executablePath = process.env.CHROME_BIN ?? '/usr/bin/chromium';
  const browser = await orSkip(context, () =>
    chromium.launch({ executablePath, args: CHROMIUM_FLAGS }),
  );
  onTestFinished(() => browser.close());
  const home = newFolder();
  await json(home, 'add', path.join(SAMPLE, 'down.onnx'));
  const host = await serve(home);
  await expect.poll(host.log).toContain('#token=');
  const address = /UI: (\S+)/.exec(host.log())![1]!;
  const page = await browser.newPage();
  return { home, host, address, page, ui: await operate(page) };
}

test("the page needs the owner's token, hides it, and outlasts a restart of the host", async (context) => {
  const { home, host, address, page, ui } = await start(context);
  await page.goto(host.url);
  await ui.heading('This page needs the owner’s token').waitFor();
  await ui.photograph('no-token');
  await page.goto(`${host.url}/#token=wrong`);
  await ui.heading('This token is not the owner’s').waitFor();
  await page.goto(address);
  await ui.heading('On this PC').waitFor();
  expect(page.url()).toBe(`${host.url}/`);
  await page.reload();
  await ui.heading('On this PC').waitFor();

  await host.stop();
  await ui.heading('Stagecoach is not answering').waitFor();
  await ui.photograph('host-gone');
  await serve(home, '--port', new URL(host.url).port);
  await ui.heading('On this PC').waitFor();
});

test('dropped folders and chosen files are sent to the host, and run', async (context) => {
  const { home, address, page, ui } = await start(context);
  const graph = fs.readFileSync(path.join(SAMPLE, 'across.onnx'));
  await page.goto(address);
  await page.getByLabel('Keep it private').check();
  const edges = [
    { from: 'input.x', to: 'only.grey' },
    { from: 'only.slope', to: 'output.y' },
  ];
  const stages = { only: { graph: 'graphs #1/across.onnx' } };
  await ui.drop(
    folderWith({
      'graphs #1/across.onnx': graph,
      'stagecoach.json': { version: 1, name: 'nested', stages, edges },
    }),
  );
  await ui.button('Generate values instead').click();
  await page.getByLabel('in the shape of x').fill('1, 1, 1, 3');
  await ui.button('Run').click();
  // The filter, on 0.1, 0.2, 0.3.
  expect(await page.getByLabel('First values of y').innerText()).toBe('0.4, 0.4, -0.4');
  await ui.expectRows('Stages').toEqual([ranOnCpu('only')]);
  await ui.photograph('generated');
  expect(await json(home, 'models')).toContainEqual(
    expect.objectContaining({ name: 'nested', private: true }),
  );

  await ui.open('Models');
  await ui.choose('Choose a folder…', SAMPLE);
  expect(await ui.resultRow()).toHaveLength(640);
  await ui.choose('Choose a picture…', path.join(SAMPLE, '../icon.png'));
  await expect.poll(ui.resultRow, { timeout: 30_000 }).toHaveLength(512);
});
