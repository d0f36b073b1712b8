// What an owner does with the app, from its first start on. The same steps run in Electron, in the
// packaged app and in a browser.
import fs from 'node:fs';
import path from 'node:path';
import { expect } from 'vitest';
import { httpBridge } from '../../src/shared/http-bridge.ts';
import { ON_LOOPBACK } from './cli.ts';
import { folderWith, newFolder, SAMPLE } from './folders.ts';
import { openHost } from './host.ts';
import { RAN_ON_CPU, type Ui } from './page.ts';
import { reciter } from './reciter.ts';
import { tinyLlama } from './tiny-llama.ts';

export const ANSWER = [
  '## Coaches\n\n',
  'They are **quick**, ',
  'says [a site](elsewhere.html). ',
  '![a coach](coach.png) ',
  '<img src="x.png" onerror="document.title = 1"> ',
  '<script>document.title = 2</script>\n\n',
  '| Horses | Wheels |\n|-|-|\n| 4 | 4 |\n\n',
  '```js\nride("<b>");\n```',
];

/** Starts the app on a home with these flags, and gives its page and how to end it. */
export type Start = (
  home: string,
  flags: string[],
) => Promise<{ ui: Ui; quit(): Promise<unknown> }>;

/** The bridge to the host that runs on a home: a second view of what the page did. */
export function bridgeOf(home: string) {
  const read = (name: string) => JSON.parse(fs.readFileSync(path.join(home, name), 'utf8'));
  return httpBridge(read('running.json').url, read('home.json').owner_token);
}

/** A stage graph that filters twice. Its first stage would rather be on an NPU. */
export function twoFilters() {
  const edges = [
    { from: 'input.x', to: 'first.grey' },
    { from: 'first.slope', to: 'second.grey' },
    { from: 'second.slope', to: 'output.y' },
  ];
  const graph = 'graphs #1/across.onnx';
  const stages = { first: { graph, devices: ['npu', 'cpu'] }, second: { graph } };
  return folderWith({
    [graph]: fs.readFileSync(path.join(SAMPLE, 'across.onnx')),
    'stagecoach.json': { version: 1, name: 'twice', stages, edges },
  });
}

async function expectAnswerAsText(ui: Ui) {
  const turn = ui.page.getByRole('article').first();
  await ui
    .expectText(turn.locator('footer'))
    .toMatch(
      / to first token · [\d.]+ tokens\/s · \d+ tokens.*CPU This PC \(embedding, layers 0–5, head\)/s,
    );
  const answer = turn.locator('.answer');
  expect(await answer.locator('h2, strong, td, pre').allInnerTexts()).toEqual([
    'Coaches',
    'quick',
    '4',
    '4',
    'ride("<b>");',
  ]);
  expect(await answer.innerText()).toContain(
    `a site (elsewhere.html). [Image: a coach coach.png] ${ANSWER[4]}${ANSWER[5]!.trim()}`,
  );
  expect(await answer.locator('a, img, script, b').count()).toBe(0);
}

async function firstStart(ui: Ui, home: string) {
  const row = await ui.resultRow();
  expect([Math.min(...row), Math.max(...row)]).toEqual([0, 255]);
  const { devices } = await bridgeOf(home)('devices', {});
  await ui.expectText(ui.card('Your devices')).toContain(devices[0]!.name);
  expect(await ui.page.getByLabel('Whole PC limit as a size').inputValue()).toBe('50%');
  await ui.audit();

  // One drop and one click.
  await ui.drop(reciter(ANSWER));
  await ui.page.getByRole('button', { name: /^Ask “/ }).click();
  await expectAnswerAsText(ui);
  await ui.audit();
}

async function dropAndRun(ui: Ui, home: string) {
  const { page } = ui;
  await ui.open('Models');
  await page.getByText('Best for this PC').waitFor();
  await ui.audit();
  await ui.drop(twoFilters());
  await ui.heading('twice').waitFor();
  // On one row, the filter gives twice the right neighbour less twice the left: 4, 6, -4, and then:
  await page.getByLabel('Values of x').fill('[[[[1, 2, 4]]]]');
  await ui.button('Run').click();
  expect(await ui.output('y').innerText()).toBe('12, -16, -12');
  await ui.expectText(ui.stage('first')).toMatch(RAN_ON_CPU);
  await ui.expectText(ui.stage('second')).toMatch(RAN_ON_CPU);
  await ui
    .expectText(page.getByRole('note'))
    .toMatch(/no_runnable_device\s+“first” can’t run on the NPU/);
  expect(await bridgeOf(home)('models', {})).toContainEqual(
    expect.objectContaining({ name: 'twice', private: true }),
  );
  await ui.audit();
}

