// Each folder test/fixtures/home-N holds a home as a release of format N left it.
import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, test, vi } from 'vitest';
import { Home } from '../src/main/home/home.ts';
import { Blobs } from '../src/main/models/blobs.ts';
import { migrateHome, upgradeManifest } from '../src/main/models/migration.ts';
import { ShardArchive } from '../src/main/models/shard-archive.ts';
import { httpBridge } from '../src/shared/http-bridge.ts';
import { stagecoach } from './support/cli.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from './support/folders.ts';
import { dense, plain, stockOutputs, X } from './support/graphs.ts';
import { openHost, openLender } from './support/host.ts';
import { eventually, statesAt } from './support/network.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { fusedDecoder } from './support/tiny-decoders.ts';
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

describe('the migration of a home of format 1', () => {
  const OLD = path.join(FIXTURES, 'home-1/home');
  const idsIn = (folder: string): Record<string, string> =>
    Object.fromEntries(
      readJson(folder, 'models.json').models.map(({ name, id }: Record<string, string>) => [
        name,
        id,
      ]),
    );
  const OLD_IDS = idsIn(OLD);
  const UNSTORED_ID = 'f'.repeat(64);

  function oldHome() {
    const folder = newFolder();
    fs.cpSync(OLD, folder, { recursive: true });
    const home = new Home(folder);
    home.write('settings.json', {
      ...readJson(folder, 'settings.json'),
      shard: `${OLD_IDS.tiny}:0-1`,
      approved_model: [OLD_IDS.dense, UNSTORED_ID],
    });
    return home;
  }

  async function migrated(home = oldHome()) {
    await migrateHome(home);
    const [identity, index, settings] = ['home', 'models', 'settings'].map((name) =>
      readJson(home.folder, `${name}.json`),
    );
    return {
      identity,
      index,
      settings,
      ids: idsIn(home.folder),
      notices: home.notices.list().map(({ text }) => text),
    };
  }

  const upgraded = async (old: object, blobs: Blobs) =>
    JSON.parse(String(await upgradeManifest(Buffer.from(JSON.stringify(old)), blobs)));

  test("ends batches for a graph that picks its rotary tables by the mask's width", async () => {
    const { call, host } = await openHost();
    for (const [longFrom, batches] of [
      [undefined, true],
      [20, false],
    ] as const) {
      const { id } = await call('add', { source: fusedDecoder({ longFrom }) });
      const manifest = await host.store.manifest(id);
      const blocks = manifest.blocks.map((block) => ({ ...block, caches: block.state }));
      const old = { ...manifest, version: 1, blocks, batches: true };
      expect(await upgraded(old, host.store.blobs)).toEqual({ ...manifest, batches });
    }
  });

  test('carries over the settings and lists that name a model by its id', async () => {
    const { index, settings, ids, notices } = await migrated();
    expect(ids.dense).not.toBe(OLD_IDS.dense);
    expect(settings).toMatchObject({
      shard: `${ids.tiny}:0-1`,
      approved_model: [ids.dense, UNSTORED_ID],
    });
    expect(index).toMatchObject({
      lent: [ids.dense],
      fetched: expect.arrayContaining([ids.dense]),
    });
    expect(notices).toContainEqual(expect.stringContaining('approve those again'));
  });

  test('ends the same, whichever of its writes is the first that fails', async () => {
    const { notices, ...expected } = await migrated();
    const { renameSync } = fs;
    let failures = 0;
    for (; ; failures++) {
      const home = oldHome();
      let renames = 0;
      const spy = vi.spyOn(fs, 'renameSync').mockImplementation((from, to) => {
        if (renames++ >= failures) throw Object.assign(new Error('full'), { code: 'ENOSPC' });
        renameSync(from, to);
      });
      const error = await migrateHome(home).catch((thrown) => thrown);
      spy.mockRestore();
      if (!error) break;
      expect(error.code).toBe('disk_full');
      expect(await migrated(new Home(home.folder))).toEqual({ ...expected, notices });
      expectWhole(home.folder);
    }
    expect(failures).toBeGreaterThan(8);
  });

  test("gives the same ids where only the models' manifests are stored", async () => {
    const home = oldHome();
    for (const name of fs.readdirSync(home.path('blobs')))
      if (!Object.values(OLD_IDS).includes(name)) home.delete(`blobs/${name}`);
    expect((await migrated(home)).ids).toEqual((await migrated()).ids);
  });

  test('is the same for format 2, whose models started private already', async () => {
    const home = oldHome();
    home.write('home.json', { ...home.identity(), version: 2 });
    const { ids, notices } = await migrated(home);
    expect(ids).toEqual((await migrated()).ids);
    expect(notices.join()).not.toContain('start private');
  });

  test("keeps an encoder's pooling", async () => {
    const file = { hash: UNSTORED_ID, bytes: 1 };
    const embedding = {
      tokenizer: file,
      tokenizer_config: file,
      output: 'y',
      normalize: true,
      max_tokens: 9,
    };
    const old = {
      ...readJson(OLD, 'blobs', OLD_IDS.dense),
      embedding: { ...embedding, pooling: 'last' },
    };
    expect((await upgraded(old, new Blobs(newFolder()))).embedding).toEqual({
      ...embedding,
      pooling: ['last'],
      prompts: [],
      pools_prompt: true,
      steps: [],
    });
  });

  test('passes over a damaged manifest, and keeps its weights until it is added again', async () => {
    const home = oldHome();
    const { blocks } = readJson(OLD, 'blobs', OLD_IDS.tiny);
    fs.writeFileSync(home.path('blobs', OLD_IDS.tiny), '{');
    const { call, status } = await openHost({ shard: null }, { home });
    const { models, notices } = await status();
    expect(models.map(({ name }) => name)).toEqual(['dense', 'find-edges']);
    expect(notices[0].text).toMatch(/"tiny" is damaged.*--name 'tiny'/);
    expect(fs.existsSync(home.path('blobs', blocks[1].weights[1].hash))).toBe(true);

    // The same sources give the ids that the migration gives.
    const { ids } = await migrated();
    const config = {
      hidden_size: 32,
      intermediate_size: 64,
      num_attention_heads: 2,
      num_key_value_heads: 1,
      num_hidden_layers: 2,
      max_position_embeddings: 128,
    };
    const source = folderWith(tinyCheckpoint({ config }));
    expect(await call('add', { source, name: 'tiny', quantize: 'none' })).toMatchObject({
      id: ids.tiny,
      kept: true,
    });
    expect(await call('add_sample', {})).toMatchObject({ id: ids['find-edges'], existed: true });
    expectWhole(home.folder);
  });

  test("takes a shard's tar of that release too", async () => {
    const blobs = new Blobs(path.join(OLD, 'blobs'));
    const files = fs
      .readdirSync(blobs.folder)
      .map((hash) => ({ hash, bytes: fs.statSync(blobs.pathOf(hash)).size }));
    const index = {
      version: 1,
      model: 'tiny',
      id: OLD_IDS.tiny,
      shard_start: 0,
      shard_end: 0,
    } as const;
    const source = path.join(newFolder(), 'shard.tar');
    await fs.promises.writeFile(source, new ShardArchive(index, blobs, files).read());
    const { call, host } = await openHost();
    expect(await call('add', { source })).toMatchObject({
      id: (await migrated()).ids.tiny,
      borrowed: true,
    });
    await call('config_set', { key: 'shard', value: 'tiny:0-0' });
    expect((await host.shard.load()).shard.name).toEqual({ model: 'tiny', first: 0, last: 0 });
  });
});
