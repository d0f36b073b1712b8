import fs from 'node:fs';
import type { Browser } from 'playwright-core';
import { afterAll, expect, onTestFinished, test, vi, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { MARKERS, TEMPLATES } from '../support/chat-formats.ts';
import { blockChats, hangAfter } from '../support/chats.ts';
import { openHost } from '../support/host.ts';
import { operate, type Ui } from '../support/page.ts';
import { reciter } from '../support/reciter.ts';

const ANSWER = '2*3*4 in C:\\Users\\_me\\*.txt or __init__';

let browser: Browser | undefined;
afterAll(() => browser?.close());

/** A host with a model, and how to open tabs of one browser on its Chat screen. */
async function start(context: TestContext) {
  browser ??= await orSkip(context, launchChromium);
  const host = await openHost({ first_start: false });
  await host.call('add', { source: reciter([ANSWER]) });
  const tabs = await browser.newContext();
  onTestFinished(() => tabs.close());
  const newTab = async (chat?: string) => {
    const ui = await operate(await tabs.newPage());
    await ui.page.goto(`${host.url}/#token=${host.home.identity().owner_token}`);
    await ui.open('Chat');
    if (chat) await ui.page.getByTitle(chat).click();
    return ui;
  };
  return { host, newTab };
}

const expectTexts = ({ page }: Ui, selector: string) =>
  expect.poll(() => page.locator(selector).allInnerTexts(), { timeout: 60_000 });

test('tabs of one chat follow each other, lose no turn, and bring no deleted chat back', async (context) => {
  const { host, newTab } = await start(context);
  const first = await newTab();
  await first.say('One');
  const second = await newTab('One');
  await first.say('Two');
  await expectTexts(second, '.answer').toEqual([ANSWER, ANSWER]);
  await second.say('Three');
  for (const tab of [first, second])
    await expectTexts(tab, '.question').toEqual(['One', 'Two', 'Three']);

  // Two dialogs are open at once, and each changes one field.
  for (const tab of [first, second]) await tab.button('Options of this chat').click();
  await first.page.getByLabel('Title').fill('Counting');
  await first.page.getByLabel('System prompt').fill('Count.');
  await first.answer('Save');
  await second.page.getByTitle('Counting').waitFor();
  await second.page.getByLabel('Temperature').fill('0');
  await second.answer('Save');
  const [{ id }] = await host.call('conversations', {});
  await expect
    .poll(() => host.call('conversation_open', { id }))
    .toMatchObject({ title: 'Counting', options: { system: 'Count.', temperature: 0 } });

  await second.page.getByLabel('Message').fill('Four');
  await first.button('Delete').click();
  await first.answer('Delete');
  await second.expectText(second.page.getByRole('alert')).toContain('That chat was deleted.');
  await second.button('Send').click();
  await expectTexts(first, '.history .clipped').toEqual(['Four']);
  await expectTexts(second, '.question').toEqual(['Four']);
});

test('an answer outlives its tab, and every answer to a question can be paged through', async (context) => {
  const { host, newTab } = await start(context);
  const first = await newTab();
  await first.say('Hello');
  await first.page.getByText('to first token').waitFor();
  const give = hangAfter(host, 'So');
  await first.button('Ask again').dblclick();
  await expectTexts(first, '.answer').toEqual(['So']);
  await first.page.reload();
  give(' far');
  await first.open('Chat');
  await expectTexts(first, '.question, .answer').toEqual(['Hello', 'So far']);
  await first.page.close();
  give(', so good');

  const ui = await newTab('Hello');
  await expectTexts(ui, '.answer').toEqual(['So far, so good']);
  await ui.button('Stop').click();
  await ui.page.getByText('Stopped').waitFor();
  vi.spyOn(host.host.generator, 'answer').mockRejectedValueOnce(new Error('A wheel came off'));
  await ui.button('Ask again').click();
  await ui.expectText(ui.page.getByRole('article')).toMatch(/A wheel came off.*3 of 3/s);
  await ui.button('Previous answer').click();
  await expectTexts(ui, '.answer, .pager').toEqual(['So far, so good', '2 of 3']);
  await ui.page.keyboard.press('Enter');
  await expectTexts(ui, '.answer, .pager').toEqual([ANSWER, '1 of 3']);
  await ui.audit();
});

test('a chat that is not saved says so until it is, and a refused question stays typed', async (context) => {
  const { host, newTab } = await start(context);
  const ui = await newTab();
  await ui.say('One');
  await ui.page.getByText('to first token').waitFor();
  const unblock = blockChats(host);
  await ui.say('Two');
  await expectTexts(ui, '.answer').toEqual([ANSWER, ANSWER]);
  await ui.page.reload();
  await ui.open('Chat');
  const alert = ui.page.getByRole('alert');
  await ui.expectText(alert).toMatch(/A chat is not saved yet, because .* is not a folder/);
  await ui.audit();
  unblock();
  await alert.waitFor({ state: 'detached' });
  const [{ id }] = await host.call('conversations', {});
  const file = host.home.path('conversations', `${id}.json`);
  expect(JSON.parse(fs.readFileSync(file, 'utf8')).turns).toHaveLength(2);

  fs.truncateSync(file, 40);
  await ui.say('Three');
  await ui.expectText(alert).toContain('is not valid JSON');
  await expect.poll(() => ui.page.getByLabel('Message').inputValue()).toBe('Three');
});

test("a chat's options have the reasoning efforts of its model, and outlast a reload and another model", async (context) => {
  const { host, newTab } = await start(context);
  const thoughts = [
    '<|channel|>',
    'analysis',
    '<|message|>',
    'Let me see.',
    '<|end|>',
    '<|start|>',
  ];
  const final = ['assistant', '<|channel|>', 'final', '<|message|>', 'Yes.', '<|return|>'];
  const sources = {
    levels: reciter([...thoughts, ...final], TEMPLATES.harmony, MARKERS),
    switch: reciter(
      ['<|channel>', 'thought\nHm.', '<channel|>', 'No.'],
      TEMPLATES.delimited,
      MARKERS,
    ),
  };
  for (const [name, source] of Object.entries(sources))
    await host.call('add', { source, name, quantize: 'none' });
  const answer = vi.spyOn(host.host.generator, 'answer');
  const ui = await newTab();
  const { page } = ui;
  const effort = ui.dialog.getByRole('combobox');
  const openOptions = async (model: string) => {
    await page.getByLabel('Model', { exact: true }).selectOption(model);
    await ui.button('Options of this chat').click();
  };
  await openOptions('levels');
  await expectTexts(ui, 'dialog option').toEqual(['The model’s own', 'Low', 'Medium', 'High']);
  await effort.selectOption('High');
  await ui.audit();
  await ui.answer('Save');
  await ui.say('One');
  await expectTexts(ui, '.answer').toEqual(['Yes.']);
  await page.getByText('Thoughts').click();
  await page.getByText('Let me see.').waitFor();

  await page.reload();
  await ui.open('Chat');
  await openOptions('switch');
  await expectTexts(ui, 'dialog option:checked').toEqual(['On']);
  await effort.selectOption('Off');
  await ui.answer('Save');
  await ui.say('Two');
  await expectTexts(ui, '.answer').toEqual(['Yes.', 'No.']);

  await openOptions('reciter');
  await ui.answer('Save');
  await ui.say('Three');
  await expectTexts(ui, '.answer').toEqual(['Yes.', 'No.', ANSWER]);
  const efforts = answer.mock.calls.map(([request]) => request.reasoning_effort);
  expect(efforts).toEqual(['high', 'none', undefined]);
});
