import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { decodeNpy } from '../../src/main/models/tensor-files.ts';
import { numbersOf, valuesOf } from '../../src/shared/tensor-values.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium, openServed } from '../support/browser.ts';
import { ON_LOOPBACK } from '../support/cli.ts';
import { findElectron, openApp, openDisplay } from '../support/electron.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { nodes, scalar } from '../support/graph-text.ts';
import { onnx } from '../support/graphs.ts';
import { bridgeOf } from '../support/journey.ts';
import { operate, type Ui } from '../support/page.ts';

const FLAGS = [...ON_LOOPBACK, '--first-start', 'false'];
const FLOATS = '1234567, 0.1, -0, NaN, Infinity';
const INTEGERS = '9007199254740993, -9223372036854775808';
const COUNT = Array.from({ length: 2500 }, (_, index) => index);

/** Gives its inputs back, and counts. */
const echo = () =>
  onnx(
    { x: ['float32', ['n']], i: ['int64', ['m']] },
    { y: ['float32', ['n']], j: ['int64', ['m']], 'the/count': ['float32', [COUNT.length]] },
    nodes('y = Identity x \n j = Identity i \n the/count = Range zero end one'),
    [scalar('zero', 0), scalar('end', COUNT.length), scalar('one', 1)],
  );

/** Resolves to the path of the file that `click` has the page save. */
type Catch = (click: () => Promise<void>) => Promise<string>;

async function seeAndSave(ui: Ui, home: string, saved: Catch) {
  const { page } = ui;
  await ui.open('Models');
  const call = bridgeOf(home);
  await call('add', { source: folderWith({ 'echo.onnx': echo() }), name: 'echo' });
  await call('add_sample', {});
  await page.getByRole('button', { name: /^echo/ }).click();
  await page.getByLabel('Values of x').fill('[16777217]');
  await page.getByText('float32 can’t hold 16777217, so the graph gets 16777216.').waitFor();
  await page.getByLabel('Values of x').fill(`[${FLOATS}]`);
  await page.getByLabel('Values of i').fill(`[${INTEGERS}]`);
  await ui.button('Run').click();
  expect(await ui.output('y').innerText()).toBe(FLOATS);
  expect(await ui.output('j').innerText()).toBe(INTEGERS);
  const pages = [];
  for (let turn = 0; turn < 3; turn++) {
    pages.push(await ui.output('the/count').innerText());
    if (turn < 2) await ui.button('Next page').click();
  }
  expect(pages.join(', ')).toBe(COUNT.join(', '));
  await ui.audit();

  const save = (output: string, format: string) =>
    saved(() => page.getByLabel(`Output ${output}`).getByText(`Save as ${format}`).click());
  const tensorIn = (file: string) => decodeNpy('', fs.readFileSync(file));
  expect(numbersOf(tensorIn(await save('y', '.npy')))).toEqual([
    1234567,
    Math.fround(0.1),
    -0,
    NaN,
    Infinity,
  ]);
  expect([...valuesOf(tensorIn(await save('j', '.npy')))].join(', ')).toBe(INTEGERS);
  const csv = await save('the/count', '.csv');
  expect(path.basename(csv)).toBe('the_count.csv');
  expect(fs.readFileSync(csv, 'utf8')).toBe(`${COUNT.join('\r\n')}\r\n`);

  await ui.open('Models');
  await page.getByRole('button', { name: /^find-edges/ }).click();
  await ui.button('Run').click();
  const png = fs.readFileSync(await saved(() => ui.button('Save the result').click()));
  expect([png.readUInt32BE(16), png.readUInt32BE(20)]).toEqual([640, 480]);
  await page.getByText('The values of').click();
  const firstRows = (await page.locator('.output pre').innerText()).split('\n');
  expect(firstRows.map((row) => row.split(', ').length)).toEqual([640, 360]);
  await ui.audit();
}

test("a trial's values are exact, and all can be seen and saved, in a browser", async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const home = newFolder();
  const { ui, page } = await openServed(browser, home, FLAGS);
  await seeAndSave(ui, home, async (click) => {
    const [download] = await Promise.all([page.waitForEvent('download'), click()]);
    const file = path.join(newFolder(), download.suggestedFilename());
    await download.saveAs(file);
    return file;
  });
});

test('and in the window', async (context) => {
  const electron = await orSkip(context, findElectron);
  const display = await orSkip(context, openDisplay);
  onTestFinished(() => display.close());
  const home = newFolder();
  const { app, page } = await openApp(electron, display.variables, ['--home', home, ...FLAGS]);
  await seeAndSave(await operate(page), home, async (click) => {
    // This answers in place of the system's dialog.
    const done = app.evaluate(
      ({ BrowserWindow }, folder) =>
        new Promise<string>((resolve) => {
          const { session } = BrowserWindow.getAllWindows()[0]!.webContents;
          session.once('will-download', (_event, item) => {
            item.setSavePath(`${folder}/${item.getFilename()}`);
            item.once('done', () => resolve(item.getSavePath()));
          });
        }),
      newFolder(),
    );
    await click();
    return done;
  });
});
