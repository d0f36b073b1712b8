import fs from 'node:fs';
import path from 'node:path';
import type { Locator } from 'playwright-core';
import { expect } from 'vitest';
import { ROOT } from '../support/folders.ts';
import type { Ui } from '../support/page.ts';

const FOLDER = path.join(ROOT, '.cache/screenshots');
/** The same screen of 1280 by 720, at each of Windows' scales. */
const SCALES = { 150: { width: 853, height: 480 }, 100: { width: 1280, height: 720 } };

/** Gives a function that keeps NAME-THEME-SCALE.png of what is shown, and audits each view. */
export async function cameraOf({ page, audit, cutOff }: Ui) {
  fs.mkdirSync(FOLDER, { recursive: true });
  const session = await page.context().newCDPSession(page);
  return async (name: string, subject?: Locator) => {
    await page.mouse.move(0, 0);
    for (const [percent, size] of Object.entries(SCALES).reverse()) {
      await page.setViewportSize(size);
      const metrics = { ...size, deviceScaleFactor: Number(percent) / 100, mobile: false };
      await session.send('Emulation.setDeviceMetricsOverride', metrics);
      await subject?.scrollIntoViewIfNeeded();
      expect.soft(await cutOff(), `${name} at ${percent}%`).toEqual([]);
      for (const colorScheme of ['dark', 'light'] as const) {
        await page.emulateMedia({ colorScheme });
        const { data } = await session.send('Page.captureScreenshot');
        fs.writeFileSync(
          path.join(FOLDER, `${name}-${colorScheme}-${percent}.png`),
          data,
          'base64',
        );
        if ((percent === '150') === (colorScheme === 'dark')) await audit();
      }
    }
  };
}
