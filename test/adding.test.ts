import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, test } from 'vitest';
import { freeName } from '../src/main/models/names.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { modelsAmong } from '../src/shared/model-sources.ts';
import { failure, json, stagecoach } from './support/cli.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { dense, randomTensor, slowGraph, slowInputs } from './support/graphs.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import { answer, eventually } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

/** A folder called "net", with a graph that differs by `seed`. */
const net = (seed: number, name = 'net') =>
  folderWith({ 'model.onnx': dense(inlineTensor(randomTensor('w', [64, 64], seed))) }, name);
const sharing = async ({ call }: TestHost) =>
  Object.fromEntries((await call('models', {})).map((model) => [model.name, model.private]));
const offered = async ({ call }: TestHost) =>
  (await call('network_models', {})).map(({ name }) => name);

test('a derived name never replaces, also when two imports end at once; a given one does', async () => {
  const { call } = await openHost();
  const added = await Promise.all([1, 2].map((seed) => call('add', { source: net(seed) })));
  const [first, second] = added.toSorted((a, b) => a.name.localeCompare(b.name));
  expect([first.name, second.name]).toEqual(['net', 'net-2']);
  expect(second.notes).toContain('Another model is called "net", so this one is "net-2".');

  const again = await call('add', { source: net(2, 'elsewhere') });
  expect(again).toMatchObject({ name: added[1].name, existed: true, added_at: added[1].added_at });
  const third = await call('add', { source: net(3), name: 'net' });
  expect(third).toMatchObject({ replaced: true, existed: false });
  expect((await call('models', {})).map(({ id }) => id)).toEqual([third.id, second.id]);

  await call('add', { source: net(4), name: 'find-edges' });
  const sample = await call('add_sample', {});
  expect(sample).toMatchObject({ name: 'find-edges-2', replaced: false });
  expect(await call('add_sample', {})).toMatchObject({ name: 'find-edges-2', existed: true });
});

test.each([
  ['tiny', undefined, 'tiny-3'],
  ['tiny', 'int4', 'tiny-int4'],
  ['other', 'int4', 'other'],
  ['mine', undefined, 'mine'],
  ['b', undefined, 'b-2'],
  [' \n', undefined, 'model'],
  ['x'.repeat(300), undefined, 'x'.repeat(180)],
] as const)('the free name for %j with --quantize %s', (name, quantize, expected) => {
  const inUse = [
    { name: 'tiny', id: 'a' },
    { name: 'tiny-2', id: 'b' },
    { name: 'mine', id: 'c' },
  ];
  expect(freeName({ name, id: 'c' }, inUse, quantize)).toBe(expected);
});

test('a model from the disk is private under all its names, until its owner shares it', async () => {
  const a = await openHost();
  const b = await openLender(a);
  const source = net(1);
  await a.call('add', { source });
  await a.call('add', { source, name: 'copy' });
  await a.call('add', { source: net(2, 'open'), private: false });
  expect(await sharing(a)).toEqual({ net: true, copy: true, open: false });
  await eventually(() => offered(b)).toEqual(['open']);

  await a.call('share', { model: 'copy', private: false });
  await a.call('add', { source });
  await a.call('add', { source: net(3), name: 'open' });
  expect(await sharing(a)).toEqual({ net: false, copy: false, open: true });
  await eventually(async () => (await offered(b)).sort()).toEqual(['copy', 'net']);

  // The names of a peer's models are not free, whether or not they have been used here.
  await b.call('load', { model: 'copy' });
  expect(await b.call('add', { source: net(4) })).toMatchObject({ name: 'net-2' });
  expect(await b.call('add', { source: net(5, 'copy') })).toMatchObject({ name: 'copy-2' });

  await a.call('add', { source, private: true });
  await a.call('remove', { model: 'net' });
  expect(await sharing(a)).toEqual({ copy: true, open: true });
  await eventually(() => offered(b)).toEqual([]);
});

test('a copy that a release labelled shared stays private when its original is removed', async () => {
  const first = await openHost();
  await first.call('add', { source: net(1) });
  await first.close();
  const file = first.home.path('models.json');
  const index = JSON.parse(fs.readFileSync(file, 'utf8'));
  index.models.push({ ...index.models[0], name: 'copy', private: false });
  fs.writeFileSync(file, JSON.stringify(index));
  const host = await openHost({}, { home: first.home });
  expect(await sharing(host)).toEqual({ net: true, copy: true });
  await host.call('remove', { model: 'net' });
  expect(await sharing(host)).toEqual({ copy: true });
});

test('a private model that does not fit says that sharing it would let peers help', async () => {
  const host = await openHost({ max_layers: 2 });
  await host.call('add', { source: tinyLlama(), quantize: 'none' });
  await expect(answer(host)).rejects.toMatchObject({
    code: 'no_route',
    remedy: expect.stringContaining('"stagecoach share tiny"'),
  });
});

