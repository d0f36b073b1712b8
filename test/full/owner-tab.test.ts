import { once } from 'node:events';
import http from 'node:http';
import path from 'node:path';
import { text } from 'node:stream/consumers';
import { expect, onTestFinished, test } from 'vitest';
import { Home } from '../../src/main/home/home.ts';
import { ownerClient } from '../../src/shared/http-bridge.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium, openServed } from '../support/browser.ts';
import { serve } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense } from '../support/graphs.ts';
import { nextCall } from '../support/overhear.ts';

test("a tab works beside an API key, tells of a frozen host, and gives a stopped one's port nothing", async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const home = newFolder();
  const flags = ['--first-start', 'false', '--api-key', 'sesame'];
  const { host, page, ui } = await openServed(browser, home, flags);
  const token = new Home(home).identity().owner_token;
  const sent: string[] = [];
  page.on('request', (request) =>
    sent.push(JSON.stringify(request.headers()) + request.postData()),
  );
  await ui.heading('Overview').waitFor();
  // As for a page that is served over plain HTTP beyond loopback.
  await page.addInitScript('delete Crypto.prototype.subtle; delete Crypto.prototype.randomUUID');
  await page.reload();
  await ui.heading('Overview').waitFor();
  const added = nextCall(page, home, 'add');
  await ui.drop(path.join(folderWith({ 'dense.onnx': dense() }), 'dense.onnx'));
  expect(await added).toMatchObject({ source: expect.stringMatching(/^upload:/) });
  const models = () => ownerClient(host.url, token).call('models', {});
  await expect.poll(models, { timeout: 60_000 }).toMatchObject([{ name: 'dense' }]);

  if (process.platform !== 'win32') {
    process.kill(host.pid, 'SIGSTOP');
    await page
      .getByText('has given no sign of life')
      .first()
      .waitFor()
      .finally(() => process.kill(host.pid, 'SIGCONT'));
    await page.getByText('has given no sign of life').first().waitFor({ state: 'hidden' });
  }

  await host.stop();
  const routes = new Set<string>();
  const stranger = http.createServer(async (request, response) => {
    routes.add(request.url!);
    sent.push(JSON.stringify(request.headers) + (await text(request)));
    response
      .writeHead(request.url === '/' ? 200 : 401, { 'content-type': 'text/html' })
      .end('Mine');
  });
  const { port } = new URL(host.url);
  await once(stranger.listen(Number(port), '127.0.0.1'), 'listening');
  onTestFinished(() => void stranger.close());
  await page.getByText('has not proved').first().waitFor();
  expect([...routes]).toEqual(['/owner/hello']);
  expect(sent.join()).not.toContain(token);

  // The stranger's own page can read what the tab has stored.
  await page.reload();
  const [stored, ...others] = await page.evaluate(() =>
    Object.values({ ...sessionStorage, ...localStorage }).filter((value) =>
      /[\da-f]{64}/.test(value),
    ),
  );
  expect([stored === token, others]).toEqual([false, []]);
  const { url } = await serve(home);
  const thief = ownerClient(url, { key: () => Buffer.from(stored, 'hex') });
  await expect(thief.call('models', {})).rejects.toMatchObject({ code: 'unauthorized' });
});
