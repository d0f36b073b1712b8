import { chromium, type Browser } from 'playwright-core';
import { expect } from 'vitest';
import { serve } from './cli.ts';
import { CHROMIUM_FLAGS } from './electron.ts';
import { operate } from './page.ts';

export function launchChromium(...flags: string[]) {
  const executablePath = process.env.CHROME_BIN ?? '/usr/bin/chromium';
  return chromium.launch({ executablePath, args: [...CHROMIUM_FLAGS, ...flags] });
}

/** Starts `serve` until the test ends, and opens the address that it prints. */
export async function openServed(browser: Browser, home: string, flags: string[] = []) {
  const host = await serve(home, ...flags);
  await expect.poll(host.log).toContain('#token=');
  const address = /UI: (\S+)/.exec(host.log())![1]!;
  const page = await browser.newPage({ permissions: ['clipboard-read', 'clipboard-write'] });
  const ui = await operate(page);
  await page.goto(address);
  return { host, address, page, ui, quit: () => page.close().then(() => host.stop()) };
}
