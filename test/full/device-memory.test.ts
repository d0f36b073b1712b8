// A decoder on an accelerator: its segments, the one copy of its weights, and a cache that grows in steps.
import fs from 'node:fs';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { composeFor, composeReference } from '../../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { folderWith } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { lavapipe } from '../support/lavapipe.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { unfusedDecoder } from '../support/tiny-decoders.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

const DRIVER = '/usr/lib/chromium/vk_swiftshader_icd.json';
const DIRECTML = { ep: 'dml', type: 'gpu' } as const;
const WEBGPU = { ep: 'webgpu', type: 'gpu' } as const;
const NPU = { ep: 'other', type: 'npu' } as const;

const checkpoint = (config = {}) =>
  folderWith(tinyCheckpoint({ config: { max_position_embeddings: 2048, ...config } }));

/** Runs a script through a model as it is rewritten for a device, and compares that with the CPU's graph. */
async function comparer(source: string, context: number, script: Script, quantize = 'none') {
  const { call, host } = await openHost();
  const { name } = await call('add', { source, quantize });
  const manifest = (await host.store.model(name)).manifest as LanguageManifest;
  const { blobs } = host.store;
  const part = { start: 0, end: manifest.blocks.length, context, slots: 2 };
  const logitsOf = async (composed, ep: string) => {
    const worker = await startWorker();
    onTestFinished(() => worker.retire());
    const stage = await loadInto(worker, blobs, composed, { ep, intra_op_num_threads: 1 });
    return { logits: await play([stage], manifest, script), report: stage.report };
  };
  const expected = await logitsOf(await composeReference(blobs, manifest, part), 'cpu');
  return async (device, runOn = 'cpu', change = (layout) => layout) => {
    const composed = await composeFor(blobs, manifest, part, device);
    const layout = change(composed.layout);
    const { logits, report } = await logitsOf({ ...composed, layout }, runOn);
    return { error: difference(logits, expected.logits), layout, report };
  };
}

describe('a cache that grows', () => {
  // One text passes 512 tokens within a step, and another at a step's start. Both go back, and one starts anew.
  const SCRIPT: Script = [
    ['a', 0, 250],
    ['b', 0, 256],
    ['a', 250, 250],
    ['b', 256, 256],
    ['a', 500, 70],
    ['b', 512, 1],
    ['a', 570, 1],
    ['b', 510, 1],
    ['a', 100, 3],
    ['b', 0, 2],
    ['a', 103, 1],
  ];

  test('gives the same logits, through segments of four layers and of one', async () => {
    const compare = await comparer(checkpoint({ num_hidden_layers: 5 }), 2048, SCRIPT);
    for (const [device, lengths] of [
      [DIRECTML, [512, 1024, 2048]],
      [NPU, [512, 2048]],
      [WEBGPU, [512, 1024, 2048]],
    ] as const) {
      const { error, layout } = await compare(device);
      expect(error, device.ep).toBeLessThan(1e-4);
      expect(layout.cache_lengths).toEqual(lengths);
      if (device === WEBGPU) continue;
      const caches = layout.fixed.segments.map(({ state = [] }) => state.length);
      expect(caches).toEqual([0, 8, 2, 0]);
    }
  });

  test('is float16 for a quantised model', async () => {
    const compare = await comparer(checkpoint({ num_hidden_layers: 2 }), 2048, SCRIPT, 'int4');
    for (const device of [DIRECTML, NPU]) {
      const { error, layout } = await compare(device);
      expect(layout.state.map(({ dtype }) => dtype)).toEqual(Array(4).fill('float16'));
      expect(error).toBeLessThan(device === DIRECTML ? 5e-3 : 2e-3);
    }
  });

  test('serves attention that is not fused', async () => {
    const compare = await comparer(unfusedDecoder(), 2048, SCRIPT);
    for (const device of [DIRECTML, NPU]) expect((await compare(device)).error).toBeLessThan(1e-4);
  });
});

test("weights and caches in WebGPU's own memory give the CPU's logits", async (context) => {
  await orSkip(context, () => fs.accessSync(DRIVER));
  vi.stubEnv('VK_ICD_FILENAMES', DRIVER);
  vi.stubEnv('LD_LIBRARY_PATH', '/usr/lib/chromium');
  const script: Script = [
    ['a', 0, 7],
    ['a', 7, 1],
    ['a', 8, 1],
    ['a', 9, 9],
  ];
  const compare = await comparer(checkpoint({ num_hidden_layers: 2 }), 32, script);
  // DirectML can't run here, so its graphs run on WebGPU, with their weights as inputs.
  expect((await compare(DIRECTML, 'webgpu')).error).toBeLessThan(1e-4);
  const unfused = await (await comparer(unfusedDecoder(), 32, script))(WEBGPU, 'webgpu');
  expect(unfused.error).toBeLessThan(1e-4);
  expect(unfused.report).toMatchObject({ weight_fraction_on_target: 1 });
  const inSteps = (layout) => ({ ...layout, cache_lengths: [8, 16, 32] });
  expect((await compare(WEBGPU, 'webgpu', inSteps)).error).toBeLessThan(1e-4);
});

