import axe from 'axe-core';
import type { Locator, Page } from 'playwright-core';
import { expect } from 'vitest';

const PATIENCE_MS = 60_000;

/** The UI as a person works it, in Electron or in a browser. */
export async function operate(page: Page) {
  page.setDefaultTimeout(PATIENCE_MS);
  await page.setViewportSize({ width: 1280, height: 720 });
  const crashes: Error[] = [];
  page.on('pageerror', (error) => crashes.push(error));
  page.on('console', (message) => {
    if (message.text().includes('Content Security Policy')) crashes.push(new Error(message.text()));
  });
  const button = (name: string) => page.getByRole('button', { name, exact: true });
  const card = (name: string) => page.getByRole('region', { name, exact: true });
  const rows = (name: string) =>
    card(name)
      .locator('tbody tr')
      .evaluateAll((found) =>
        found.map((row) => [...row.children].map((cell) => cell.textContent)),
      );
  const dialog = page.getByRole('dialog');
  const dropAt = async (point: { x: number; y: number }, files: string[]) => {
    const session = await page.context().newCDPSession(page);
    const data = { items: [], files, dragOperationsMask: 1 };
    for (const type of ['dragEnter', 'dragOver', 'drop'] as const)
      await session.send('Input.dispatchDragEvent', { type, ...point, data });
    await session.detach();
  };
  return {
    page,
    dialog,
    button,
    card,
    /** The cells of the table in a card, to be matched again until they fit. */
    expectRows: (name: string) => expect.poll(() => rows(name), { timeout: PATIENCE_MS }),
    /** The text of something, to be matched again until it fits. */
    expectText: (locator: Locator) =>
      expect.poll(() => locator.innerText(), { timeout: PATIENCE_MS }),
    /** A stage in the drawing on a model's page. */
    stage: (name: string) => card('Stages').getByRole('group', { name, exact: true }),
    /** The values that are shown of a trial's output. */
    output: (name: string) => page.getByRole('group', { name: `Output ${name}` }).locator('pre'),
    /** Presses a button in the open dialog. */
    answer: (name: string) => dialog.getByRole('button', { name, exact: true }).click(),
    async say(text: string) {
      await page.getByLabel('Message').fill(text);
      await button('Send').click();
    },
    heading: (name: string) => page.getByRole('heading', { name, exact: true }),
    open: (name: string) => page.getByRole('navigation').getByRole('button', { name }).click(),

    async choose(label: string, file: string) {
      const [chooser] = await Promise.all([
        page.waitForEvent('filechooser'),
        button(label).click(),
      ]);
      await chooser.setFiles(file);
    },

    /** Drags files or folders from the disk and lets go of them over the page, at its margin. */
    async drop(...files: string[]) {
      const { x, y } = (await page.getByRole('main').boundingBox())!;
      await dropAt({ x: x + 5, y: y + 300 }, files);
    },

    async dropOn(target: Locator, ...files: string[]) {
      await target.scrollIntoViewIfNeeded();
      const { x, y } = (await target.boundingBox())!;
      await dropAt({ x: x + 10, y: y + 10 }, files);
    },

    /** The brightness of pixels along the middle row of the result's picture. */
    resultRow: () =>
      page.getByRole('img', { name: 'The result' }).evaluate((canvas: HTMLCanvasElement) => {
        const row = canvas.getContext('2d')!.getImageData(0, canvas.height >> 1, canvas.width, 1);
        return [...row.data.filter((_, index) => index % 4 === 0)];
      }),

    /** The text of each table, drawing and stage's name that can't be seen whole. */
    cutOff: () =>
      page
        .locator('main, .table, .stage-graph, .stage-node button span')
        .evaluateAll((found) =>
          found
            .filter(
              (one) =>
                one.scrollWidth > one.clientWidth ||
                (one.matches('span') && one.scrollHeight > one.clientHeight + 2),
            )
            .map((one) => one.textContent),
        ),

    /** axe finds nothing serious in what is on the screen, and no script has crashed. */
    async audit() {
      if (!(await page.evaluate(() => 'axe' in window))) await page.evaluate(axe.source);
      const faults = await page.evaluate(async () => {
        const { run } = (window as unknown as { axe: typeof axe }).axe;
        const { violations } = await run({ preload: false, resultTypes: ['violations'] });
        return violations
          .filter(({ impact }) => impact === 'serious' || impact === 'critical')
          .flatMap(({ id, nodes }) =>
            nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`),
          );
      });
      expect.soft(faults).toEqual([]);
      expect(crashes).toEqual([]);
    },
  };
}
export type Ui = Awaited<ReturnType<typeof operate>>;

/** What the drawing says of a stage that is wholly on this PC's CPU, and has run. */
export const RAN_ON_CPU =
  /This PC\s+[\d.]+ m?s a run\s+CPU\s+100%\s+Nothing fell back\s+RSS [1-9][\d.]* MiB/;
