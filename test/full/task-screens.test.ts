// Each task's form and the batches, on tiny models whose answers can be worked out by hand.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, expect, onTestFinished, test, vi, type TestContext } from 'vitest';
import { srtOf } from '../../src/shared/subtitles.ts';
import { orSkip } from '../support/available.ts';
import {
  addEncoder,
  expectedLines,
  linesOf,
  listOf,
  onRuns,
  sentences,
} from '../support/batches.ts';
import { launchChromium } from '../support/browser.ts';
import { ON_LOOPBACK } from '../support/cli.ts';
import { findElectron, openApp, openDisplay } from '../support/electron.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { bridgeOf } from '../support/journey.ts';
import { operate, type Ui } from '../support/page.ts';
import {
  colourClassifier,
  inFolder,
  plainPicture,
  quarterDetector,
  quarters,
} from '../support/pictures.ts';
import { entityModel, moodModel, rankingModel } from '../support/tiny-text-models.ts';
import { tinyWhisper, tuneFile } from '../support/tiny-whisper.ts';
import { PIPER, piperConfig } from '../support/voices.ts';

/** Chromium then has a microphone that beeps. */
const FAKE_MICROPHONE = '--use-fake-device-for-media-stream';

let browser: Awaited<ReturnType<typeof launchChromium>> | undefined;
afterAll(() => browser?.close());

/** A tab on a model's page. */
async function openTab(context: TestContext, { url, home }: TestHost, model: string) {
  browser ??= await orSkip(context, () => launchChromium(FAKE_MICROPHONE));
  const page = await browser.newPage({ permissions: ['microphone'] });
  onTestFinished(() => page.close());
  const ui = await operate(page);
  await page.goto(`${url}/#token=${home.identity().owner_token}`);
  await openModel(ui, model);
  return ui;
}

async function openModel(ui: Ui, name: string) {
  await ui.open('Models');
  await ui.card('On this PC').getByText(name, { exact: true }).click();
  await ui.heading(name).waitFor();
}

async function hostWith(models: Record<string, Parameters<typeof folderWith>[0]>) {
  const host = await openHost({ first_start: false, device: 'cpu' });
  for (const [name, files] of Object.entries(models))
    await host.call('add', { source: folderWith(files), name });
  return host;
}

const fileWith = (name: string, content: string | Uint8Array) =>
  path.join(folderWith({ [name]: content }), name);

const expectList = ({ page }: Ui, name: string) =>
  expect.poll(() => page.getByRole('list', { name }).getByRole('listitem').allTextContents());

async function saved({ page, button }: Ui, label: string) {
  const [download] = await Promise.all([page.waitForEvent('download'), button(label).click()]);
  const file = path.join(newFolder(), download.suggestedFilename());
  await download.saveAs(file);
  return file;
}

/** axe finds nothing, and nothing sticks out of a window 400 pixels wide. */
async function inspect({ page, audit }: Ui) {
  await audit();
  await page.setViewportSize({ width: 400, height: 720 });
  const excess = await page
    .getByRole('main')
    .evaluate((main) => main.scrollWidth - main.clientWidth);
  expect(excess).toBe(0);
  await page.setViewportSize({ width: 1280, height: 720 });
}

const photos = async () =>
  folderWith(
    {
      'a.png': await plainPicture('red').png().toBuffer(),
      'b.jpg': '%PDF-1.4',
      'more/c.webp': await plainPicture('blue').webp().toBuffer(),
    },
    'photos',
  );