test("a quantised model's cache is float16 on a WebGPU adapter that has that, and on no other", async (context) => {
  const withFloat16 = await orSkip(context, () => (fs.accessSync(DRIVER), lavapipe()));
  const source = checkpoint({ num_hidden_layers: 2 });
  for (const driver of [DRIVER, withFloat16]) {
    vi.stubEnv('VK_ICD_FILENAMES', driver);
    vi.stubEnv('LD_LIBRARY_PATH', driver === DRIVER ? '/usr/lib/chromium' : '');
    const { call } = await openHost({ device: 'gpu', context: 64 });
    await call('add', { source, name: 'm', quantize: 'int4' });
    const [{ rewrites, verified }] = (await call('load', { model: 'm' })).stages;
    expect([rewrites.includes('float16 cache'), verified]).toEqual([driver === withFloat16, 'cpu']);
  }
  const script: Script = [
    ['a', 0, 24],
    ['a', 24, 1],
    ['a', 25, 9],
  ];
  const compare = await comparer(source, 64, script, 'int4');
  // Free shapes need no graph for a length, so that cache can grow within this short text.
  const growing = (layout) => (layout.fixed ? layout : { ...layout, cache_lengths: [24, 64] });
  for (const device of [{ ...WEBGPU, has_float16: true }, DIRECTML]) {
    const { error, layout } = await compare(device, 'webgpu', growing);
    expect(layout.state.map(({ dtype }) => dtype)).toEqual(Array(4).fill('float16'));
    expect(error).toBeLessThan(0.01);
  }
});

test('the gate refuses an NPU that is wrong only on its longest cache', async (context) => {
  const { library } = await orSkip(context, () => virtualNpu({ wrong_at_width: 2048 }));
  const { call } = await openHost({ provider_library: [library], device: 'npu', context: 2048 });
  await call('add', { source: checkpoint({ num_hidden_layers: 1 }), name: 'm', quantize: 'none' });
  await expect(call('load', { model: 'm' })).rejects.toMatchObject({
    code: 'numeric_gate_failed',
    message: expect.stringContaining('with a cache of 2048 tokens'),
  });
});

describe("an NPU's reservation", () => {
  const promptOf = (seed: number) =>
    Array.from({ length: 505 }, (_, index) => (seed * 31 + index * index) % 256);
  const CONFIG = {
    num_hidden_layers: 1,
    head_dim: 32,
    num_attention_heads: 4,
    num_key_value_heads: 4,
  };

  async function onNpu(context) {
    const { library } = await orSkip(context, () => virtualNpu());
    const flags = { provider_library: [library], context: 2048, parallel: 2 };
    const host = await openHost(flags);
    await host.call('add', { source: checkpoint(CONFIG), name: 'm', quantize: 'none' });
    await host.call('config_set', { key: 'device', value: 'cpu' });
    const answerBoth = () =>
      Promise.all([1, 2].map((seed) => host.greedy('m', promptOf(seed), 24)));
    const expected = await answerBoth();
    await host.call('unload', { model: 'm' });
    await host.call('config_set', { key: 'device', value: 'npu' });
    await host.call('load', { model: 'm' });
    const reservation = async () => (await host.status()).memory.reservations[0];
    const { state } = (await host.host.store.model('m')).manifest.blocks[1];
    const slotBytes = 2048 * state.reduce((total, { heads, size }) => total + 4 * heads * size, 0);
    return { ...host, answerBoth, expected, reservation, slotBytes };
  }

  test('holds one full text at first, and grows when the texts together need more', async (context) => {
    const { greedy, answerBoth, expected, reservation, slotBytes } = await onNpu(context);
    const before = (await reservation()).items.cache_bytes;
    expect(before).toBeGreaterThanOrEqual(slotBytes);
    expect(before).toBeLessThan(2 * slotBytes);
    await greedy('m', [1, 2, 3], 2);
    expect((await reservation()).items.cache_bytes).toBe(before);
    expect(await answerBoth()).toEqual(expected);
    expect((await reservation()).items.cache_bytes).toBe(before + slotBytes);
  });

  test('that has no room to grow makes the texts take turns, with the same answers', async (context) => {
    const { call, answerBoth, expected, reservation, slotBytes } = await onNpu(context);
    const before = await reservation();
    expect(slotBytes).toBeGreaterThan(MIB);
    await call('config_set', { key: 'memory', value: String(before.bytes + MIB / 4) });
    expect(await answerBoth()).toEqual(expected);
    expect(await reservation()).toMatchObject({ id: before.id, bytes: before.bytes });
  });
});
