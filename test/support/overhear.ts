import type { Page } from 'playwright-core';
import { Home } from '../../src/main/home/home.ts';
import * as channel from '../../src/shared/owner-channel.ts';
import { unpack } from '../../src/shared/packing.ts';

/** The parameters of the page's next call of a command, decrypted with the owner's token. */
export async function nextCall(page: Page, home: string, command: string) {
  const key = channel.ownerKeyOf(new Home(home).identity().owner_token);
  const callKeys = new Map<string, Uint8Array>();
  page.on('response', (response) => {
    const [hello = '', sealed = ''] = [response.request(), response].map(
      (message) => message.headers()[channel.HELLO_HEADER],
    );
    const greeting = channel.openGreeting(key, hello, sealed);
    if (greeting) callKeys.set(greeting.ticket, greeting.callKey);
  });
  const request = await page.waitForRequest(`**/owner/${command}`);
  const ticket = request.headers()[channel.TICKET_HEADER];
  while (!callKeys.has(ticket)) await page.waitForEvent('response');
  const cipher = channel.cipherOf(callKeys.get(ticket)!, command, 'request');
  const body = request.postDataBuffer()!;
  let offset = 0;
  const take = async (bytes: number) => body.subarray(offset, (offset += bytes));
  return unpack(await channel.readMessage(take, cipher));
}