test('texts are classified, marked and ranked, and what was typed outlasts a reload', async (context) => {
  const host = await hostWith({ moods: moodModel(), names: entityModel(), ranks: rankingModel() });
  const ui = await openTab(context, host, 'moods');
  const { page } = ui;
  const text = page.getByRole('textbox', { name: 'Text' });
  await text.fill('good good bad');
  await page.reload();
  await text.press('Control+Enter');
  await expectList(ui, 'Labels').toEqual(['glad 0.731', 'sad 0.269']);
  await inspect(ui);

  await openModel(ui, 'names');
  await text.fill('😀 <b> Ada in New York');
  await ui.button('Find entities').dblclick();
  await expect.poll(() => page.locator('mark').allTextContents()).toEqual(['Ada', 'New York']);
  expect(await page.getByLabel('The marked text').textContent()).toBe('😀 <b> Ada in New York');
  await inspect(ui);

  await openModel(ui, 'ranks');
  await page.getByRole('textbox', { name: 'Documents' }).fill('bad\n\ngood\nin');
  await page.getByLabel('Query').fill('in');
  await page.keyboard.press('Enter');
  await expectList(ui, 'Documents').toEqual(['good 0.881', 'in 0.500', 'bad 0.119']);

  await page.goBack();
  await ui.expectText(ui.card('On this PC')).toMatch(/moods\s+Classifies texts/);
  await page.goBack();
  await page.locator('mark').first().waitFor();
});

test('boxes lie on the upright picture, and a whole job is drawn with its steps', async (context) => {
  const stages = {
    find: { graph: 'find/model.onnx' },
    name: { graph: 'name/model.onnx', for_each: 'find', top_k: 1 },
  };
  const job = {
    ...inFolder('find', quarterDetector()),
    ...inFolder('name', colourClassifier()),
    'stagecoach.json': { version: 1, stages },
  };
  const ui = await openTab(context, await hostWith({ job }), 'job');
  const { page } = ui;
  await ui.drop(fileWith('letter.pdf', '%PDF-1.4'));
  await ui.expectText(page.getByRole('alert')).toContain('is a PDF document');

  // Turned to the right, it has blue at the upper left and red beside it.
  const turned = quarters().withMetadata({ orientation: 6 }).webp({ lossless: true });
  await ui.drop(fileWith('turned.webp', await turned.toBuffer()));
  await expectList(ui, 'Things found').toEqual([
    expect.stringMatching(/^1 right 0\.909red/),
    expect.stringMatching(/^2 left 0\.787blue/),
  ]);
  const picture = page.getByRole('img', { name: 'turned.webp' });
  const corner = await picture.evaluate((canvas: HTMLCanvasElement) => [
    ...canvas.getContext('2d')!.getImageData(0, 0, 1, 1).data,
  ]);
  expect(corner).toEqual([0, 0, 255, 255]);
  const { x, y, width, height } = (await picture.boundingBox())!;
  expect(height).toBe(2 * width);
  const half = { y, width: width / 2, height: height / 2 };
  expect(await Promise.all([0, 1].map((at) => page.locator('.box').nth(at).boundingBox()))).toEqual(
    [
      { ...half, x: x + width / 2 },
      { ...half, x },
    ],
  );
  await ui.expectText(ui.stage('name')).toMatch(/For each item of find\s+crop → resize/);
  await ui
    .expectText(ui.card('Stages'))
    .toMatch(/input\s+decode\s+resize.*boxes\s+labels\s+output/s);
  await inspect(ui);
});

test('a bare graph gets no invented shape, and takes pictures once its task is said', async (context) => {
  const host = await hostWith({ bare: { 'model.onnx': colourClassifier()['model.onnx'] } });
  const ui = await openTab(context, host, 'bare');
  const { page } = ui;
  const green = fileWith('green.png', await plainPicture('lime').png().toBuffer());
  await ui.button('Generate values instead').click();
  expect(await page.getByLabel('in the shape of').inputValue()).toBe('?, 3, ?, ?');
  await ui.drop(green);
  await ui.expectText(page.getByRole('alert')).toContain('bare has no task');
  await ui.button('Dismiss').click();

  await ui.button('Say its task').click();
  await page.getByLabel('What it does').selectOption('Classifies pictures');
  await page.getByLabel('The pixel values').selectOption('From 0 to 1');
  await page.getByLabel('Size of its pictures').fill('small');
  await ui.answer('Save');
  await ui.expectText(page.getByRole('alert')).toContain('can’t be "small"');
  await page.getByLabel('Size of its pictures').fill('8 × 8');
  const notepad = Buffer.from('\ufeffrot\r\ngrün\r\nblau\r\n', 'utf16le');
  await ui.choose('Read them from a file…', fileWith('labels.txt', notepad));
  await expect.poll(() => ui.dialog.locator('textarea').inputValue()).toBe('rot\ngrün\nblau');
  await ui.audit();
  await ui.answer('Save');
  await ui.choose('Choose a picture…', green);
  // Its output is called "logits", so it gets a softmax.
  await expectList(ui, 'Labels').toEqual(['grün 0.576', 'rot 0.212', 'blau 0.212']);
  await inspect(ui);

  await ui.button('Change its task').click();
  await ui.answer('Forget its task');
  await ui.button('Say its task').waitFor();
  expect(await host.call('models', {})).toMatchObject([{ name: 'bare', tasks: [] }]);
});

