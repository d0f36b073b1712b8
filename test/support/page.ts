import path from 'node:path';
import type { Page } from 'playwright-core';
import { expect } from 'vitest';
import { ROOT } from './folders.ts';

const PATIENCE_MS = 60_000;

/** The UI as a person works it, in Electron or in a browser. */
export async function operate(page: Page) {
  page.setDefaultTimeout(PATIENCE_MS);
  await page.setViewportSize({ width: 1280, height: 720 });
  const crashes: Error[] = [];
  page.on('pageerror', (error) => crashes.push(error));
  const button = (name: string) => page.getByRole('button', { name, exact: true });
  const card = (name: string) => page.getByRole('region', { name, exact: true });
  const rows = (name: string) =>
    card(name)
      .locator('tbody tr')
      .evaluateAll((found) =>
        found.map((row) => [...row.children].map((cell) => cell.textContent)),
      );
  return {
    button,
    card,
    /** The cells of the table in a card, to be matched again until they fit. */
    expectRows: (name: string) => expect.poll(() => rows(name), { timeout: PATIENCE_MS }),
    heading: (name: string) => page.getByRole('heading', { name, exact: true }),
    open: (name: string) => page.getByRole('navigation').getByRole('button', { name }).click(),

    async choose(label: string, file: string) {
      const [chooser] = await Promise.all([
        page.waitForEvent('filechooser'),
        button(label).click(),
      ]);
      await chooser.setFiles(file);
    },

    /** Drags files or folders from the disk and lets go of them over the page. */
    async drop(...files: string[]) {
      await page.getByRole('navigation').waitFor();
      const session = await page.context().newCDPSession(page);
      const data = { items: [], files, dragOperationsMask: 1 };
      for (const type of ['dragEnter', 'dragOver', 'drop'] as const) {
        await session.send('Input.dispatchDragEvent', { type, x: 600, y: 400, data });
      }
      await session.detach();
    },

    /** The brightness of pixels along the middle row of the result's picture. */
    resultRow: () =>
      page.getByRole('img', { name: 'The result' }).evaluate((canvas: HTMLCanvasElement) => {
        const row = canvas.getContext('2d')!.getImageData(0, canvas.height >> 1, canvas.width, 1);
        return [...row.data.filter((_, index) => index % 4 === 0)];
      }),

    /** Keeps the screen in .cache/screenshots, to be looked at. No script may have crashed. */
    async photograph(name: string) {
      for (const colorScheme of ['dark', 'light'] as const) {
        await page.emulateMedia({ colorScheme });
        const file = path.join(ROOT, '.cache/screenshots', `${name}-${colorScheme}.png`);
        await page.screenshot({ path: file, caret: 'initial' });
      }
      expect(crashes).toEqual([]);
    },
  };
}

/** A row of the table of stages, for a stage that is wholly on this PC's CPU and has run once. */
export function ranOnCpu(stage: string) {
  const nodes = expect.stringMatching(/^[1-9]\d* on CPU$/);
  const size = expect.stringMatching(/^[1-9][\d.]* MiB$/);
  return [stage, 'This PC', 'CPU', '100%', nodes, size, size, '1'];
}
