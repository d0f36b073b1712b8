// Adapters where a stage can't or won't take them, and members that use each other's.
import path from 'node:path';
import { expect, test } from 'vitest';
import type { AdapterManifest } from '../../src/main/models/manifest.ts';
import { addAdapter, expectAnswer } from '../support/adapter-checks.ts';
import { orSkip } from '../support/available.ts';
import { folderWith, ROOT } from '../support/folders.ts';
import { openLender, type TestHost } from '../support/host.ts';
import { answer, eventually, meddle, requester } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';
import { tinyAdapter } from '../support/tiny-adapter.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

const SHARED = { private: false };
const peersOnRoute = async ({ status }: TestHost) =>
  (await status()).routes[0].stages.flatMap(({ peer }) => peer?.name ?? []);

test.each([
  ['a strong adapter', 8],
  ['one that changes less than a spot check tolerates', 0.5],
])('a lender that leaves out %s is dropped, and an honest one is not', async (_, lora_alpha) => {
  const a = await requester({ spot_check: 100 });
  const b = await openLender(a);
  const source = folderWith(tinyAdapter({ config: { lora_alpha } }));
  await a.call('add', { source, name: 'tuned', ...SHARED });
  const ask = (first: number) => a.greedy('tuned', [first, ...SHORT.prompt_ids], 12);
  await ask(1);
  await eventually(() => a.host.network.peers()).toMatchObject([{ checks_passed: 1, ban: null }]);
  const [stage] = b.host.stages.list();
  const step = stage.step.bind(stage);
  stage.step = (steps, ...others) =>
    step(
      steps.map((one) => ({ ...one, adapter: undefined })),
      ...others,
    );
  await ask(2);
  await eventually(() => a.host.network.peers()).toMatchObject([{ ban: { dropped: true } }]);
});

test('a lender that takes over in the middle of an answer gets the adapter first', async () => {
  const a = await requester();
  const first = await openLender(a, { name: 'first' });
  await addAdapter(a, 'plain', SHARED);
  await a.call('load', { model: 'plain' });
  await openLender(a, { name: 'second' });
  meddle(first, (_, count) => count === 5 && first.call('pause', { minutes: 5 }));
  await expectAnswer(a, 'plain');
  expect(await peersOnRoute(a)).toEqual(['second']);
});

test('a lender that lends only to approved models must approve the adapter too', async () => {
  const a = await requester();
  await addAdapter(a, 'plain', SHARED);
  const strict = await openLender(a, { name: 'strict', lend_models: 'approved' });
  await eventually(() => strict.call('network_models', {})).toHaveLength(2);
  await strict.call('network_approve', { model: 'tiny', approved: true });
  await a.lenders();
  expect(await answer(a)).toEqual(SHORT.output_ids);
  await expect(expectAnswer(a, 'plain')).rejects.toThrow(/not approved the adapter/);
  await openLender(a, { name: 'easy' });
  await expectAnswer(a, 'plain');
  expect(await peersOnRoute(a)).toEqual(['easy']);
});

test('a private adapter brings its base home, if that fits', async () => {
  const a = await requester();
  await openLender(a);
  await addAdapter(a, 'plain');
  await answer(a);
  expect(await peersOnRoute(a)).toEqual(['lender']);
  Object.assign(a.host.settings.current, { max_layers: null });
  await expectAnswer(a, 'plain');
  expect(await peersOnRoute(a)).toEqual([]);
});

test("a member uses another's adapter and base, and can take them", async () => {
  const a = await requester({ max_layers: null });
  await addAdapter(a, 'plain', SHARED);
  const b = await openLender(a, { contribute: 'never' });
  await eventually(() => b.call('network_models', {})).toContainEqual(
    expect.objectContaining({
      name: 'plain',
      kind: 'adapter',
      base: a.host.store.entry('tiny').id,
    }),
  );
  await expectAnswer(b, 'plain');
  // Its own adapter, on the member's base.
  await addAdapter(b, 'patterned');
  await expectAnswer(b, 'patterned');

  await a.call('remove', { model: 'tiny', with_adapters: true });
  await a.call('add', { source: tinyLlama(), quantize: 'int8', ...SHARED });
  await b.lenders();
  await expect(b.call('network_take', { model: 'tiny' })).rejects.toThrow(/base of "patterned"/);
  await expectAnswer(b, 'patterned');
});

test('a lender refuses updates that do not fit, and goes on', async () => {
  const a = await requester({ max_layers: 0 }, 'int8');
  const b = await openLender(a);
  await addAdapter(a, 'plain', SHARED);
  const { store } = a.host;
  const write = (json: unknown) => store.blobs.write([Buffer.from(JSON.stringify(json))]);
  const before = await answer(a);
  const [{ pid }] = (await b.status()).stages;
  for (const change of [{ first: 4096 }, { matrix: 'lm_head.weight' }, { rank: 64 }]) {
    const manifest = structuredClone((await store.model('plain')).manifest) as AdapterManifest;
    const [first, ...others] = JSON.parse(
      String(await store.blobs.read(manifest.blocks[2].graph.hash)),
    );
    manifest.blocks[2].graph = await write([{ ...first, ...change }, ...others]);
    store.put({ ...store.entry('plain'), name: 'wrong', id: (await write(manifest)).hash });
    await expect(a.greedy('wrong', SHORT.prompt_ids, 1)).rejects.toThrow(/updates do not fit/);
  }
  expect(await answer(a)).toEqual(before);
  expect((await b.status()).stages).toMatchObject([{ pid }]);
});

test('an outside worker is sent no adapter', async () => {
  const plan = path.join(folderWith({ 'plan.json': {} }), 'plan.json');
  const worker_arg = [path.join(ROOT, 'test/support/outside-worker.js'), '--plan', plan];
  const a = await requester({ max_layers: null, worker: process.execPath, worker_arg });
  await addAdapter(a, 'plain');
  await expect(expectAnswer(a, 'plain')).rejects.toThrow(/outside worker/);
});

test('a base on an NPU moves to the CPU for an adapter, unless the owner has named the NPU', async (context) => {
  const npu = await orSkip(context, () => virtualNpu());
  const flags = { max_layers: null, provider_library: [npu.library], context: 64, parallel: 1 };
  const a = await requester(flags);
  await addAdapter(a, 'plain');
  const devices = async () => (await a.status()).stages.map(({ device }) => device);
  await a.call('config_set', { key: 'device', value: 'npu' });
  await expect(expectAnswer(a, 'plain')).rejects.toThrow(/only on the CPU/);
  expect(await devices()).toEqual(['npu']);
  // With no room on the CPU, the NPU wins whatever its speed.
  await a.call('config_set', { key: 'cpu_memory', value: 0 });
  await a.call('config_set', { key: 'device', value: 'auto' });
  await a.call('load', { model: 'tiny' });
  await a.call('config_set', { key: 'cpu_memory', value: null });
  expect(await devices()).toEqual(['npu']);
  await expectAnswer(a, 'plain');
  expect(await devices()).toEqual(['cpu']);
});