async function changeLimits(ui: Ui, home: string) {
  const memory = async () => (await bridgeOf(home)('status', {})).memory;
  await ui.open('Memory');
  await ui.expectRows('Reservations').toHaveLength(7);
  await ui.page.getByRole('button', { name: /^Open twice.*second/ }).click();
  expect(await ui.dialog.innerText()).toMatch(/Weights.*Cache.*Runtime.*Compile peak.*Transport/s);
  await ui.audit();
  await ui.answer('Release');
  await ui.expectRows('Reservations').toHaveLength(5);

  const before = await memory();
  const limit = ui.page.getByRole('group', { name: 'Whole PC memory' });
  await limit.getByRole('textbox').fill('16 MiB');
  await ui.page.keyboard.press('Enter');
  await ui.expectText(limit.getByRole('status')).toMatch(/would unload.*reciter/s);
  expect(await limit.getByRole('listitem').count()).toBe(5);
  await ui.audit();
  expect(await memory()).toMatchObject({
    capacity_bytes: before.capacity_bytes,
    reservations: { length: 5 },
  });
  await ui.button('Unload and apply').click();
  await ui.page.getByText('Nothing is reserved.').waitFor();
  expect(await memory()).toMatchObject({ capacity_bytes: 16 * 2 ** 20, reserved_bytes: 0 });

  await limit.getByRole('slider').press('Home');
  for (let step = 0; step < 8; step++) await ui.page.keyboard.press('ArrowRight');
  await limit.getByText('Nothing would be unloaded.').waitFor();
  await ui.button('Apply').click();
  await expect.poll(memory).toMatchObject({ capacity_bytes: 2 * 2 ** 30 });
}

type Founder = Awaited<ReturnType<typeof openHost>>;

async function joinAndLend(ui: Ui, home: string, founder: Founder) {
  const { page } = ui;
  const { invite } = await founder.call('network_invite', {});
  await ui.open('Network');
  await ui.audit();
  await ui.button('Join a network').click();
  expect(await ui.dialog.innerText()).toMatch(
    /back into your text.*Start at login.*Stay awake.*Upload cap/s,
  );
  await page.getByLabel('Invite to join with').fill(invite.slice(0, -5));
  await ui.answer('Join');
  await ui.expectText(page.getByRole('alert')).toMatch(/invite is not valid.*Copy the whole/s);
  await ui.audit();
  await page.getByLabel('Invite to join with').fill(invite);
  await page.getByLabel('Disk cap').fill('3 GiB');
  await ui.answer('Join');
  await ui
    .expectRows('Peers')
    .toEqual([
      expect.arrayContaining([
        '<b>Study</b>',
        'Online',
        expect.stringMatching(/^CPU ./),
        expect.stringMatching(/\d ms$/),
      ]),
    ]);
  expect(await bridgeOf(home)('config_get', {})).toMatchObject({
    lend_disk: '3 GiB',
    start_at_login: false,
  });

  await ui.open('Overview');
  await page.getByRole('radio', { name: 'Always' }).check();
  await ui.heading('Lending this PC').waitFor();
  await founder.greedy('tiny', [1, 2, 3], 12);
  await ui
    .expectRows('Running on this PC')
    .toEqual([expect.arrayContaining(['tiny', 'layers 2–5', 'Peers', 'CPU'])]);
  await ui
    .expectRows('Given and used')
    .toContainEqual(['Tokens', expect.stringMatching(/^1\d$/), '0']);
  await ui.audit();

  await ui.open('Network');
  const lanes = (model: string) =>
    expect.poll(
      () =>
        page
          .getByRole('group', { name: model })
          .getByRole('img')
          .evaluateAll((found) => found.map((lane) => lane.ariaLabel).sort()),
      { timeout: 30_000 },
    );
  await lanes('tiny').toEqual(['<b>Study</b>: layers 0–1', 'This PC: layers 2–5']);
  await lanes('reciter').toEqual(['Nobody: layers 0–5']);
  await ui.audit();

  await ui.open('Overview');
  await ui.button('Pause for an hour').click();
  await ui.expectText(ui.card('Lending')).toMatch(/Not lending.*pause/is);
  await ui.expectRows('Running on this PC').toEqual([]);
  await ui.button('Resume now').click();
  await ui.heading('Lending this PC').waitFor();
  await page.getByRole('switch', { name: 'Allow lending' }).uncheck();
  await ui.heading('Not lending').waitFor();
  await page.getByRole('switch', { name: 'Allow lending' }).check();
  await ui.heading('Lending this PC').waitFor();
}

async function lookAround(ui: Ui) {
  const { page } = ui;
  await page.keyboard.press('Control+5');
  await ui.expectText(page.getByRole('article').first()).toMatch(/CPU.*Shares the PC’s RAM/s);
  await ui.audit();
  await page.keyboard.press('Control+8');
  await page.getByRole('radio', { name: 'Dark' }).check();
  await page.locator('html[data-theme=dark]').waitFor();
  await ui.audit();
}

export async function journey(start: Start) {
  const founder = await openHost({ name: '<b>Study</b>', max_layers: 2, contribute: 'never' });
  await founder.call('add', { source: tinyLlama(), private: false });
  await founder.call('network_create', {});
  const home = newFolder();
  const flags = [...ON_LOOPBACK, '--peer', founder.host.network.status()!.address!];

  const first = await start(home, flags);
  await firstStart(first.ui, home);
  await dropAndRun(first.ui, home);
  await changeLimits(first.ui, home);
  await joinAndLend(first.ui, home, founder);
  await lookAround(first.ui);
  await first.quit();

  const { ui } = await start(home, flags);
  await ui.heading('Overview').waitFor();
  expect(await ui.page.evaluate(() => getComputedStyle(document.body).colorScheme)).toBe('dark');
  await ui.open('Chat');
  await ui.page.getByRole('button', { name: /^What is the capital of France\? \d/ }).click();
  await expectAnswerAsText(ui);
  await ui.audit();
}
