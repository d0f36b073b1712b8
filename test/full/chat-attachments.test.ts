// Pictures in the window's chat, and from the command line.
import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { failure, json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { operate } from '../support/page.ts';
import { askAbout, pictureOf, tinySeer } from '../support/picture-chats.ts';
import { plainPicture, quarters } from '../support/pictures.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

const RED = await plainPicture('red').png().toBuffer();
const FOLDER = folderWith({
  'red.png': RED,
  'quarters.jpg': await quarters().jpeg().toBuffer(),
  'broken.png': 'No picture',
});
const file = (name: string) => path.join(FOLDER, name);

test('pictures are attached in three ways, removed, kept with their chat, and deleted with it', async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const host = await openHost({ first_start: false });
  await host.call('add', { source: tinySeer() });
  // Random weights would talk on and on.
  const { generator } = host.host;
  const answer = generator.answer.bind(generator);
  vi.spyOn(generator, 'answer').mockImplementation((request, listener) =>
    answer({ ...request, max_tokens: 8 }, listener),
  );
  const ui = await operate(await browser.newPage());
  const { page } = ui;
  await page.goto(`${host.url}/#token=${host.home.identity().owner_token}`);
  await ui.open('Chat');
  const expectShown = (list: string) =>
    expect.poll(
      () =>
        page
          .getByRole('list', { name: list })
          .locator('img')
          .evaluateAll((found: HTMLImageElement[]) =>
            found.map((one) => one.naturalWidth && one.alt),
          ),
      { timeout: 60_000 },
    );

  await ui.choose('Attach pictures', file('red.png'));
  await ui.drop(file('quarters.jpg'));
  await page.getByLabel('Message').evaluate(
    (field, bytes) => {
      const clipboardData = new DataTransfer();
      clipboardData.items.add(
        new File([Uint8Array.from(bytes)], 'image.png', { type: 'image/png' }),
      );
      field.dispatchEvent(new ClipboardEvent('paste', { clipboardData, bubbles: true }));
    },
    [...RED],
  );
  await expectShown('Attached pictures').toEqual(['red.png', 'quarters.jpg', 'image.png']);
  await ui.audit();
  await ui.button('Remove image.png').click();
  await page.getByLabel('Message').fill('What are these?');
  await ui.button('Send').dblclick();
  await ui.button('Ask again').waitFor();
  await expectShown('Attached pictures').toEqual([]);

  await page.reload();
  await ui.button('Ask again').click();
  await expectShown('Pictures of this question').toEqual(['red.png', 'quarters.jpg']);
  await ui.button('Ask again').waitFor();
  await ui.button('quarters.jpg').click();
  await ui.dialog.getByRole('img').waitFor();
  await ui.audit();
  await page.keyboard.press('Escape');

  await ui.choose('Attach pictures', file('broken.png'));
  await ui.say('And this?');
  await ui.expectText(page.locator('.turns')).toContain('not a JPEG, PNG or WebP');
  await ui.say('Then without it');
  await ui.expectText(page.locator('.turns')).toMatch(/Then without it[^]*8 tokens/);

  await ui.button('Delete').click();
  await ui.answer('Delete');
  await expect.poll(() => fs.readdirSync(host.home.path('conversations'))).toEqual([]);
});

test('the chat command attaches pictures by a flag and by a line', async () => {
  const home = newFolder();
  await json(home, 'add', tinySeer());
  const chat = ['chat', 'tiny', '--temperature', '0', '--max-tokens', '4'];
  const flagged = await json(home, ...chat, 'What?', '--image', file('red.png'));
  const input = `/image "${file('red.png')}"\nWhat?\n`;
  const { stdout } = await stagecoach(home, [...chat, '--json'], { input });
  expect(JSON.parse(stdout)).toMatchObject([{ output_ids: flagged.output_ids }]);
  expect((await failure(home, ...chat, 'What?', '--image', file('none.png'))).message).toMatch(
    /none\.png/,
  );
});

test('a model on an NPU moves to the CPU for a picture, unless the owner has named the NPU', async (context) => {
  const npu = await orSkip(context, () => virtualNpu());
  const host = await openHost({ provider_library: [npu.library], context: 64, parallel: 1 });
  const { call, status } = host;
  await call('add', { source: tinySeer(), quantize: 'none' });
  const ask = () => askAbout(host, [[pictureOf(RED), 'What?']], { max_tokens: 2 });
  const device = async () => (await status()).stages.find(({ layers }) => layers)?.device;
  // With no room on the CPU, the NPU wins whatever its speed.
  await call('config_set', { key: 'cpu_memory', value: 0 });
  await call('load', { model: 'tiny' });
  await call('config_set', { key: 'cpu_memory', value: null });
  expect(await device()).toBe('npu');
  expect(await ask()).toMatchObject({ status: 200 });
  expect(await device()).toBe('cpu');
  await call('config_set', { key: 'device', value: 'npu' });
  expect(await ask()).toMatchObject({ status: 503, error: { code: 'no_runnable_device' } });
});
