// Workers on the accelerators that run here, against the ledger's estimate for them.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, expect, onTestFinished, test, vi, type TestContext } from 'vitest';
import { ACCELERATORS, ledgerOn } from '../../scripts/device-table/figures.ts';
import { withCompileBytes } from '../../src/main/machine/charge.ts';
import { CPU_WORKER, estimateCharge } from '../../src/main/machine/estimate.ts';
import { architectureOf } from '../../src/main/models/families/architecture.ts';
import { SMALL_DECODER, writeRandomCheckpoint } from '../../src/main/models/families/random.ts';
import { composeFor } from '../../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { outlineBlocks, outlineOf } from '../../src/main/models/outline.ts';
import { totalOf } from '../../src/shared/memory.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { newFolder } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

const DRIVER = '/usr/lib/chromium/vk_swiftshader_icd.json';
/** Twelve layers with Qwen3's keys and values. In float32 they have 336 MiB, and a slot has 192. */
const SHAPE = {
  ...SMALL_DECODER,
  ...{ num_hidden_layers: 12, hidden_size: 1024, intermediate_size: 1024, vocab_size: 8192 },
  ...{ num_attention_heads: 8, num_key_value_heads: 8, max_position_embeddings: 2048 },
};
const TWO_SLOTS: Script = [
  ['a', 0, 1],
  ['b', 0, 1],
];

const { host, call, close } = await startHost();
afterAll(close);
const checkpoint = newFolder();
writeRandomCheckpoint(checkpoint, SHAPE);

interface Trial {
  quantize: 'none' | 'int4';
  /** The device that the graphs are made for, if it is not the one that runs them. */
  madeFor?: { ep: string; type: 'gpu' | 'npu' };
  fields?: object;
  script?: Script;
  /** The part's last block, if not the head. */
  end?: number;
}

async function holdsOn(
  context: TestContext,
  library: string | undefined,
  ep: string,
  trial: Trial,
) {
  const { quantize, script = TWO_SLOTS } = trial;
  if (!(await call('models', {})).some(({ name }) => name === quantize))
    await call('add', { source: checkpoint, name: quantize, quantize });
  const manifest = (await host.store.model(quantize)).manifest as LanguageManifest;
  const part = { start: 0, end: trial.end ?? manifest.blocks.length, context: 2048, slots: 2 };
  const worker = await startWorker();
  onTestFinished(() => worker.retire());
  const lister = await startWorker();
  const plugin = library && { path: library, version: null };
  const { devices } = (await lister.call({ op: 'devices', body: { plugin } })).body;
  await lister.retire();
  const device = devices.find((one) => one.ep === ep);
  const target = trial.madeFor ?? device;
  const composed = await composeFor(host.store.blobs, manifest, part, target);
  // Long texts would take these devices hours, so each slot gets its longest buffers at once.
  const layout = { ...composed.layout!, cache_lengths: [part.context] };
  const fields = { device, compiled_dir: newFolder(), ...trial.fields };
  const stage = await loadInto(worker, host.store.blobs, { ...composed, layout }, fields);
  await worker.measure();
  const [loadedBytes, loadingBytes] = [worker.rssBytes, worker.peakRssBytes];
  await play([stage], manifest, script);
  await worker.measure();

  const charge = estimateCharge(manifest, part, { ...CPU_WORKER, ...target });
  const figures = {
    weights: charge.items.weights_bytes,
    estimateWhileLoading: totalOf(charge.items),
    peakWhileLoading: loadingBytes,
    loaded: loadedBytes,
    estimate: totalOf(withCompileBytes(charge, 0).items),
    withFullSlots: worker.rssBytes,
    peak: worker.peakRssBytes,
  };
  await context.annotate(
    Object.entries(figures)
      .map(([name, bytes]) => `${name}: ${Math.round(bytes / MIB)} MiB`)
      .join(', '),
  );
  // A load has no cache yet, so it must fit without what is reserved for that.
  expect(loadingBytes).toBeLessThan(figures.estimateWhileLoading - charge.items.cache_bytes);
  expect(worker.peakRssBytes).toBeLessThan(Math.max(figures.estimate, loadingBytes + 1));
  expect(worker.rssBytes).toBeLessThan(figures.estimate);
  return { ...figures, report: stage.report };
}

async function onSwiftShader(context: TestContext, trial: Trial) {
  await orSkip(context, () => fs.accessSync(DRIVER));
  vi.stubEnv('VK_ICD_FILENAMES', DRIVER);
  vi.stubEnv('LD_LIBRARY_PATH', '/usr/lib/chromium');
  return holdsOn(context, undefined, 'webgpu', trial);
}

test('the virtual NPU holds one copy of the weights for four graphs', async (context) => {
  const { library } = await orSkip(context, () => virtualNpu());
  const { loaded, weights } = await holdsOn(context, library, 'virtualnpu', { quantize: 'none' });
  expect(loaded).toBeLessThan(2 * weights);
});

test('and of quantised weights, all of which it gets', async (context) => {
  const { library } = await orSkip(context, () => virtualNpu({ takes_quantized: true }));
  const { report } = await holdsOn(context, library, 'virtualnpu', { quantize: 'int4' });
  // It leaves the rotary tables to the CPU, and those are none of the work.
  expect(report.fallback_ops).toHaveProperty('Gather');
  expect(report.weight_fraction_on_target).toBeGreaterThan(0.995);
});

test.for(['int8', 'int4'] as const)(
  'the figures of an outline, which the docs give, are those of the model once it is added as %s',
  async (quantize) => {
    const source = newFolder();
    const shape = { ...SMALL_DECODER, num_hidden_layers: 36, max_position_embeddings: 4096 };
    writeRandomCheckpoint(source, shape);
    const { name } = await call('add', { source, quantize });
    const real = (await host.store.model(name)).manifest as LanguageManifest;
    const blocks = outlineBlocks(architectureOf(shape).describe(quantize).graph);
    const outline = { ...outlineOf(shape).manifest, blocks };
    for (const device of Object.values(ACCELERATORS)) {
      const [added, outlined] = [real, outline].map((one) => ledgerOn(one, device, 4096));
      expect(Math.abs(added.loadingBytes - outlined.loadingBytes)).toBeLessThan(64 * MIB);
    }
  },
);

test('WebGPU stays within its estimate', async (context) => {
  await onSwiftShader(context, { quantize: 'int4' });
});

test("DirectML's six graphs, run by WebGPU, hold one copy of the weights", async (context) => {
  const madeFor = { ep: 'dml', type: 'gpu' } as const;
  const { loaded, weights } = await onSwiftShader(context, { quantize: 'none', madeFor });
  expect(loaded).toBeLessThan(2 * weights);
});

test("Qualcomm's compiler stays within its estimate", async (context) => {
  const library = await orSkip(context, () => vendorPlugin('qnn'));
  const backend = path.join(path.dirname(library), 'libQnnHtp.so');
  await holdsOn(context, library, 'qnn', {
    ...{ quantize: 'int4', madeFor: { ep: 'qnn', type: 'npu' }, end: 9, script: [] },
    fields: { provider_options: { backend_path: backend, soc_model: '60' } },
  });
});
