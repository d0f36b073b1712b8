// The home is on a small tmpfs, in a mount namespace that ends with the test.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';
import { expect, onTestFinished, test, type TestContext } from 'vitest';
import { Home } from '../../src/main/home/home.ts';
import { httpBridge } from '../../src/shared/http-bridge.ts';
import { KIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { linesOf, listOf, sentences } from '../support/batches.ts';
import { CLI, ON_LOOPBACK } from '../support/cli.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { addressOf, eventually, requester } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';
import { denseEncoder } from '../support/tiny-encoder.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { expectWhole } from '../support/whole-home.ts';

const REQUEST = {
  model: 'tiny',
  input_ids: SHORT.prompt_ids,
  max_tokens: 24,
  temperature: 0,
  ignore_eos: true,
};
const DISK_FULL = { code: 'disk_full', remedy: expect.stringMatching(/Free some space/) };

/** Starts a process that ends with the test, and waits for its first line. */
async function start(command: string, ...words: string[]) {
  const child = spawn(command, words, { stdio: ['pipe', 'pipe', 'ignore'] });
  const exited = once(child, 'exit');
  const kill = async () => void (child.kill('SIGKILL'), await exited);
  onTestFinished(kill);
  const [line] = await Promise.race([once(createInterface(child.stdout), 'line'), exited]);
  return { pid: child.pid!, line: String(line), kill };
}

async function smallDisk(context: TestContext) {
  const folder = newFolder();
  const mount = [
    '-rm',
    'sh',
    '-ec',
    'mount -t tmpfs -o size=8m tmpfs "$0"; echo; read end',
    folder,
  ];
  await orSkip(context, () => execFileSync('unshare', mount, { input: '\n', stdio: 'pipe' }));
  const { pid } = await start('unshare', ...mount);
  const fromOutside = `/proc/${pid}/root${folder}`;
  const [home, filler] = [path.join(fromOutside, 'home'), path.join(fromOutside, 'filler')];
  return {
    home,
    /** Takes all of the disk but so much, as another program might. */
    leave(bytes: number) {
      fs.rmSync(filler, { force: true });
      const { bavail, bsize } = fs.statfsSync(fromOutside);
      fs.writeFileSync(filler, Buffer.alloc(Math.max(bavail * bsize - bytes, 0)));
    },
    async serve(...flags: string[]) {
      const { line, kill } = await start(
        ...['nsenter', '-t', `${pid}`, '-U', '-m', '--preserve-credentials', process.execPath, CLI],
        ...[
          'serve',
          '--json',
          '--port',
          '0',
          '--home',
          path.join(folder, 'home'),
          ...ON_LOOPBACK,
          ...flags,
        ],
      );
      expect(JSON.parse(line)).toHaveProperty('url');
      return {
        kill,
        call: httpBridge(JSON.parse(line).url, new Home(home).identity().owner_token),
      };
    },
  };
}

test('on a full disk an import is refused; a host starts, answers, stores a setting and removes a model', async (context) => {
  const disk = await smallDisk(context);
  const first = await disk.serve();
  await first.call('add', { source: tinyLlama(), quantize: 'none' });
  for (const freeKib of [0, 40, 150]) {
    disk.leave(freeKib * KIB);
    await expect(first.call('add', { source: tinyLlama() })).rejects.toMatchObject(DISK_FULL);
    expectWhole(disk.home);
  }
  await first.kill();

  fs.rmSync(path.join(disk.home, 'running.json'));
  disk.leave(0);
  const { call } = await disk.serve();
  disk.leave(0);
  expect(await call('devices', { refresh: true })).toMatchObject({ devices: expect.any(Array) });
  expect((await call('chat', REQUEST)).output_ids).toEqual(SHORT.output_ids);
  await call('config_set', { key: 'threads', value: 1 });
  expect(await call('config_get', {})).toMatchObject({ threads: 1 });

  // A chat that is too large for the reserve waits for room, and what is stored of it stays.
  disk.leave(0);
  const chat = { options: { max_tokens: 1 } };
  const { id } = await call('conversation_ask', { chat, model: 'tiny', question: 'Kept' });
  const view = () => call('conversation_view', { id });
  const storedTurns = () =>
    JSON.parse(fs.readFileSync(path.join(disk.home, 'conversations', `${id}.json`), 'utf8')).turns;
  await eventually(async () => (await view()).answering).toBeUndefined();
  await call('conversation_ask', { chat: id, model: 'tiny', question: 'x'.repeat(1500 * KIB) });
  expect((await view()).stored).toMatchObject({ problem: DISK_FULL, unsaved_ids: [id] });
  expect(storedTurns()).toHaveLength(1);
  disk.leave(Infinity);
  await eventually(storedTurns).toHaveLength(2);
  await call('conversation_delete', { id });

  disk.leave(0);
  await call('remove', { model: 'tiny' });
  await call('add', { source: SAMPLE });
  expect(await call('models', {})).toMatchObject([{ kind: 'stage_graph' }]);
  expectWhole(disk.home);
});

test("a peer's model that the disk has no room for is refused, and comes once there is", async (context) => {
  const disk = await smallDisk(context);
  const sharer = await requester({ contribute: 'never' });
  const { invite } = await sharer.call('network_create', {});
  const { call } = await disk.serve('--peer', addressOf(sharer));
  await call('network_join', { invite });
  await eventually(() => call('network_models', {})).toHaveLength(1);
  for (const freeKib of [0, 100, 900]) {
    disk.leave(freeKib * KIB);
    await expect(call('chat', REQUEST)).rejects.toMatchObject(DISK_FULL);
  }
  disk.leave(Infinity);
  expect((await call('chat', REQUEST)).output_ids).toEqual(SHORT.output_ids);
  expectWhole(disk.home);
});

test('a batch that fills the disk stops after a whole line, and goes on once there is room', async (context) => {
  const disk = await smallDisk(context);
  const { call } = await disk.serve();
  await call('add', { source: folderWith(denseEncoder()), name: 'encoder' });
  const texts = sentences(5000);
  disk.leave(100 * KIB);
  const { id } = await call('batch_start', {
    model: 'encoder',
    inputs: [listOf(texts.join('\n'))],
  });
  const inputs = () =>
    linesOf(path.join(disk.home, 'batches', id, 'results.jsonl')).map(({ input }) => input);
  const stopped = await call('batch_wait', { id });
  expect(stopped).toMatchObject({ state: 'failed', failed: 0, error: DISK_FULL });
  expect(inputs()).toEqual(texts.slice(0, stopped.done));
  disk.leave(Infinity);
  await call('batch_resume', { id });
  expect(await call('batch_wait', { id })).toMatchObject({ state: 'done', done: 5000 });
  expect(inputs()).toEqual(texts);
});
