// Each folder test/fixtures/home-N holds a home as a release of format N left it.
import fs from 'node:fs';
import path from 'node:path';
import { expect, test } from 'vitest';
import { Home } from '../src/main/home/home.ts';
import { httpBridge } from '../src/shared/http-bridge.ts';
import { stagecoach } from './support/cli.ts';
import { newFolder, ROOT, SAMPLE } from './support/folders.ts';
import { dense, plain, stockOutputs, X } from './support/graphs.ts';
import { openHost, openLender } from './support/host.ts';
import { eventually, statesAt } from './support/network.ts';
import { expectWhole } from './support/whole-home.ts';

const FIXTURES = path.join(ROOT, 'test/fixtures');
const NAMES = fs.readdirSync(FIXTURES).filter((name) => name.startsWith('home-'));
const readJson = (...parts: string[]) => JSON.parse(fs.readFileSync(path.join(...parts), 'utf8'));

test("today's format has a fixture", () => {
  expect(NAMES).toContain(`home-${new Home(newFolder()).identity().version}`);
});

test.each(NAMES)('%s opens, and all that it holds can be used', async (name) => {
  const expected = readJson(FIXTURES, name, 'expected.json');
  const folder = newFolder();
  fs.cpSync(path.join(FIXTURES, name, 'home'), folder, { recursive: true });
  const token = readJson(folder, 'home.json').owner_token;
  const host = await openHost({}, { home: new Home(folder) });
  const call = httpBridge(host.url, token);

  expect(await call('status', {})).toMatchObject({
    id: expected.id,
    name: 'study',
    settings: { contribute: 'never', threads: 1, context: 96 },
    memory: { capacity_bytes: 2 ** 31 },
    peers: [{ name: 'attic', state: 'offline' }],
    models: [
      { name: 'dense', kind: 'graph', borrowed: true },
      { name: 'find-edges', kind: 'stage_graph', private: true, pins: { grey: { device: 'cpu' } } },
      { name: 'tiny', kind: 'language', kept: true },
    ],
  });
  await eventually(() => host.host.routes.status()).toMatchObject([
    { model: 'tiny', state: 'ready' },
  ]);

  const reply = await call('chat', expected.request);
  expect(reply.output_ids).toEqual(expected.output_ids);
  const [{ id }] = await call('conversations', {});
  expect(await call('conversation_open', { id })).toMatchObject({
    turns: [{ question: 'Hello?', answer: reply.text }],
  });

  const outputsOf = async (parameters: Parameters<typeof call<'run'>>[1]) =>
    plain((await call('run', parameters)).outputs);
  expect(await outputsOf({ model: 'dense', inputs: [X] })).toEqual(
    plain(await stockOutputs(dense(), [X])),
  );
  const inputs = [{ name: '', file: path.join(SAMPLE, 'picture.npy') }];
  expect(await outputsOf({ model: 'find-edges', inputs })).toEqual(
    await outputsOf({ model: SAMPLE, path: SAMPLE, inputs }),
  );

  const newcomer = await openLender(host, { name: 'newcomer', contribute: 'never' });
  await eventually(() => statesAt(host)).toEqual({ attic: 'offline', newcomer: 'online' });
  expect((await newcomer.call('chat', expected.request)).output_ids).toEqual(expected.output_ids);
  // It is still the founder.
  await call('network_remove', { peer: 'attic' });
  await call('remove', { model: 'find-edges' });
  expectWhole(folder);
});

test('the owner of a home of format 1 is told once which of its models are still shared', async () => {
  const folder = newFolder();
  fs.cpSync(path.join(FIXTURES, 'home-1/home'), folder, { recursive: true });
  const first = await stagecoach(folder, ['models', '--json']);
  expect(first.stderr).toMatch(/can still fetch these: "tiny"\. /);
  expect(JSON.parse(first.stdout)).toMatchObject([{}, { private: true }, { private: false }]);
  expect((await stagecoach(folder, ['models'])).stderr).toBe('');

  const { call, status } = await openHost({}, { home: new Home(folder) });
  const [notice, ...others] = (await status()).notices;
  expect([`${notice.text}\n`, others]).toEqual([first.stderr, []]);
  await call('notice_dismiss', { id: notice.id });
  expect(new Home(folder).notices.list()).toEqual([]);
});
