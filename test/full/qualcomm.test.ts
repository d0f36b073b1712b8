// Decoders on Qualcomm's own compiler and simulator. The benchmark's part `qualcomm` compiles a whole model.
import { afterAll, beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { writeRandomCheckpoint } from '../../src/main/models/families/random.ts';
import { composeFor, composeReference } from '../../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { smallestGraph } from '../../src/main/models/self-test.ts';
import { DEFAULT_CONTEXT } from '../../src/main/placement/demand.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { loadStage } from '../../src/worker/loaded-stage.ts';
import { graphTensors } from '../../src/main/stages/load.ts';
import { Runtime } from '../../src/worker/runtime/library.ts';
import { orSkip } from '../support/available.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import {
  compileTogether,
  deviceGraphsOf,
  LEFT_IN_A_LAYER,
  openCompiler,
  QWEN3_1700M,
  type Compiler,
} from '../support/qualcomm.ts';
import { HYBRIDS, tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';

// It configures koffi, which can't be done once a worker's start has loaded a library.
const ownRuntime = new Runtime();
const { host, call, close } = await startHost();
const { blobs } = host.store;
const worker = await startWorker();
afterAll(() => Promise.all([close(), worker.retire()]));

let compiler: Compiler;
beforeEach(async (context) => {
  const library = await orSkip(context, () => vendorPlugin('qnn'));
  compiler ??= await openCompiler(library, blobs.folder, ownRuntime);
});

function qwen3(changes: object) {
  const folder = newFolder();
  writeRandomCheckpoint(folder, { ...QWEN3_1700M, vocab_size: 1024, ...changes });
  return folder;
}

const SMALL = {
  ...{ hidden_size: 256, intermediate_size: 512, num_hidden_layers: 2 },
  ...{ num_attention_heads: 4, num_key_value_heads: 2, head_dim: 64 },
};

async function decoderFrom(source: string, quantize?: 'int4', context = DEFAULT_CONTEXT) {
  const { name } = await call('add', { source, quantize });
  const manifest = (await host.store.model(name)).manifest as LanguageManifest;
  const part = { start: 0, end: manifest.blocks.length, context, slots: 2 };
  const { device, request } = compiler.settings;
  const composed = await composeFor(blobs, manifest, part, device.info);
  const load = (compiled?: string) =>
    loadInto(worker, blobs, composed, {
      ...{ device: device.info, provider_options: request.provider_options },
      compiled_dir: compiled,
    });
  /** The report of a load on the simulator, with how far its logits are from the CPU's. */
  async function simulate(script: Script, compiled?: string) {
    const cpu = await loadInto(worker, blobs, await composeReference(blobs, manifest, part));
    const expected = await play([cpu], manifest, script);
    const npu = await load(compiled);
    return { ...npu.report, error: difference(await play([npu], manifest, script), expected) };
  }
  return { composed, simulate };
}

test("a layer of Qwen3-1.7B's size has the CPU's numbers at the default settings", async () => {
  const { simulate } = await decoderFrom(qwen3({ num_hidden_layers: 1 }));
  const result = await simulate([
    ['a', 0, 40],
    ['a', 40, 1],
  ]);
  expect(result).toMatchObject({ weight_fraction_on_target: 1 });
  expect(result.fallback_ops).toEqual(LEFT_IN_A_LAYER);
  expect(result.error).toBeLessThan(0.02);
});

test('4 bits have them through chunks, rewinds and two sequences, also from what was compiled', async () => {
  const { simulate } = await decoderFrom(qwen3(SMALL), 'int4', 100);
  const compiled = newFolder();
  const script: Script = [
    ['a', 0, 70],
    ['b', 0, 1],
    ['a', 60, 39],
    ['b', 1, 5],
    ['a', 99, 1],
  ];
  const first = await simulate(script, compiled);
  expect(first).toMatchObject({ weight_fraction_on_target: 1, from_cache: false });
  expect(first.error).toBeLessThan(0.02);
  expect(await simulate(script, compiled)).toMatchObject({ from_cache: true, error: first.error });
});

test('a tiny LFM2 has them too, with its convolutions and its norms of narrow heads', async () => {
  const { simulate } = await decoderFrom(folderWith(tinyCheckpoint(HYBRIDS.lfm2)), undefined, 100);
  const result = await simulate([
    ['a', 0, 65],
    ['a', 65, 1],
  ]);
  expect(result.weight_fraction_on_target).toBeGreaterThan(0.9);
  expect(result.error).toBeLessThan(0.02);
});

test("a segment's graphs share one copy of the weights", async () => {
  const { composed } = await decoderFrom(qwen3({ ...SMALL, intermediate_size: 2048 }));
  const [graphs] = deviceGraphsOf(composed);
  expect(graphs).toHaveLength(2);
  const one = await compileTogether(compiler, graphs.slice(1), newFolder());
  const both = await compileTogether(compiler, graphs, newFolder());
  expect(both.contextBytes).toBeGreaterThan(one.contextBytes);
  expect(both.contextBytes).toBeLessThan(1.2 * one.contextBytes);
});

test('the NPU bursts while it works and rests after that, unless the owner has set a mode', async () => {
  const { runtime, settings } = compiler;
  const calls = vi.spyOn(runtime, 'call');
  onTestFinished(() => calls.mockRestore());
  /** Those that the plugin has accepted. */
  const modes = () =>
    calls.mock.calls.flatMap(([name, , , values], index) =>
      name === 'SetEpDynamicOptions' && calls.mock.results[index].type === 'return' ? values : [],
    );
  const runTwice = async (options: object) => {
    const provider_options = { ...settings.request.provider_options, ...options };
    const own = { ...settings, request: { ...settings.request, provider_options } };
    const stage = await loadStage(runtime, own, graphTensors([smallestGraph()]), () => {});
    onTestFinished(() => stage.dispose());
    const x = tensorOf('x', 'float32', [1, 4], [1, -2, 3, -4]);
    await stage.run([x]);
    await stage.run([x]);
  };
  await runTwice({ htp_performance_mode: 'balanced' });
  expect(modes()).toEqual([]);
  await runTwice({});
  expect(modes()).toEqual(['burst']);
  await expect.poll(modes).toEqual(['burst', 'extreme_power_saver']);
});