/** Records until the timer shows a second, and waits for the transcript. */
async function record(ui: Ui) {
  await ui.button('Record').dblclick();
  await ui.expectText(ui.page.getByRole('timer')).toMatch(/0:0[1-9]/);
  await ui.button('Stop recording').click();
  await ui.page.getByText('recording.webm').waitFor();
  await ui.page.getByText(/^Done in/).waitFor();
  const player = ui.page.locator('audio');
  await expect.poll(() => player.evaluate((audio: HTMLAudioElement) => audio.readyState)).toBe(4);
}

test('a sound is dropped or recorded, and its transcript saved', async (context) => {
  const host = await hostWith({ whisper: tinyWhisper() });
  const ui = await openTab(context, host, 'whisper');
  const { page } = ui;
  const asked = vi.spyOn(host.host.tasks, 'run');
  await page.getByLabel('Spoken language').selectOption('German');
  await page.getByLabel('Write it').selectOption('Translated into English');
  await ui.drop(fileWith('talk.wav', tuneFile(1)));
  const file = await saved(ui, 'Save as .srt');
  const parameters = { language: 'de', task: 'translate', return_timestamps: true };
  expect(asked.mock.calls[0][1].parameters).toEqual(parameters);
  const { results } = await asked.mock.results[0].value;
  expect([path.basename(file), fs.readFileSync(file, 'utf8')]).toEqual([
    'talk.srt',
    srtOf(results[0].chunks),
  ]);
  await inspect(ui);
  await record(ui);
});

test('a text is spoken with the chosen voice and speed, played and saved', async (context) => {
  const host = await hostWith({ voice: { 'v.onnx': PIPER, 'v.onnx.json': piperConfig() } });
  const ui = await openTab(context, host, 'voice');
  const { page } = ui;
  await page.getByRole('textbox', { name: 'Text' }).fill('Hello');
  await page.getByLabel('Voice').selectOption('bob');
  await page.getByLabel('Speed').selectOption('2×');
  await ui.button('Speak').click();
  const file = await saved(ui, 'Save as .wav');
  const request = { model: 'voice', inputs: ['Hello'], parameters: { voice: 'bob', speed: 2 } };
  const { results } = await host.call('task', request);
  expect(fs.readFileSync(file)).toEqual(Buffer.from(results[0].audio));
  const player = page.locator('audio');
  await expect.poll(() => player.evaluate((audio: HTMLAudioElement) => audio.ended)).toBe(true);
  await inspect(ui);
});

