// The graphs for Intel's NPU, on Intel's own plugin: its NPU compiler takes them, and its CPU runs them.
import fs from 'node:fs';
import { afterAll, beforeEach, describe, expect, test, vi } from 'vitest';
import { REAL_LAYER, writeRandomCheckpoint } from '../../src/main/models/families/random.ts';
import { composeFor, composeReference } from '../../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { DEFAULT_CONTEXT } from '../../src/main/placement/demand.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { openHost, startHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { NPUS, onIntelProcessor, openCompiler } from '../support/intel.ts';
import { deviceGraphsOf } from '../support/qualcomm.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';

// The plugin's CPU stands in for its NPU, and so gets the NPU's graphs from a host.
vi.mock('../../src/main/models/lower/needs.ts', async (original) => {
  const real = await original();
  const needsOf = (device) =>
    real.needsOf(device.ep === 'openvino' ? { ...device, type: 'npu' } : device);
  return { ...real, needsOf };
});

const { host, call, close } = await startHost();
const { blobs } = host.store;
const worker = await startWorker();
afterAll(() => Promise.all([close(), worker.retire()]));

const SMALL = {
  ...{ hidden_size: 256, intermediate_size: 512 },
  ...{ num_attention_heads: 4, num_key_value_heads: 2, head_dim: 64 },
};

function qwen3(changes = {}) {
  const folder = newFolder();
  writeRandomCheckpoint(folder, { ...REAL_LAYER, ...changes });
  return folder;
}

async function decoderFrom(source: string, quantize?: 'none' | 'int4' | 'int8', context = 100) {
  const { name } = await call('add', { source, quantize });
  const manifest = (await host.store.model(name)).manifest as LanguageManifest;
  const part = { start: 0, end: manifest.blocks.length, context, slots: 2 };
  const composed = await composeFor(blobs, manifest, part, { ep: 'openvino', type: 'npu' });
  /** The CPU's logits, from the weights as they are stored. */
  const onCpu = async (script: Script) =>
    play(
      [await loadInto(worker, blobs, await composeReference(blobs, manifest, part))],
      manifest,
      script,
    );
  return { manifest, composed, onCpu };
}

let realLayer: ReturnType<typeof decoderFrom> | undefined;
const ofRealSize = () => (realLayer ??= decoderFrom(qwen3(), 'int4', DEFAULT_CONTEXT));

describe("the NPU's compiler", () => {
  let compile: Awaited<ReturnType<typeof openCompiler>>;
  beforeEach(async (context) => {
    compile ??= await orSkip(context, openCompiler);
  });

  function expectAllTaken(contexts) {
    for (const placement of contexts.flatMap(({ placements }) => placements))
      expect(placement).toMatchObject({ fraction_on_target: 1, weight_fraction_on_target: 1 });
  }

  test("takes a layer of Qwen3-1.7B's size at the default context, and copies no matrix", async () => {
    const contexts = await compile(deviceGraphsOf((await ofRealSize()).composed), blobs.folder);
    expect(contexts.map(({ placements }) => placements.length)).toEqual([4, 1]);
    expectAllTaken(contexts);
    // One copy of the layer's matrices would take 48 MiB. Each graph has 2 MiB of rotary tables.
    expect(contexts[0].contextBytes).toBeLessThan(24 * MIB);
  });

  test('takes int8 and float32 too, for Panther Lake, and copies no matrix', async () => {
    const lists: Uint8Array[][] = [];
    for (const quantize of ['int8', 'none'] as const) {
      const { composed } = await decoderFrom(
        qwen3({ ...SMALL, intermediate_size: 4096 }),
        quantize,
      );
      lists.push(deviceGraphsOf(composed)[0]);
    }
    const contexts = await compile(lists, blobs.folder, NPUS['Panther Lake']);
    expectAllTaken(contexts);
    // The matrices have 3 MiB in 8 bits.
    for (const { contextBytes } of contexts) expect(contextBytes).toBeLessThan(2 * MIB);
  });
});

describe("the plugin's CPU", () => {
  let intel;
  afterAll(() => intel?.worker.retire());

  async function startIntelWorker(context) {
    const plugin = { path: await orSkip(context, onIntelProcessor), version: null };
    const own = await startWorker();
    const { body } = await own.call({ op: 'devices', body: { plugin } });
    return { worker: own, device: body.devices[0] };
  }

  async function run(context, { manifest, composed, onCpu }, script: Script, compiled?: string) {
    intel ??= await startIntelWorker(context);
    const fields = { device: intel.device, compiled_dir: compiled };
    const stage = await loadInto(intel.worker, blobs, composed, fields);
    const logits = await play([stage], manifest, script);
    return { ...stage.report, error: difference(logits, await onCpu(script)) };
  }

  test("has the CPU's numbers through chunks and rewinds, also from a stored shared context", async (context) => {
    const decoder = await decoderFrom(qwen3(SMALL), 'int8');
    const compiled = newFolder();
    // No single tokens: this device gets their keys wrong in any stored graph, so a host stores none.
    const script: Script = [
      ['a', 0, 70],
      ['b', 0, 2],
      ['a', 60, 40],
      ['b', 2, 5],
    ];
    const first = await run(context, decoder, script, compiled);
    expect(first).toMatchObject({ fraction_on_target: 1, from_cache: false });
    expect(first.error).toBeLessThan(0.02);
    // A plugin that can't load a shared context is marked so.
    expect(fs.readdirSync(compiled).join()).not.toContain('unshared');
    expect(await run(context, decoder, script, compiled)).toMatchObject({
      from_cache: true,
      error: first.error,
    });
  });

  test("has them for a layer of Qwen3-1.7B's size", async (context) => {
    const { error } = await run(context, await decoderFrom(qwen3(), 'int4', 100), [
      ['a', 0, 1],
      ['a', 1, 1],
    ]);
    expect(error).toBeLessThan(0.02);
  });

  test('gets float16 matrices from a host, if 8 bits by channel fail the gate', async (context) => {
    const library = await orSkip(context, () => vendorPlugin('openvino'));
    const own = await openHost({ provider_library: [library], context: 64 });
    // One huge weight in each row, which meets a zero, leaves no level for the others.
    const edit = (weights) => {
      weights['model.layers.0.post_attention_layernorm.weight'].values[0] = 0;
      const { values, shape } = weights['model.layers.0.mlp.up_proj.weight'];
      for (let row = 0; row < shape[0]; row++) values[row * shape[1]] = 1000;
    };
    const config = { hidden_size: 128, num_hidden_layers: 1 };
    const source = folderWith(tinyCheckpoint({ config, edit }));
    const { name } = await own.call('add', { source, quantize: 'int8' });
    await orSkip(context, onIntelProcessor);
    const device = (await own.call('devices', {})).devices.find(({ ep }) => ep === 'openvino')!;
    await own.call('config_set', { key: 'adapter', value: device.id });
    await own.call('config_set', { key: 'device', value: device.type });
    expect(await own.greedy(name, [1, 2, 3], 4)).toHaveLength(4);
    const [stage] = (await own.status()).stages;
    expect(stage).toMatchObject({ provider: 'OpenVINOExecutionProvider', fraction_on_target: 1 });
    expect(stage.rewrites).toEqual(expect.arrayContaining(['float16 matrices', 'plain form']));
    expect(stage.rewrites).not.toContain('8 bits by channel');
  });
});
