import { expect, onTestFinished, test } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { openHost } from '../support/host.ts';
import { operate } from '../support/page.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

test("the Connect screen has each program's settings for the chosen model, and never the key", async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const { url, home, call } = await openHost({ first_start: false });
  const ui = await operate(await browser.newPage());
  const { page } = ui;
  await page.goto(`${url}/#token=${home.identity().owner_token}`);
  await ui.open('Connect');
  await ui.button('Add a model').waitFor();
  expect(await page.getByLabel('Address for OpenAI’s clients').inputValue()).toBe(`${url}/v1`);

  for (const name of ['first', 'say "hi"']) await call('add', { source: tinyLlama(), name });
  await call('config_set', { key: 'context', value: 100 });
  await page.getByLabel('Model', { exact: true }).selectOption('say "hi"');
  const text = page.locator('pre');
  await ui.expectText(text).toMatch(/^model = "say \\"hi\\"".*window = 100\n/s);
  await ui.expectText(page.getByRole('status')).toMatch(/Codex needs a context of 32,768/);
  await ui.audit();

  await page.getByLabel('Program', { exact: true }).selectOption('Claude Code');
  await call('config_set', { key: 'api_key', value: 'top-secret' });
  await ui.expectText(text).toContain('YOUR_API_KEY');
  expect(JSON.parse(await text.innerText()).env).toMatchObject({
    ANTHROPIC_BASE_URL: url,
    ANTHROPIC_MODEL: 'say "hi"',
  });
  expect(await page.content()).not.toContain('top-secret');
  await page.getByLabel('Program', { exact: true }).selectOption('Continue');
  await page.getByText('has not been run with Continue').waitFor();
  expect(await ui.cutOff()).toEqual([]);
});
