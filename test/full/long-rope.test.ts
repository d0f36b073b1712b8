// LongRoPE rotates a whole text otherwise once it passes the trained length, here 46 tokens.
import { afterEach, expect, test, vi } from 'vitest';
import { composeFor, composeReference } from '../../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { loadInto, startWorker } from '../support/device-stage.ts';
import { draftFrom } from '../support/drafts.ts';
import { allCheckpoints } from '../support/family-checks.ts';
import { folderWith } from '../support/folders.ts';
import { openHost, openLender } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { deviation, meshnetClient } from '../support/meshnet.ts';
import { blamesAt, killWorker, meddle } from '../support/network.ts';
import { seededRandom, tinyCheckpoint } from '../support/tiny-checkpoint.ts';

const phi = (await allCheckpoints()).find(({ title }) => title.startsWith('Phi-4-mini'))!;
/** The answer to the second passes that length with its seventh token. */
const [, PASSING, LONG] = phi.recorded.answers;
const TEXT = [...PASSING.prompt_ids, ...PASSING.output_ids];

afterEach(() => void vi.restoreAllMocks());

async function hostWithPhi(flags = {}) {
  const host = await openHost(flags);
  const source = folderWith(tinyCheckpoint(phi));
  await host.call('add', { source, name: 'tiny', quantize: 'none', private: false });
  return host;
}

test('a cached text is reused only by one with the same rotation', async () => {
  const { post } = await hostWithPhi({ parallel: 1 });
  const cached: number[] = [];
  for (const length of [44, 46, 47, 50, 45, 46]) {
    const body = { input_ids: TEXT.slice(0, length), max_tokens: 1, temperature: 0 };
    const { choices, usage } = await (await post('/generate', body)).json();
    expect(choices[0].output_ids).toEqual([TEXT[length]]);
    cached.push(usage.prompt_tokens_details.cached_tokens);
  }
  expect(cached).toEqual([0, 44, 0, 47, 0, 44]);
});

test('no draft runs past the trained length', async () => {
  const { greedy } = await hostWithPhi();
  // What the short rotation would go on with is accepted by a step that has that rotation.
  const source = folderWith(tinyCheckpoint({ ...phi, publish: shortOnly }));
  const other = await openHost();
  await other.call('add', { source, name: 'short', quantize: 'none' });
  const wrong = await other.greedy('short', PASSING.prompt_ids, 12);
  expect(wrong.slice(0, 7)).toEqual(PASSING.output_ids.slice(0, 7));
  expect(wrong).not.toEqual(PASSING.output_ids);
  draftFrom(wrong);
  expect(await greedy('tiny', PASSING.prompt_ids, 12)).toEqual(PASSING.output_ids);
});

const shortOnly = (config) => ({
  ...config,
  rope_scaling: { ...config.rope_scaling, long_factor: config.rope_scaling.short_factor },
});

test('a lost stage is rebuilt with the rotation of its text, and spot checks use that too', async () => {
  const a = await hostWithPhi({ max_layers: 1, speculation: false, spot_check: 1 });
  const b = await openLender(a);
  await a.call('load', { model: 'tiny' });
  const blames = blamesAt(a);
  expect(await a.greedy('tiny', LONG.prompt_ids, 12)).toEqual(LONG.output_ids);
  await expect.poll(() => a.host.network.peers()[0].checks_passed).toBe(1);
  meddle(b, (_, count) => count === 11 && killWorker(b));
  expect(await a.greedy('tiny', PASSING.prompt_ids, 12)).toEqual(PASSING.output_ids);
  expect(blames()).toEqual([['lender', expect.stringMatching(/worker died/)]]);
});

test("a shard's session has one rotation, also where its chunks pass the trained length", async () => {
  const { call, host, url } = await hostWithPhi();
  await call('config_set', { key: 'shard', value: 'tiny:1-2' });
  await host.shard.load();
  const { forward } = meshnetClient(url, 64);
  const random = seededRandom(1);
  const hidden = Float32Array.from({ length: 60 * 64 }, () => random() - 0.5);
  const whole = await forward(hidden);
  const chunks = [
    ...(await forward(hidden.slice(0, 40 * 64), { 'Chunk-Total': 2 })),
    ...(await forward(hidden.slice(40 * 64), { 'Chunk-Total': 2, 'Chunk-Index': 1 })),
  ];
  expect(deviation(chunks, whole)).toBeLessThan(1e-4);
});

test('a graph with fixed shapes has both rotations', async () => {
  const { store } = (await hostWithPhi()).host;
  const manifest = (await store.model('tiny')).manifest as LanguageManifest;
  const whole = { start: 0, end: manifest.blocks.length, context: 100, slots: 1 };
  const worker = await startWorker();
  const logitsOf = async (composed, long: boolean) => {
    const stage = await loadInto(worker, store.blobs, await composed, { ep: 'cpu' });
    const tensors = [tensorOf('input_ids', 'int64', [1, 70], LONG.prompt_ids.slice(0, 70))];
    await stage.claim('a');
    const step = { sequence: 'a', position: 0, length: 70, tensors, logits: true, long };
    return (await stage.step([step], 0))[0].tensors;
  };
  try {
    const fixed = composeFor(store.blobs, manifest, whole, { ep: 'dml', type: 'gpu' });
    const expected = await logitsOf(composeReference(store.blobs, manifest, whole), true);
    expect(difference(await logitsOf(fixed, true), expected)).toBeLessThan(1e-4);
    expect(difference(await logitsOf(fixed, false), expected)).toBeGreaterThan(0.01);
  } finally {
    await worker.retire();
  }
});
