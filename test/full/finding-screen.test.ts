import { once } from 'node:events';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import path from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { newFolder } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { pullIntoOllama, write } from '../support/other-stores.ts';
import { operate } from '../support/page.ts';
import { ggufFile, tinyGgufContents } from '../support/tiny-gguf.ts';

test("a newcomer adds another app's model with a click, and searches the catalogue", async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const silentHub = http.createServer().listen(0, '127.0.0.1');
  await once(silentHub, 'listening');
  onTestFinished(() => void silentHub.close());
  const user = newFolder();
  const ollama = path.join(user, 'ollama');
  const variables = {
    ...{ HOME: user, USERPROFILE: user, OLLAMA_MODELS: ollama, HF_HUB_CACHE: user },
    HF_ENDPOINT: `http://127.0.0.1:${(silentHub.address() as AddressInfo).port}`,
    HF_HUB_DOWNLOAD_TIMEOUT: '3600',
  };
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value);
  onTestFinished(() => void vi.unstubAllEnvs());
  const tiny = tinyGgufContents({ config: { num_hidden_layers: 1 } });
  pullIntoOllama(ollama, 'tiny/latest', { model: ggufFile(tiny) });
  pullIntoOllama(ollama, 'other/latest', {
    model: ggufFile(tiny, { 'general.architecture': 'mamba' }),
  });

  const { call, url, home } = await openHost({ memory: '3GiB' });
  const ui = await operate(await browser.newPage());
  const { page } = ui;
  const row = (name: string) => page.getByRole('listitem', { name, exact: true });
  await page.goto(`${url}/#token=${home.identity().owner_token}`);
  await ui.expectText(ui.card('A model')).toMatch(/Qwen3.5 2B is the best.*1 model in Ollama/s);
  await ui.button('Choose from those').click();

  await page.getByText('1 model that can’t be added').click();
  expect(await row('other:latest').innerText()).toContain('mamba');
  expect(await row('other:latest').getByRole('button').count()).toBe(0);
  // The second click of a double click would land on Stop.
  await ui.button('Add tiny:latest from Ollama').dblclick();
  await ui.heading('tiny:latest').waitFor();
  await call('rename', { model: 'tiny:latest', name: 'mine' });
  await ui.open('Models');
  await ui.button('Added: open mine').waitFor();
  await call('remove', { model: 'mine' });
  await ui.button('Add tiny:latest from Ollama').waitFor();
  write(user, { '.lmstudio/models/acme/New-GGUF/New-F32.gguf': ggufFile(tiny) });
  await ui.button('Look again').click();
  await ui.button('Add New-F32 from LM Studio').waitFor();

  await ui
    .expectText(row('Qwen3.5 2B'))
    .toMatch(/Best for this PC.*Untried.*Fits this PC.*tokens\/s/s);
  expect(await row('gpt-oss 120B').isVisible()).toBe(false);
  await page.getByLabel('Search the chat models').fill('GPT oss 120');
  await ui
    .expectText(ui.card('Chat models on Hugging Face').getByRole('listitem'))
    .toMatch(/^gpt-oss 120B.*Needs more memory/s);
  await page.getByLabel('Search the chat models').fill('smollm2');
  expect(await row('SmolLM2 360M').innerText()).not.toContain('Untried');
  const asked = once(silentHub, 'request');
  await ui.button('Get SmolLM2 360M').click();
  const [request] = await asked;
  expect(request.url).toContain('HuggingFaceTB/SmolLM2-360M-Instruct');
  await ui.button('Stop adding SmolLM2 360M').click();
  await expect.poll(() => request.socket.destroyed, { timeout: 30_000 }).toBe(true);
  await ui.button('Get SmolLM2 360M').waitFor();

  await page.getByLabel('Search the chat models').fill('');
  await page.setViewportSize({ width: 400, height: 720 });
  expect(await ui.cutOff()).toEqual([]);
  await ui.audit();
});
