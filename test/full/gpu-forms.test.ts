// The forms that a language model gets on a GPU, on Mesa's software Vulkan, which has float16.
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, beforeEach, describe, expect, test, vi } from 'vitest';
import { describeStages } from '../../src/main/cli/reports.ts';
import { composeFor, composeReference } from '../../src/main/models/lower/for-device.ts';
import { withFusedExperts } from '../../src/main/models/lower/fused-experts.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { graphOf } from '../../src/main/models/ports.ts';
import { encodeModel } from '../../src/main/models/serialization.ts';
import { fusedExpertBytes } from '../../src/main/models/sources/footprint.ts';
import { deviationOf, toleranceOf } from '../../src/main/stages/gate.ts';
import { sampleRunFor } from '../../src/main/stages/sample-run.ts';
import { sum } from '../../src/shared/lists.ts';
import { externalDataOf } from '../../src/shared/onnx/walk.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { numbersOf, tensorOf } from '../../src/shared/tensor-values.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { expertLayer, FORMS } from '../support/expert-layer.ts';
import { allCheckpoints, expectTokens, meanError } from '../support/family-checks.ts';
import { folderWith } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { lavapipe } from '../support/lavapipe.ts';
import { operate } from '../support/page.ts';
import { HYBRIDS, tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { fusedDecoder } from '../support/tiny-decoders.ts';

const WEBGPU = { ep: 'webgpu', type: 'gpu', has_float16: true } as const;
const DIRECTML = { ep: 'dml', type: 'gpu' } as const;

const host = await startHost({ device: 'gpu', context: 384, parallel: 2, first_start: false });
const { call } = host;
const { blobs } = host.host.store;
let driver: string | undefined;
let started: ReturnType<typeof startWorker> | undefined;
beforeEach(async (context) => {
  vi.stubEnv('VK_ICD_FILENAMES', (driver ??= await orSkip(context, () => lavapipe())));
});
afterAll(() => Promise.all([host.close(), started?.then((worker) => worker.retire())]));

const load = async (composed, ep: string) =>
  loadInto(await (started ??= startWorker()), blobs, composed, { ep, intra_op_num_threads: 1 });

async function added(checkpoint, quantize: 'none' | 'int8' | 'int4') {
  await call('add', { source: folderWith(tinyCheckpoint(checkpoint)), name: 'm', quantize });
  const manifest = (await host.host.store.model('m')).manifest as LanguageManifest;
  return [
    blobs,
    manifest,
    { start: 0, end: manifest.blocks.length, context: 64, slots: 2 },
  ] as const;
}

const graphIn = (bytes: Uint8Array) => graphOf(fromBinary(ModelProtoSchema, bytes));
const TWO_LAYERS = { config: { num_hidden_layers: 2 } };
const checkpoints = await allCheckpoints();
const titled = (start: string) => checkpoints.find(({ title }) => title.startsWith(start))!;

describe('one token at a time', () => {
  /** Two texts take turns. One outgrows its buffers, goes back, and starts anew. */
  const SCRIPT: Script = [
    ['a', 0, 14],
    ['a', 14, 1],
    ['a', 15, 1],
    ['b', 0, 1],
    ['a', 16, 1],
    ['b', 1, 1],
    ['a', 17, 9],
    ['a', 26, 1],
    ['a', 20, 1],
    ['b', 2, 1],
    ['a', 0, 3],
    ['a', 3, 1],
  ];
  async function errorOf(stage, composed, ep: string, script = SCRIPT) {
    const logitsOf = async (graphs, on: string) => play([await load(graphs, on)], stage[1], script);
    const expected = await logitsOf(await composeReference(...stage), 'cpu');
    return difference(await logitsOf(composed, ep), expected);
  }

  test.for([
    ['none', 1e-4, []],
    ['int4', 0.01, ['float16 products', 'float16 cache']],
  ] as const)("WebGPU's replays give the CPU's logits (%s)", async ([quantize, most, halved]) => {
    const stage = await added(TWO_LAYERS, quantize);
    const composed = await composeFor(...stage, WEBGPU);
    expect(composed.rewrites).toContain('graph capture');
    expect(composed.rewrites.filter((name) => name.includes('float16'))).toEqual(halved);
    const layout = { ...composed.layout, cache_lengths: [16, 64] };
    expect(await errorOf(stage, { ...composed, layout }, 'webgpu')).toBeLessThan(most);
  });

  // Attention works in tiles of 64 keys, and the gate's text ends within the first.
  test('a recording of a short text is right for a long one', async () => {
    const [, manifest, part] = await added(TWO_LAYERS, 'none');
    const stage = [blobs, manifest, { ...part, context: 256 }] as const;
    const script = [0, 31, 62, 93, 124, 155, 186].flatMap((start): Script => [
      ['a', start, 29],
      ['a', start + 29, 1],
      ['a', start + 30, 1],
    ]);
    const composed = await composeFor(...stage, WEBGPU);
    expect(composed.layout).toMatchObject({ captures: true, cache_lengths: [256] });
    expect(await errorOf(stage, composed, 'webgpu', script)).toBeLessThan(1e-4);
  });

  test("DirectML's attention is fused only in the form that its operator takes", async () => {
    const stage = await added(TWO_LAYERS, 'int4');
    const composed = await composeFor(...stage, DIRECTML);
    const [, chunk, single] = composed.graphs.map((graph) =>
      graphIn(graph).node.filter(({ opType }) => opType === 'GroupQueryAttention'),
    );
    expect([chunk.length, single.length]).toEqual([0, 2]);
    for (const { input, attribute } of single) {
      expect(input.filter(Boolean)).toHaveLength(7);
      expect(attribute.map(({ name }) => name)).toEqual(['num_heads', 'kv_num_heads', 'scale']);
    }
    expect(await errorOf(stage, composed, 'cpu')).toBeLessThan(5e-3);
    const plain = await composeFor(...stage, { ...DIRECTML, takes_plain_form: true });
    expect(plain.rewrites.join()).not.toMatch(/fused|products/);
  });

  test('a window rules out both', async () => {
    const config = { architectures: ['MistralForCausalLM'], model_type: 'mistral' };
    const stage = await added(
      { config: { ...config, num_hidden_layers: 1, sliding_window: 8 } },
      'int8',
    );
    for (const device of [WEBGPU, DIRECTML])
      expect((await composeFor(...stage, device)).rewrites.join()).not.toMatch(/fused|capture/);
  });
});

test("WebGPU ignores a cap on attention's scores, so a model with one is refused", async () => {
  await call('add', { source: fusedDecoder({ attributes: { softcap: 0.5 } }), name: 'm' });
  const manifest = (await host.host.store.model('m')).manifest as LanguageManifest;
  const part = { start: 0, end: manifest.blocks.length, context: 32, slots: 1 };
  const stored = await composeReference(blobs, manifest, part);
  const logitsOn = async (ep: string, layout) =>
    play([await load({ ...stored, layout }, ep)], manifest, [['a', 0, 9]]);
  const onGpu = await logitsOn('webgpu', { ...stored.layout, cache_on_device: true });
  expect(difference(onGpu, await logitsOn('cpu', stored.layout))).toBeGreaterThan(1e-3);
  await expect(composeFor(blobs, manifest, part, WEBGPU)).rejects.toThrow('caps its attention');
});

describe('the gate', () => {
  async function gateOutputs(stage, composed, ep: string) {
    const sample = await sampleRunFor(stage[0], stage[1], stage[2], undefined);
    return sample!.run(await load(composed, ep), new AbortController().signal);
  }
  const onCpu = async (stage) => gateOutputs(stage, await composeReference(...stage), 'cpu');

  test("refuses this driver's wrong attention, which the host avoids by short steps", async () => {
    const stage = await added(TWO_LAYERS, 'none');
    const outputs = await gateOutputs(stage, await composeFor(...stage, WEBGPU), 'webgpu');
    const { error } = deviationOf(outputs, await onCpu(stage));
    expect(error).toBeGreaterThan(toleranceOf(stage[1], stage[2], WEBGPU as never));
  });

  test('allows only quantised experts 15%, and refuses one expert that gives zeros', async () => {
    const checkpoint = titled('Qwen3-MoE, wide enough');
    const [, floats, whole] = await added(checkpoint, 'none');
    expect(toleranceOf(floats, whole, WEBGPU as never)).toBe(0.05);
    const expected = await onCpu(await added(checkpoint, 'int8'));
    const edit = (weights) => {
      for (const name of Object.keys(weights).filter((one) => one.endsWith('experts.down_proj'))) {
        const { values, shape } = weights[name];
        values.fill(0, 0, values.length / shape[0]);
      }
    };
    const broken = await added({ ...checkpoint, edit }, 'int8');
    const tolerance = toleranceOf(broken[1], broken[2], WEBGPU as never);
    expect(tolerance).toBe(0.15);
    expect(deviationOf(await onCpu(broken), expected).error).toBeGreaterThan(2 * tolerance);
  });
});

describe('float16', () => {
  const scaling = (name: string, factor: number) => ({
    ...TWO_LAYERS,
    edit(weights) {
      const tensor = weights[`model.layers.0.${name}.weight`];
      tensor.values = tensor.values.map((value) => value * factor);
    },
  });

  test("an MLP's values and a hidden state beyond its range stay right", async () => {
    // Gate and up reach thousands, and so their product millions.
    await added(scaling('post_attention_layernorm', 1000), 'int8');
    const [stage] = (await call('load', { model: 'm' })).stages;
    expect(stage).toMatchObject({ device: 'gpu', verified: 'cpu' });
    expect(stage.rewrites).toContain('float16 products');
  });

  test('a model that it gets wrong stays on the GPU in the plain form, also when loaded again', async () => {
    await added(scaling('self_attn.v_proj', 1e5), 'int8');
    for (let load = 0; load < 2; load++) {
      const { stages } = await call('load', { model: 'm' });
      expect(stages).toMatchObject([{ device: 'gpu', verified: 'cpu', refusals: [] }]);
      expect(stages[0].rewrites.join()).not.toMatch(/float16|capture/);
      expect(describeStages(stages)).toContain('plain form');
      await call('unload', { model: 'm' });
    }
  });

  test('a model like Gemma gets none on WebGPU, and only a cache of it on DirectML', async () => {
    const stage = await added(titled('Gemma 3 with defaults left out'), 'int8');
    const halved = async (device) =>
      (await composeFor(...stage, device)).rewrites.filter((name) => /float16|fused/.test(name));
    expect([await halved(WEBGPU), await halved(DIRECTML)]).toEqual([[], ['float16 cache']]);
  });
});

describe('experts on WebGPU', () => {
  test.for([
    ['softmax over all', 'none', 1e-5],
    ['biased and clamped', 'none', 1e-5],
    ['GELU, with scales', ['F16', 'F16', 'F32'], 1e-5],
    ['softmax over all', 'int4', 0.25],
    ['GELU, with scales', ['Q4_K', 'Q4_K', 'Q6_K'], 0.03],
    ['renormalised', ['Q5_K', 'Q4_K', 'Q8_0'], 0.03],
    ['biased and clamped', ['MXFP4', 'Q3_K', 'Q8_0'], 0.03],
  ] as const)("%s, in %s, gives the plain loops' numbers", async ([form, weights, most]) => {
    const { model, width, plain } = await expertLayer(
      blobs,
      { ...FORMS[form], width: 192 },
      weights as never,
    );
    const graphs = [await encodeModel(await withFusedExperts(model, blobs))];
    const stage = await load({ graphs }, 'webgpu');
    expect(Object.keys(stage.report.fallback_ops).join()).not.toContain('MoE');
    // One token takes another program than several.
    for (const tokens of [1, 30]) {
      const x = seededTensor('x', 'float32', [1, tokens, width], -1, 1);
      const all = numbersOf(x);
      const rows = Array.from({ length: tokens }, (_, at) =>
        all.slice(at * width, (at + 1) * width),
      );
      const expected = tensorOf('experts', 'float32', x.shape, rows.flatMap(plain));
      expect(difference(await stage.run([x]), [expected])).toBeLessThan(most);
    }
  });

  test('sizes and formats that it would get wrong are refused', async () => {
    for (const [weights, width, reason] of [
      ['int8', 128, 'rows have 64 weights, and it needs a multiple of 128'],
      [['Q8_0', 'F32', 'F32'], 128, "formats that don't go together"],
    ] as const) {
      const { model } = await expertLayer(
        blobs,
        { ...FORMS.renormalised, width },
        weights as never,
      );
      await expect(withFusedExperts(model, blobs)).rejects.toThrow(reason);
    }
  });

  test("a model in float32 gives transformers' tokens", async () => {
    const checkpoint = titled('Qwen3-MoE as published');
    await added(checkpoint, 'none');
    await expectTokens(host, 'm', checkpoint.recorded);
    const [stage] = (await host.status()).stages;
    expect(stage).toMatchObject({ device: 'gpu', weight_fraction_on_target: 1 });
    expect(stage.rewrites).toContain('fused experts');
  });

  test.for([
    ['int8', 0.04],
    ['int4', 0.35],
  ] as const)(
    'in %s they stay close to transformers, and take what is reserved',
    async ([quantize, most]) => {
      const checkpoint = titled('Qwen3-MoE, wide enough');
      const stage = await added(checkpoint, quantize);
      expect(await meanError(host, 'm', checkpoint.recorded)).toBeLessThan(most);
      const [{ device, rewrites }] = (await host.status()).stages;
      expect([device, rewrites.at(-1)]).toEqual(['gpu', 'graph capture']);

      const { node, initializer } = graphIn((await composeFor(...stage, WEBGPU)).graphs[0]);
      const read = node.flatMap(({ opType, input }) => (opType === 'QMoE' ? input : []));
      const held = initializer.filter(({ name }) => read.includes(name));
      const heldBytes = sum(held.map((tensor) => externalDataOf(tensor)!.length!));
      expect(sum(stage[1].blocks.map(fusedExpertBytes)) / heldBytes).toBeCloseTo(1, 2);
    },
  );
});

test('status and the window name the nodes that stay on the CPU', async (context) => {
  await added(HYBRIDS.lfm2, 'none');
  const { stages } = await call('load', { model: 'm' });
  // The text's length comes from its mask, in a type that WebGPU lacks.
  expect(stages[0].fallback_ops).toHaveProperty('ReduceSum');
  expect(describeStages(stages)).toMatch(/leaves to the CPU: .*ReduceSum/);

  const browser = await orSkip(context, () => launchChromium());
  context.onTestFinished(() => browser.close());
  const ui = await operate(await browser.newPage());
  await ui.page.goto(`${host.url}/#token=${host.home.identity().owner_token}`);
  await ui.open('Models');
  await ui.card('On this PC').getByText('m', { exact: true }).click();
  await ui.expectText(ui.card('Stages')).toMatch(/Fell back: .*ReduceSum/);
});
