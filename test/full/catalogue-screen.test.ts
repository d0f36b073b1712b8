import { expect, onTestFinished, test } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { openHost } from '../support/host.ts';
import { operate } from '../support/page.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

test('the mark "Added" stays with a model that is renamed', async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const { call, url, home } = await openHost({ first_start: false });
  const [own, other] = await call('catalogue', {});
  await call('add', { source: tinyLlama(), quantize: 'none', name: own.name });
  await call('rename', { model: own.name, name: 'mine' });
  await call('rename', { model: 'mine', name: other.name });

  const ui = await operate(await browser.newPage());
  await ui.page.goto(`${url}/#token=${home.identity().owner_token}`);
  await ui.open('Models');
  await ui.button(`Get ${other.name}`).waitFor();
  expect(await ui.button(`Get ${own.name}`).count()).toBe(0);
});
