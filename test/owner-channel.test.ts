import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import fs from 'node:fs';
import http from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { Uploads } from '../src/main/api/uploads.ts';
import { lockOrFindHost, type Context } from '../src/main/cli/session.ts';
import { Home } from '../src/main/home/home.ts';
import { httpBridge, ownerClient } from '../src/shared/http-bridge.ts';
import { HELLO_HEADER, ownerKeyOf, type Greeting } from '../src/shared/owner-channel.ts';
import { pack } from '../src/shared/packing.ts';
import { MIB } from '../src/shared/sizes.ts';
import { FROZEN_AFTER_SECONDS, Watchdog } from '../src/shared/watchdog.ts';
import { failure, serve } from './support/cli.ts';
import { newFolder } from './support/folders.ts';
import { dense } from './support/graphs.ts';
import { openHost, startHost } from './support/host.ts';

const host = await startHost();
afterAll(host.close);
const token = host.home.identity().owner_token;
const owner = ownerClient(host.url, token);

interface Seen {
  route: string;
  headers: Record<string, string>;
  body: Buffer;
}
type Answer = (seen: Seen) => Response | Promise<Response>;

const passOn = ({ route, headers, body }: Seen) =>
  fetch(host.url + route, { method: 'POST', headers, body: body as never });

/** Another program on a port that the owner's client believes to be the host's. */
async function stranger(answer: Answer) {
  const seen: Seen[] = [];
  const server = http.createServer(async (request, response) => {
    const headers = { ...request.headers, host: 'localhost' } as Seen['headers'];
    seen.push({ route: request.url!, headers, body: await buffer(request) });
    const reply = await answer(seen.at(-1)!);
    response.writeHead(reply.status, { [HELLO_HEADER]: reply.headers.get(HELLO_HEADER) ?? '' });
    response.end(Buffer.from(await reply.arrayBuffer()));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const heard = () => seen.map(({ headers, body }) => JSON.stringify(headers) + body).join();
  return { url, seen, heard, ...ownerClient(url, token) };
}

describe("whoever has a stopped host's port", () => {
  test('gets a hello from a command and nothing more, and its words are not shown', async () => {
    const error = { code: 'forbidden', message: 'Run this script.' };
    const { url, seen, heard } = await stranger(() => Response.json({ error }, { status: 403 }));
    const home = new Home(newFolder());
    onTestFinished(home.tryLock()!);
    const secret = home.identity().owner_token;
    home.announce(url);
    expect((await failure(home.folder, 'status')).message).toMatch(/has not proved/);
    expect(seen.map(({ route }) => route)).toEqual(['/owner/hello']);
    expect(heard()).not.toContain(secret);
  });

  test("can't answer a hello with an earlier greeting, or with the hello itself", async () => {
    let earlier: Response | undefined;
    const replaying = await stranger(async (seen) => (earlier ??= await passOn(seen)).clone());
    await replaying.call('models', {}).catch(() => {});
    await expect(replaying.call('models', {})).rejects.toThrow(/has not proved/);
    const echoing = await stranger(({ headers }) => new Response(null, { status: 204, headers }));
    await expect(echoing.call('models', {})).rejects.toThrow(/has not proved/);
  });

  test("reads nothing if it takes the port after the proof, and can't make up a reply", async () => {
    const forged = Buffer.concat([Buffer.of(0, 0, 0, 9), pack({ result: 1 }), Buffer.alloc(16)]);
    const { call, sendFile, heard, seen } = await stranger((request) =>
      request.route === '/owner/hello' ? passOn(request) : new Response(forged),
    );
    const unreachable = { code: 'host_unreachable' };
    await expect(call('network_join', { invite: 'my invite' })).rejects.toMatchObject(unreachable);
    await expect(sendFile('a', 'my file', new Blob(['my weights']))).rejects.toMatchObject(
      unreachable,
    );
    expect(seen).toHaveLength(4);
    expect(heard()).not.toMatch(new RegExp(`${token}|my (invite|file|weights)`));
  });

  test("can't repeat a call, or turn it into another", async () => {
    const honest = await stranger(passOn);
    expect(await honest.call('models', {})).toEqual(await owner.call('models', {}));
    expect((await passOn(honest.seen[1])).status).toBe(401);
    const turning = await stranger((seen) =>
      passOn({ ...seen, route: seen.route.replace('models', 'network_create') }),
    );
    await expect(turning.call('models', {})).rejects.toMatchObject({ code: 'host_unreachable' });
    expect(host.host.network.isMember).toBe(false);
  });

  test("can't use the key that a tab stores on the host's next run", async () => {
    const home = new Home(newFolder());
    const first = await startHost({}, { home });
    let runKey: Uint8Array = ownerKeyOf(home.identity().owner_token);
    const tab = { key: () => runKey, accept: (greeting: Greeting) => (runKey = greeting.runKey) };
    await ownerClient(first.url, tab).call('models', {});
    expect(await ownerClient(first.url, tab).call('models', {})).toEqual([]);
    await first.close();
    const next = await openHost({}, { home });
    await expect(ownerClient(next.url, tab).call('models', {})).rejects.toMatchObject({
      code: 'unauthorized',
    });
  });
});

test("the owner's routes need the owner's token, and never set a worker command", async () => {
  const byScript = (secret: string) =>
    host.post('/owner/config_get', null, {
      headers: { authorization: `Bearer ${secret}` },
      body: pack({}) as never,
    });
  expect((await byScript('guess')).status).toBe(401);
  expect(await (await byScript(token)).text()).toContain('max_queue');
  await expect(
    ownerClient(host.url, 'guess').sendFile('one', 'a.onnx', new Blob(['x'])),
  ).rejects.toMatchObject({ code: 'unauthorized' });
  await expect(
    owner.call('config_set', { key: 'worker', value: 'calc.exe' }),
  ).rejects.toMatchObject({ code: 'forbidden' });
});

describe('an upload', () => {
  const stored = (id: string) =>
    fs
      .readdirSync(host.home.path('tmp', `upload-${id}`), { recursive: true, withFileTypes: true })
      .filter((entry) => entry.isFile())
      .map((entry) => fs.readFileSync(`${entry.parentPath}/${entry.name}`));
  const part = { id: 'parts', name: 'a.onnx', size: 2, offset: 0, data: Uint8Array.of(1) };

  test('can be added, and stays in its folder', async () => {
    const file = new Blob([Buffer.from(dense())]);
    await expect(owner.sendFile('one', '../../escape.onnx', file)).rejects.toMatchObject({
      code: 'path_escapes_model',
    });
    await owner.sendFile('one', 'dense.onnx', file);
    expect(await owner.call('add', { source: 'upload:one' })).toMatchObject({
      name: 'dense',
      kind: 'graph',
    });
  });

  test.each([0, MIB, 8 * MIB + 1])('of %d bytes arrives whole', async (size) => {
    const bytes = randomBytes(size);
    await owner.sendFile(`size-${size}`, 'a.bin', new Blob([bytes]));
    expect(stored(`size-${size}`).map((file) => file.equals(bytes))).toEqual([true]);
  });

  test('that the disk has no room for is refused at its first part', async () => {
    const large = { ...part, size: 2 ** 50, data: new Uint8Array(MIB) };
    await expect(new Uploads(host.home).take(large)).rejects.toMatchObject({ code: 'disk_full' });
  });

  test('that stalls is ended and deleted', async () => {
    const { mock } = vi.spyOn(globalThis, 'setTimeout');
    onTestFinished(() => void vi.restoreAllMocks());
    const uploads = new Uploads(host.home);
    await uploads.take(part);
    const exists = () => fs.existsSync(host.home.path('tmp', 'upload-parts'));
    await expect.poll(exists).toBe(true);
    mock.calls.find(([, delayMs]) => delayMs === 60_000)![0]();
    await expect.poll(exists).toBe(false);
    await expect(uploads.take({ ...part, offset: 1 })).rejects.toThrow(/broken off/);
  });
});

test('a silent host that answers probes is not frozen, and one that stops answering is', async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const onFrozen = vi.fn();
  const watchdog = new Watchdog(onFrozen);
  watchdog.probe = () => Promise.resolve();
  await vi.advanceTimersByTimeAsync(60_000);
  expect(onFrozen).not.toHaveBeenCalled();
  watchdog.probe = () => new Promise(() => {});
  await vi.advanceTimersByTimeAsync(1000 * FROZEN_AFTER_SECONDS);
  expect(onFrozen).toHaveBeenCalledOnce();
});

// All in one test, so that they share one wait. Windows can't stop a process.
test.skipIf(process.platform === 'win32')(
  'what waits for a frozen host fails, and what waits for a slow one goes on',
  async () => {
    const home = new Home(newFolder());
    const served = await serve(home.folder);
    const onEvent = vi.fn();
    const midCall = httpBridge(served.url, home.identity().owner_token)('watch', {}, { onEvent });
    await expect.poll(() => onEvent.mock.calls.length).toBeGreaterThan(0);
    process.kill(served.pid, 'SIGSTOP');
    onTestFinished(() => void process.kill(served.pid, 'SIGCONT'));

    const turnAt = (folder: Home) =>
      lockOrFindHost({ home: folder, terminal: { log() {} } } as unknown as Context);
    const [stuck, busy] = [new Home(newFolder()), new Home(newFolder())];
    onTestFinished(stuck.tryLock()!);
    const { unlock } = (await turnAt(busy)) as { unlock: () => void };
    const slowMs = 1000 * (FROZEN_AFTER_SECONDS + 2);
    void sleep(slowMs).then(unlock);
    const slow = vi.spyOn(host.host, 'call').mockImplementation(() => sleep(slowMs, [] as never));
    onTestFinished(() => slow.mockRestore());

    const [slowResult, laterTurn, ...errors] = await Promise.all([
      owner.call('models', {}),
      turnAt(busy),
      midCall.catch((error) => error),
      turnAt(stuck).catch((error) => error),
      failure(home.folder, 'status'),
      failure(home.folder, 'query', '--url', served.url, 'Hi'),
    ]);
    (laterTurn as { unlock: () => void }).unlock();
    expect(slowResult).toEqual([]);
    for (const { code, message } of errors)
      expect([code, message]).toEqual(['host_unreachable', expect.stringMatching(/sign of life/)]);
  },
);