test('a batch asks before it is shared, shows in two tabs, and is cancelled, resumed and saved', async (context) => {
  const host = await hostWith({});
  await addEncoder(host);
  await openLender(host);
  const texts = sentences(300);
  const expected = await expectedLines(host, texts);
  let release = () => {};
  const released = new Promise<void>((resolve) => (release = resolve));
  onTestFinished(release);
  onRuns(host, () => released);
  const [ui, other] = [
    await openTab(context, host, 'encoder'),
    await openTab(context, host, 'encoder'),
  ];
  await ui.drop(listOf(texts.join('\r\n')));
  await ui.expectText(ui.page.getByRole('alert')).toContain('see the inputs');
  expect(await host.call('batches', {})).toEqual([]);
  await inspect(ui);
  const isUploaded = () =>
    fs
      .readdirSync(host.home.path('tmp'), { recursive: true })
      .some((file) => /list\.txt$/.test(file));
  expect(isUploaded()).toBe(true);
  await ui.button('Don’t start it').click();
  await expect.poll(isUploaded).toBe(false);
  await ui.drop(listOf(texts.join('\r\n')));
  await ui.button('Keep it on this PC').dblclick();
  await other.expectText(other.card('Batches')).toMatch(/On this PC only.*0 of 300 items/s);

  await ui.page.reload();
  await ui.button('Cancel').dblclick();
  release();
  await other.expectText(other.card('Batches')).toContain('Stopped after');
  await other.button('Resume').click();
  await ui.expectText(ui.card('Batches')).toMatch(/Done: 300 items.*CPU\s+This PC/s);
  expect(linesOf(await saved(ui, 'Save'))).toEqual(expected);
  await ui.button('Results').click();
  await ui.button('Next page').click();
  await ui.expectText(ui.dialog.getByRole('cell').first()).toBe(texts[50]);
  await inspect(ui);
  await other.button('Delete').click();
  await other.answer('Delete');
  await ui.dialog.waitFor({ state: 'detached' });
  expect(await host.call('batches', {})).toEqual([]);
});

async function expectPhotosDone(ui: Ui) {
  await ui.expectText(ui.card('Batches')).toMatch(/photos.*Done: 3 items\s+1 failed/s);
  await ui.button('1 failed').click();
  const cells = expect.poll(() => ui.dialog.getByRole('cell').allTextContents());
  await cells.toEqual(['b.jpg', expect.stringContaining('is a PDF document')]);
  await ui.page.getByRole('radio', { name: 'All' }).check();
  await ui.expectText(ui.dialog).toMatch(/a\.png\s+red 0\.787.*c\.webp\s+blue 0\.787/s);
  await ui.audit();
  await ui.answer('Close');
}

test("a folder dropped on a model's row is a batch, and a model dropped on its page is added", async (context) => {
  const ui = await openTab(context, await hostWith({ colours: colourClassifier() }), 'colours');
  await ui.open('Models');
  await ui.dropOn(ui.page.getByRole('button', { name: /^colours/ }), await photos());
  await expectPhotosDone(ui);
  await ui.drop(folderWith(moodModel(), 'moods'));
  await ui.heading('moods').waitFor();
});

test('the window reads a dropped folder in place, and has the microphone but no camera', async (context) => {
  const electron = await orSkip(context, findElectron);
  const display = await orSkip(context, openDisplay);
  onTestFinished(() => display.close());
  const home = newFolder();
  const flags = ['--home', home, ...ON_LOOPBACK, '--first-start', 'false'];
  const { page } = await openApp(electron, display.variables, [FAKE_MICROPHONE, ...flags]);
  const ui = await operate(page);
  await ui.heading('Overview').waitFor();
  const call = bridgeOf(home);
  await call('add', { source: folderWith(tinyWhisper()), name: 'whisper' });
  await ui.drop(folderWith(colourClassifier(), 'colours'));
  await ui.heading('colours').waitFor();
  const folder = await photos();
  await ui.drop(folder);
  await expectPhotosDone(ui);
  expect(linesOf((await call('batches', {}))[0].output)[0].input).toBe(path.join(folder, 'a.png'));
  await ui.drop(folderWith(moodModel(), 'moods'));
  await ui.heading('moods').waitFor();

  await openModel(ui, 'whisper');
  await record(ui);
  for (const audio of [false, true]) {
    const asking = page.evaluate(
      (audio) => navigator.mediaDevices.getUserMedia({ audio, video: true }),
      audio,
    );
    await expect(asking).rejects.toThrow('NotAllowedError');
  }
});
