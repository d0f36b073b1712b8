import { afterAll, expect, test, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { startHost } from '../support/host.ts';
import { answer, meddle } from '../support/network.ts';
import { operate, type Ui } from '../support/page.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const host = await startHost({ first_start: false, speculation: false, context: 128 });
const { call } = host;
await call('add', { source: tinyLlama(), quantize: 'none' });
let launched: ReturnType<typeof launchChromium> | undefined;
afterAll(async () => {
  await launched?.then((browser) => browser.close()).catch(() => {});
  await host.close();
});

async function open(context: TestContext, screen: string) {
  const browser = await orSkip(context, () => (launched ??= launchChromium()));
  const ui = await operate(await browser.newPage());
  context.onTestFinished(() => ui.page.close());
  await ui.page.goto(`${host.url}/#token=${host.home.identity().owner_token}`);
  await ui.open(screen);
  return ui;
}

const row = ({ page }: Ui, key: string) => page.locator(`[data-setting=${key}]`);
async function enter(ui: Ui, key: string, text: string) {
  await row(ui, key).locator('input').fill(text);
  await ui.page.keyboard.press('Enter');
}
const settings = async () => (await host.status()).settings;

test('a value on which the next start would fail is refused in its field', async (context) => {
  const ui = await open(context, 'Settings');
  for (const [key, text, reason] of [
    ['host', '127.0.0.1:8080', 'an address and a port'],
    ['host', '0.0.0.0', 'needs an API key'],
    ['shard', 'other:0-1', 'no model "other"'],
  ]) {
    await enter(ui, key, text);
    await ui.expectText(row(ui, key).getByRole('alert')).toContain(reason);
    expect(await row(ui, key).locator('input').inputValue()).toBe(text);
    const box = (await row(ui, key).getByRole('alert').boundingBox())!;
    expect(Math.floor(box.y + box.height)).toBeLessThanOrEqual(ui.page.viewportSize()!.height);
  }
  expect(await settings()).toMatchObject({ host: '127.0.0.1', shard: null });
  await ui.audit();
  await ui.page.keyboard.press('Escape');
  await row(ui, 'shard').getByRole('alert').waitFor({ state: 'detached' });

  // The refusal asked for a key. With one, Enter in the field tries again.
  await enter(ui, 'api_key', 'secret');
  await ui.button('Reset API key').waitFor();
  await row(ui, 'host').locator('input').press('Enter');
  await ui.expectText(row(ui, 'host')).toContain('when Stagecoach starts again');
  await ui.button('Reset Address').click();
  await row(ui, 'host').getByRole('status').waitFor({ state: 'detached' });
});

test('a setting that is changed during an answer shows as waiting until it is applied', async (context) => {
  const ui = await open(context, 'Settings');
  await call('load', { model: 'tiny' });
  let goOn!: () => void;
  const held = new Promise<void>((resolve) => (goOn = resolve));
  const reached = new Promise<void>((resolve) => meddle(host, () => (resolve(), held)));
  const running = answer(host);
  await reached;
  await enter(ui, 'context', '256');
  await ui.page.getByRole('radio', { name: 'When faster' }).check();
  await ui.page.reload();
  await ui.open('Settings');
  for (const key of ['context', 'offload']) await ui.expectText(row(ui, key)).toContain('Waiting:');
  goOn();
  await running;
  await ui.expectText(ui.page.getByRole('main')).not.toContain('Waiting:');
  expect(await settings()).toMatchObject({ context: 256, offload: 'when-faster' });
});

test('the self-test blames no device while a kept model fills the memory limit', async (context) => {
  await call('config_set', { key: 'stages', value: 2 });
  await call('load', { model: 'tiny', keep: true });
  await call('config_set', { key: 'memory', value: host.host.ledger.reservedBytes + 2 ** 20 });
  const ui = await open(context, 'Devices');
  await ui.button('Run the self-test').dblclick();
  await ui.expectText(ui.card('Self-test')).toMatch(/Not tested.*No memory was free/s);
  expect(await ui.card('Self-test').innerText()).not.toMatch(/failed|Refused/);
  await ui.audit();
});

test('notices leave Chat usable in a narrow window, and are dismissed one at a time', async (context) => {
  const ui = await open(context, 'Chat');
  const { page } = ui;
  const notices = ui.card('Notices');
  const path = `C:\\Users\\${'long'.repeat(40)}\\work.json`;
  for (const text of ['<b>First</b>', `${path} is set aside.`, 'Word '.repeat(200), 'Last'])
    host.home.notices.add(text);
  await ui.expectText(notices).toMatch(/<b>First<\/b>.*Last/s);
  for (const width of [1280, 480]) {
    await page.setViewportSize({ width, height: 600 });
    const box = (await page.getByLabel('Message').boundingBox())!;
    expect(box.y + box.height).toBeLessThanOrEqual(600);
    expect(await notices.evaluate((one) => one.scrollWidth - one.clientWidth)).toBe(0);
  }
  await ui.audit();
  await ui.button('Dismiss').first().dblclick();
  await ui.expectText(notices).not.toContain('First');
  await page.reload();
  await expect.poll(() => ui.button('Dismiss').count()).toBe(3);
});
