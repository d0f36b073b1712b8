// Adapters in the store: finding their base, damage, and what happens when the base changes.
import fs from 'node:fs';
import { afterAll, expect, test } from 'vitest';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { addAdapter, addHere, expectAnswer, PEFT } from '../support/adapter-checks.ts';
import { expectTokens } from '../support/family-checks.ts';
import { folderWith } from '../support/folders.ts';
import { homeWithTiny, openHost, startHost } from '../support/host.ts';
import { answer } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';
import { tinyAdapter } from '../support/tiny-adapter.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { expectWhole } from '../support/whole-home.ts';

const host = await startHost({}, { home: await homeWithTiny() });
const { call, status } = host;
afterAll(host.close);
for (const name of ['plain', 'patterned'] as const) await addAdapter(host, name);

test('a damaged file is named, the base goes on, and adding the adapter again mends it', async () => {
  await call('unload', { model: 'plain' });
  const { manifest } = await host.host.store.model('plain');
  const file = host.home.path('blobs', manifest.blocks[3].weights[0].hash);
  fs.writeFileSync(file, fs.readFileSync(file).reverse());
  await expect(expectAnswer(host, 'plain')).rejects.toThrow(/"plain" has a damaged/);
  expect(await answer(host)).toEqual(SHORT.output_ids);
  await addAdapter(host, 'plain');
  await expectAnswer(host, 'plain');
});

test('a refusal leaves the store as it was, also under a name that is in use', async () => {
  const before = (await status()).models;
  const source = folderWith(tinyAdapter({ config: { use_dora: true } }));
  await expect(call('add', { source, name: 'plain' })).rejects.toThrow(/DoRA/);
  await expect(addAdapter(host, 'plain', { name: 'tiny' })).rejects.toThrow(/is the base of/);
  await expect(addAdapter(host, 'plain', { base: 'patterned' })).rejects.toThrow(/adapter itself/);
  expect((await status()).models).toEqual(before);
  expectWhole(host.home.folder);
});

test('an adapter is no shard', async () => {
  await expect(call('config_set', { key: 'shard', value: 'plain:0-2' })).rejects.toMatchObject({
    code: 'wrong_model_kind',
    message: expect.stringContaining('"plain" is an adapter'),
  });
  expect(host.host.shard.wanted).toBeUndefined();
});

test('a kept adapter keeps its base, and is loaded after a restart until it is unloaded', async () => {
  const home = await homeWithTiny();
  const first = await startHost({}, { home });
  try {
    await addAdapter(first, 'plain');
    await first.call('load', { model: 'plain', keep: true });
  } finally {
    await first.close();
  }
  const again = await openHost({}, { home });
  const { id } = again.host.store.entry('plain');
  const loaded = async () => {
    await again.host.routes.unloadUnused(0);
    return again.host.routes.status().map(({ model, adapters }) => [model, adapters]);
  };
  await expect.poll(loaded, { timeout: 60_000 }).toEqual([['tiny', [id]]]);
  await expectAnswer(again, 'plain');
  await again.call('unload', { model: 'plain' });
  await again.host.loadKeptModels();
  await expect.poll(loaded).toEqual([]);
});

test('an int4 base without its factors must be added again', async () => {
  const { store } = host.host;
  await addHere(host, tinyLlama(), { name: 'int4', quantize: 'int4' });
  const { matrices, ...old } = (await store.model('int4')).manifest as LanguageManifest;
  expect(matrices).toBeDefined();
  const { hash } = await store.blobs.write([Buffer.from(JSON.stringify(old))]);
  store.put({ ...store.entry('int4'), name: 'old', id: hash });
  await expect(
    call('add', { source: folderWith(tinyAdapter()), base: 'old' }),
  ).rejects.toMatchObject({
    message: expect.stringMatching(/int4 by an earlier/),
    remedy: expect.stringMatching(/Add it again/),
  });
  await call('remove', { model: 'old' });
});

test('without a base of the name that it gives, the models that fit are offered', async () => {
  const source = folderWith(tinyAdapter({ config: { base_model_name_or_path: '/data/mine' } }));
  await expect(call('add', { source })).rejects.toMatchObject({
    code: 'choice_needed',
    proposal: { choices: [{ base: 'int4' }, { base: 'tiny' }] },
  });
  const { notes } = await call('add', { source, base: 'tiny', name: 'other' });
  expect(notes).toContainEqual(expect.stringMatching(/says that it was trained on mine\./));
});

test('a folder with a base and its adapter gives what the owner chooses', async () => {
  const source = folderWith({ ...tinyCheckpoint(), ...tinyAdapter() }, 'tiny');
  await expect(call('add', { source })).rejects.toMatchObject({
    proposal: {
      choices: [{ pick: '.' }, { first: { pick: '.' } }, { pick: 'adapter_config.json' }],
    },
  });
  expect(await call('add', { source, base: 'tiny' })).toMatchObject({
    name: 'tiny-adapter',
    kind: 'adapter',
  });
  await expectTokens(host, 'tiny-adapter', PEFT.plain);
});

test('a base can be renamed, but is replaced or removed only without or with its adapters', async () => {
  await expect(
    call('add', { source: tinyLlama(), quantize: 'int8', name: 'tiny' }),
  ).rejects.toThrow(/can't be replaced.*"plain"/);
  await call('rename', { model: 'tiny', name: 'renamed' });
  await expectAnswer(host, 'plain');
  await expect(call('remove', { model: 'renamed' })).rejects.toThrow(/can't be removed.*"plain"/);
  const { adapters } = await call('remove', { model: 'renamed', with_adapters: true });
  expect(adapters).toEqual(expect.arrayContaining(['plain', 'patterned']));
  expect((await status()).models.map(({ name }) => name)).not.toContain('plain');
  expectWhole(host.home.folder);
});