test('all that refers to a model follows its new name', async () => {
  const a = await openHost();
  const b = await openLender(a, { contribute: 'never' });
  await a.call('add', { source: tinyLlama(), quantize: 'none', private: false });
  await a.call('add', { source: net(1) });
  const { pins } = await a.call('pin', { model: 'tiny', stage: '', device: 'cpu' });
  await a.call('load', { model: 'tiny', keep: true });
  await a.call('config_set', { key: 'shard', value: 'tiny:1-2' });
  const chat = await a.call('conversation_ask', {
    chat: { title: 'Hi', options: { max_tokens: 1 } },
    model: 'tiny',
    question: 'Hi',
  });
  for (const name of ['net', '', 'a\nb']) {
    await expect(a.call('rename', { model: 'tiny', name })).rejects.toMatchObject({
      param: 'name',
    });
  }

  const renamed = await a.call('rename', { model: 'tiny', name: 'small' });
  expect(renamed).toMatchObject({ name: 'small', kept: true, private: false, pins });
  await eventually(async () => (await a.status()).routes).toMatchObject([
    { model: 'small', state: 'ready' },
  ]);
  expect(await a.greedy('small', SHORT.prompt_ids, 24)).toEqual(SHORT.output_ids);
  expect((await a.call('config_get', {})).shard).toBe('small:1-2');
  await eventually(() => a.host.shard.loaded).toBeDefined();
  expect((await a.call('conversation_open', chat)).turns).toMatchObject([{ model: 'small' }]);
  await eventually(() => offered(b)).toEqual(['small']);
  await expect(answer(a)).rejects.toMatchObject({ code: 'model_not_found' });
});

test('renaming, sharing or adding a model again cuts off no run', async () => {
  const { call, host } = await openHost();
  const source = folderWith({ 'model.onnx': slowGraph() }, 'slow');
  await call('add', { source });
  const stop = new AbortController();
  const ending = call('run', { model: 'slow', inputs: slowInputs(2 ** 40) }, stop).catch(
    ({ code }) => code,
  );
  await eventually(() => host.stages.list()).toHaveLength(1);
  await call('add', { source });
  await call('share', { model: 'slow', private: false });
  await call('share', { model: 'slow', private: true });
  await call('rename', { model: 'slow', name: 'endless' });
  stop.abort();
  expect(await ending).toBe('cancelled');
});

test('the command line adds each source, goes on after a bad one, and renames', async () => {
  const home = newFolder();
  const sources = [net(1), path.join(newFolder(), 'missing.onnx'), path.join(net(2), 'model.onnx')];
  expect((await failure(home, 'add', ...sources, '--name', 'x')).message).toMatch(/these are 3/);
  const { code, stdout, stderr } = await stagecoach(home, ['add', ...sources]);
  expect(stdout).toMatch(/^Added net .*\nIt is private. "stagecoach share net".*\nAdded net-2 /);
  expect([code, stderr]).toEqual([1, expect.stringContaining('missing.onnx was not added')]);
  expect(await json(home, 'rename', 'net-2', 'other')).toMatchObject({ name: 'other' });
});

test('the command line lists the models of a source, and adds the one that is picked', async () => {
  const home = newFolder();
  const source = folderWith({
    'left/model.onnx': dense(),
    'left/config.json': {},
    'right/model.onnx': slowGraph(),
    'right/config.json': {},
  });
  const { code, stderr } = await stagecoach(home, ['add', source, '--yes']);
  expect([code, stderr]).toEqual([1, expect.stringContaining('2. right: --pick "right"')]);
  expect(await json(home, 'add', source, '--pick', 'right')).toMatchObject({ name: 'right' });
});

describe('what is picked together', () => {
  const sorted = (names: string, parent = '/d/') =>
    modelsAmong(names.split(' ').map((name) => parent + name)).map(({ path, only }) =>
      only ? `${path}: ${only.join(' ')}` : path.slice(parent.length),
    );

  test.each([
    ['a/ Qwen2.5-0.5B/', ['a', 'Qwen2.5-0.5B']],
    ['a.zip b.ZIP', ['a.zip', 'b.ZIP']],
    ['a/ b.zip c.onnx c.onnx_data d.tar', ['c.onnx', 'a', 'b.zip', 'd.tar']],
    ['a/model.onnx b/model.onnx', ['a/model.onnx', 'b/model.onnx']],
    ['a.onnx layers.0.weight a.onnx', ['a.onnx']],
    ['a.onnx b.onnx', ['/d: a.onnx b.onnx']],
    ['stagecoach.json a.onnx b.zip', ['/d: stagecoach.json a.onnx', 'b.zip']],
    ['config.json tokenizer.json onnx/ .git/ other/', ['onnx', 'other']],
    ['config.json 1_Pooling/ model.onnx README.md', ['model.onnx']],
    ['m-01-of-02.safetensors m-02-of-02.safetensors config.json', ['m-02-of-02.safetensors']],
    ['shard-1 shard-2', ['shard-1', 'shard-2']],
  ])('%s', (names, models) => {
    expect(sorted(names)).toEqual(models);
  });

  test("goes by Windows' separators too", () => {
    expect(sorted('a\\ b.onnx c.onnx', 'C:\\')).toEqual(['C:\\: b.onnx c.onnx', 'a']);
  });

  test('a browser sends with a model only what may belong to it', () => {
    const models = modelsAmong(['model.onnx', 'tokenizer.json', '1_Pooling/', 'a/', 'b.zip']);
    expect(models.map(({ members }) => members)).toEqual([
      ['model.onnx', 'tokenizer.json', '1_Pooling/'],
      ['a/'],
      ['b.zip'],
    ]);
  });
});
