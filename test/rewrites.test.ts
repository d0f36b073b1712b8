// Graphs are rewritten as for a device, run on the CPU, and compared with the unrewritten ones.
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, describe, expect, test } from 'vitest';
import { toFloat16 } from '../src/main/models/lower/float16.ts';
import { composeFor, composeReference } from '../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../src/main/models/manifest.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { graphOf, portsOfGraph } from '../src/main/models/ports.ts';
import { encodeModel } from '../src/main/models/serialization.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { inFloat32, loadInto, play, startWorker, type Script } from './support/device-stage.ts';
import { folderWith } from './support/folders.ts';
import { longs, nodes, scalar, weight } from './support/graph-text.ts';
import { dense, makeNode, onnx, stockOutputs, X } from './support/graphs.ts';
import { startHost } from './support/host.ts';
import { difference } from './support/in-stages.ts';
import { SHORT } from './support/reference.ts';
import { tinyCheckpoint, VARIANTS } from './support/tiny-checkpoint.ts';
import { fusedDecoder, unfusedDecoder } from './support/tiny-decoders.ts';
import { hybridFiles, hybridGraph, type Hybrid } from './support/tiny-hybrids.ts';

const DIRECTML = { ep: 'dml', type: 'gpu' } as const;
const WEBGPU = { ep: 'webgpu', type: 'gpu' } as const;
const FLOAT32_NPU = { ep: 'other', type: 'npu' } as const;
const FLOAT16_NPU = { ep: 'openvino', type: 'npu' } as const;
const QUALCOMM = { ep: 'qnn', type: 'npu' } as const;
const QDQ_NPU = { ep: 'vitisai', type: 'npu', id: 'vitisai-plugin:npu:1022:1502' } as const;

/** A quantised model's keys and values are rounded to float16. */
const WITH_FLOAT16_CACHE = 2e-3;
/** On a GPU, so are the inputs and results of most of its products. */
const WITH_FLOAT16_PRODUCTS = 5e-3;
/** On the CPU, a quantised head rounds its input to 8 bits, which the reference doesn't. */
const WITH_HEAD_ON_CPU = 0.02;

const { host, call, close } = await startHost();
const { blobs } = host.store;
const workers = await Promise.all([startWorker(), startWorker(), startWorker()]);
afterAll(() => Promise.all([close(), ...workers.map((worker) => worker.retire())]));

async function imported(source: string, quantize?: 'none' | 'int4') {
  const { name } = await call('add', { source, quantize });
  return (await host.store.model(name)).manifest;
}

const decode = (graph: Uint8Array) => fromBinary(ModelProtoSchema, graph);
const operatorsOf = (graph: Uint8Array) => graphOf(decode(graph)).node.map(({ opType }) => opType);

describe('a decoder', () => {
  const CONTEXT = 100;
  const SCRIPT: Script = [
    // A whole chunk and a padded one, a second chunk, and decode steps.
    ['a', 0, 70],
    ['b', 0, 1],
    ['a', 70, 9],
    ['a', 79, 1],
    ['b', 1, 30],
    ['a', 80, 1],
    // Rewinds, a padded chunk that would reach past the cache, and the last position.
    ['a', 40, 1],
    ['a', 41, 58],
    ['b', 31, 1],
    ['a', 99, 1],
    ['a', 0, 3],
    ['b', 20, 2],
  ];
  const partOf = (start: number, end: number) => ({ start, end, context: CONTEXT, slots: 2 });
  const load = (index: number, composed) =>
    loadInto(workers[index], blobs, composed, { ep: 'cpu', intra_op_num_threads: 1 });

  async function decoderFrom(source: string, quantize?: 'none' | 'int4', script = SCRIPT) {
    const manifest = (await imported(source, quantize)) as LanguageManifest;
    const whole = partOf(0, manifest.blocks.length);
    const reference = await load(0, await composeReference(blobs, manifest, whole));
    const expected = await play([reference], manifest, script);
    const compose = (device, part = whole) => composeFor(blobs, manifest, part, device);
    /** How far the logits are off, with the model cut before the blocks `cuts`. */
    async function errorOn(device, ...cuts: number[]) {
      const stages = [0, ...cuts].map(async (start, index) =>
        load(index, await compose(device, partOf(start, cuts[index] ?? whole.end))),
      );
      return difference(await play(await Promise.all(stages), manifest, script), expected);
    }
    return { manifest, compose, errorOn };
  }

  const checkpoint = (variant: keyof typeof VARIANTS, changes = {}) => {
    const { config } = VARIANTS[variant] as { config?: object };
    const small = { num_hidden_layers: 2, max_window_layers: 1 };
    return folderWith(tinyCheckpoint({ config: { ...config, ...small, ...changes } }));
  };

  test.each([
    ['llama, tied, bf16, in three shards', 'int4'],
    ['llama with heads of 8, f16', 'none'],
    ['qwen2, sliding in its upper layers', 'none'],
    ['qwen3', 'none'],
  ] as const)('%s (%s) is the same, whole and in stages', async (variant, quantize) => {
    const { errorOn, compose } = await decoderFrom(checkpoint(variant), quantize);
    const most = quantize === 'none' ? 1e-4 : WITH_FLOAT16_CACHE;
    expect(await errorOn(DIRECTML)).toBeLessThan(
      quantize === 'none' ? most : WITH_FLOAT16_PRODUCTS,
    );
    expect(await errorOn(WEBGPU)).toBeLessThan(1e-4);
    for (const device of quantize === 'none' ? [] : [DIRECTML, FLOAT32_NPU])
      expect(await inFloat32(() => errorOn(device))).toBeLessThan(1e-4);
    // The embedding alone, the layers, and the head alone.
    expect(await errorOn(FLOAT32_NPU, 1, 3)).toBeLessThan(most);
    // test/by-channel.test.ts has its first form, which rounds quantised weights anew.
    expect(await errorOn({ ...FLOAT16_NPU, takes_plain_form: true }, 2)).toBeLessThan(0.01);
    expect(await errorOn(QUALCOMM, 2)).toBeLessThan(quantize === 'none' ? 0.01 : WITH_HEAD_ON_CPU);

    // The first graph is the embedding's, which the CPU runs as it is stored.
    for (const graph of (await compose(FLOAT16_NPU)).graphs.slice(1)) {
      const fused = operatorsOf(graph).filter((name) => /Attention|Rotary|Skip/.test(name));
      expect(fused).toEqual([]);
      const { inputs } = portsOfGraph(decode(graph));
      expect(new Set(inputs.flatMap(({ shape }) => shape!.map((size) => typeof size)))).toEqual(
        new Set(['number']),
      );
      // Only the hidden state comes in float32.
      expect(inputs.filter(({ dtype }) => dtype === 'float32')).toHaveLength(1);
    }
  });

  test('rows that end in a part of a group are lengthened, for Qualcomm to an even count', async () => {
    const source = checkpoint('llama', { intermediate_size: 352 });
    const { errorOn, compose } = await decoderFrom(source, 'int4');
    expect(await errorOn(WEBGPU)).toBeLessThan(1e-4);
    expect(await inFloat32(() => errorOn(DIRECTML))).toBeLessThan(1e-4);
    expect(await errorOn(QUALCOMM)).toBeLessThan(WITH_HEAD_ON_CPU);
    const lengthsOn = async (device) =>
      graphOf(decode((await compose(device)).graphs[1]))
        .node.filter(({ name }) => name.endsWith('down_proj'))
        .map(({ attribute }) => attribute.find(({ name }) => name === 'K')!.i);
    expect(await lengthsOn(DIRECTML)).toEqual([384n, 384n]);
    // The last layer's has 8 bits, and no zero points.
    expect(await lengthsOn(QUALCOMM)).toEqual([512n, 384n]);
  });

  test.each([
    [
      'a scale, a soft cap and a window',
      { attributes: { scale: 0.1, softcap: 3, local_window_size: 7n } },
    ],
    ['interleaved, partial rotary', { attributes: { rotary_interleaved: 1n }, pairs: 8 }],
    ['rotary nodes', { rotary: { interleaved: 1n, rotary_embedding_dim: 16n }, pairs: 8 }],
    ['other tables for long texts', { longFrom: CONTEXT }],
  ])('fused attention with %s is the same in plain operators', async (_, options) => {
    const { errorOn, compose } = await decoderFrom(fusedDecoder(options));
    expect(await errorOn(DIRECTML)).toBeLessThan(1e-4);
    expect(await errorOn(FLOAT32_NPU)).toBeLessThan(1e-4);
    expect(await errorOn(QUALCOMM)).toBeLessThan(0.01);
    const operators = (await compose(DIRECTML)).graphs.flatMap(operatorsOf);
    expect(operators.filter((name) => /Attention|Rotary|If/.test(name))).toEqual([]);
  });

  test("Qualcomm's graphs leave attention and the head to the CPU, and serve a cache of any length", async () => {
    const source = checkpoint('qwen3', { max_position_embeddings: 4096 });
    const manifest = (await imported(source, 'none')) as LanguageManifest;
    const part = { ...partOf(0, manifest.blocks.length), context: 2048 };
    const composed = await composeFor(blobs, manifest, part, QUALCOMM);
    expect(composed.layout).toMatchObject({
      cache_lengths: [512, 2048],
      fixed: {
        segments: [{ on_cpu: true }, { graphs: [{ tokens: 64 }, { tokens: 1 }] }, { on_cpu: true }],
      },
    });
    expect(composed.rewrites).toEqual(
      expect.arrayContaining(['attention on the CPU', 'head on the CPU', 'flat norms']),
    );
    // The cache grows within a step, and shrinks again.
    const script: Script = [
      ['a', 0, 250],
      ['a', 250, 250],
      ['a', 500, 30],
      ['a', 530, 1],
      ['a', 20, 2],
    ];
    const reference = await load(0, await composeReference(blobs, manifest, part));
    const expected = await play([reference], manifest, script);
    const logits = await play([await load(0, composed)], manifest, script);
    expect(difference(logits, expected)).toBeLessThan(0.01);
  });

  test('attention with a head sink runs beside Qualcomm, since the CPU computes it', async () => {
    const { errorOn } = await decoderFrom(fusedDecoder({ sinks: true }));
    expect(await errorOn(QUALCOMM)).toBeLessThan(0.01);
  });

  test('a prompt has the same scores and hidden state with fixed shapes', async () => {
    for (const source of [checkpoint('llama'), unfusedDecoder()]) {
      const { manifest, compose } = await decoderFrom(source, 'none');
      const { name, dtype } = manifest.token_input;
      const step = {
        ...{ sequence: 'a', position: 0, length: 4, hidden_state: true },
        scoring: { targets: [6, 7, 8, 9], top: 0, named: [] },
        tensors: [tensorOf(name, dtype, [1, 4], [5, 6, 7, 8])],
      };
      const resultOn = async (device) => {
        const stage = await load(0, await compose(device));
        await stage.claim('a');
        return (await stage.step([step], 0))[0];
      };
      const [cpu, npu] = [await resultOn({ ep: 'cpu', type: 'cpu' }), await resultOn(FLOAT32_NPU)];
      expect([cpu.scores!.length, cpu.tensors.length]).toEqual([4, 1]);
      expect(npu.scores).toMatchObject(
        cpu.scores!.map(({ token }) => ({ token: [token[0], expect.closeTo(token[1], 3)] })),
      );
      expect(difference(npu.tensors, cpu.tensors)).toBeLessThan(1e-4);
    }
  });

  test('draft tokens are checked alike with fixed shapes', async () => {
    const { manifest, compose } = await decoderFrom(folderWith(tinyCheckpoint()), 'none');
    const { name, dtype } = manifest.token_input;
    const sampling = {
      ...{ temperature: 0, top_k: 0, top_p: 1, min_p: 0, repetition_penalty: 1 },
      ...{ seen: [], bias: [], draw: 0 },
    };
    const { prompt_ids: prompt, output_ids: right } = SHORT;
    const drafted = [right[0], right[1], right[2] ^ 1, right[3]];
    const ids = [...prompt, ...drafted];
    const step = {
      ...{ sequence: 'a', position: 0, length: ids.length, sampling },
      draft: drafted.map((token) => ({ token, penalty: 0, draw: 0 })),
      tensors: [tensorOf(name, dtype, [1, ids.length], ids)],
    };
    for (const device of [{ ep: 'cpu', type: 'cpu' }, FLOAT32_NPU]) {
      const stage = await load(0, await compose(device));
      await stage.claim('a');
      expect(await stage.step([step], 0)).toMatchObject([
        { earlier: right.slice(0, 2), token: right[2] },
      ]);
    }
  });

  test('attention that is not fused is the same over a padded cache', async () => {
    const { errorOn, compose } = await decoderFrom(unfusedDecoder());
    expect(await errorOn(DIRECTML)).toBeLessThan(1e-4);
    expect(await errorOn(FLOAT32_NPU)).toBeLessThan(1e-4);
    expect(await errorOn(FLOAT16_NPU)).toBeLessThan(0.01);
    expect(await errorOn(QUALCOMM)).toBeLessThan(0.01);
    expect((await compose(FLOAT16_NPU)).rewrites).toEqual(
      expect.arrayContaining(['finite masks', 'rotary tables', 'padded cache', 'float16']),
    );
  });

  const hybrid = (form?: Hybrid) => folderWith(hybridFiles({ 'model.onnx': hybridGraph(form) }));
  // Recurrent state goes back only to the start of the last step, or of the text.
  const FORWARD: Script = [
    ['a', 0, 3],
    ['b', 0, 70],
    ['a', 3, 66],
    ['b', 70, 1],
    ['a', 69, 5],
    ['a', 69, 2],
    ['b', 0, 2],
  ];

  test('linear attention and short convolutions are the same in plain operators', async () => {
    const { errorOn, compose } = await decoderFrom(hybrid({ hasSkip: true }), undefined, FORWARD);
    expect(await errorOn(DIRECTML)).toBeLessThan(1e-4);
    expect(await errorOn(WEBGPU)).toBeLessThan(1e-4);
    const operators = (await compose(DIRECTML)).graphs.flatMap(operatorsOf);
    expect(operators.filter((name) => /Attention|Rotary|State|Gated/.test(name))).toEqual([]);
    for (const device of [FLOAT16_NPU, QUALCOMM])
      await expect(compose(device)).rejects.toThrow(/linear attention would gather float16/);
  });

  test('a hybrid is the same in stages, and its convolutions in float16', async () => {
    const linear = await decoderFrom(hybrid(), undefined, FORWARD);
    expect(await linear.errorOn(FLOAT32_NPU, 2, 3)).toBeLessThan(1e-4);
    for (const isPlain of [false, true]) {
      const source = hybrid({ lacksLinearAttention: true, isPlain });
      const { errorOn } = await decoderFrom(source, undefined, FORWARD);
      expect(await errorOn(FLOAT16_NPU, 2)).toBeLessThan(0.01);
    }
  });

  test('two tensors may cross the cut before a stage of fixed shapes', async () => {
    const { errorOn } = await decoderFrom(hybrid({ hasSkip: true }), undefined, FORWARD);
    expect(await errorOn(FLOAT32_NPU, 2)).toBeLessThan(1e-4);
  });

  test.each([
    [/through the tokens in a Scan/, () => hybrid({ isPlain: true })],
    [/computes with "attention_mask" outside/, () => hybrid({ slicesMask: true })],
    [/uses "head_sink"/, () => fusedDecoder({ sinks: true })],
    [/table "cos" changes with the length/, () => fusedDecoder({ longFrom: CONTEXT - 1 })],
    [/no input "position_ids"/, () => unfusedDecoder({ hasPositions: false })],
  ])('that has no fixed form is refused: %s', async (message, folder) => {
    const manifest = await imported(folder());
    await expect(
      composeFor(blobs, manifest, partOf(0, manifest.blocks.length), DIRECTML),
    ).rejects.toMatchObject({
      code: 'architecture_unsupported',
      message: expect.stringMatching(message),
    });
  });

  test('refuses a step past its fixed length, and the sequence goes on unharmed', async () => {
    const { manifest, compose } = await decoderFrom(checkpoint('llama'), 'none');
    for (const device of [DIRECTML, FLOAT32_NPU]) {
      const stage = await load(0, await compose(device));
      const step = (position: number, length: number) =>
        play([stage], manifest, [['a', position, length]]);
      await step(0, 90);
      const before = await step(90, 10);
      for (const [position, length] of [
        [100, 1],
        [90, 11],
        [0, 101],
      ]) {
        await expect(step(position, length)).rejects.toMatchObject({ code: 'context_exceeded' });
      }
      expect(difference(await step(90, 10), before)).toBe(0);
    }
  });
});

describe('any graph', () => {
  const rows = (...parameters: [ReturnType<typeof nodes>, ReturnType<typeof weight>[]]) =>
    onnx({ x: ['float32', ['rows', 64]] }, { y: ['float32', null] }, ...parameters);

  async function rewriter(graph: Uint8Array) {
    const manifest = await imported(folderWith({ 'm.onnx': graph }));
    const part = { start: 0, end: manifest.blocks.length, context: 0, slots: 0 };
    const expected = await stockOutputs(graph, [X]);
    /** Also checks that the rewritten graph computes the same. */
    return async (device, shape = [2, 64]) => {
      const composed = await composeFor(blobs, manifest, part, device, { x: shape });
      const { run } = await loadInto(workers[0], blobs, composed, { ep: 'cpu' });
      expect(difference(await run([X]), expected)).toBeLessThan(1e-5);
      const [bytes] = composed.graphs;
      return { ...composed, run, operators: operatorsOf(bytes), ...graphOf(decode(bytes)) };
    };
  }

  test('gets fixed shapes where the device needs them, and then refuses others', async () => {
    const rewrite = await rewriter(dense());
    expect(await rewrite(WEBGPU)).toMatchObject({ shapes: null, rewrites: [] });
    const { shapes, run } = await rewrite(DIRECTML);
    expect(shapes).toEqual({ x: [2, 64] });
    const longer = tensorOf('x', 'float32', [3, 64], new Float32Array(3 * 64));
    await expect(run([longer])).rejects.toThrow(/Got: 3 Expected: 2/);
    await expect(rewrite(DIRECTML, [2, 63])).rejects.toThrow(/can't have the shape \[2, 63\]/);
  });

  test("loses DirectML's blockers, but keeps an allowzero that matters", async () => {
    const levels = Array.from({ length: 64 * 32 }, (_, index) => (index * 37) % 256);
    const sizes = { K: 64n, N: 64n, bits: 4n, block_size: 32n };
    const rewrite = await rewriter(
      rows(
        nodes(
          `product = com.microsoft:MatMulNBits x levels scales   bias
           flat = Reshape product any_length
           none = Slice x zero zero
           empty = Reshape none zero
           y = Concat flat empty`,
          { product: sizes, flat: { allowzero: 1n }, empty: { allowzero: 1n }, y: { axis: 0n } },
        ),
        [
          inlineTensor(tensorOf('levels', 'uint8', [64, 2, 16], levels)),
          weight('scales', 64, 2),
          weight('bias', 64),
          longs('any_length', [-1]),
          longs('zero', [0]),
        ],
      ),
    );
    const { node } = await rewrite(DIRECTML);
    expect(node.find(({ opType }) => opType === 'MatMulNBits')!.input).toHaveLength(3);
    const reshapes = node.filter(({ opType }) => opType === 'Reshape');
    expect(reshapes.map(({ attribute }) => attribute.length)).toEqual([0, 1]);
  });

  test("has ONNX Runtime's fused operators spelt out for a plugin", async () => {
    const rewrite = await rewriter(
      rows(
        nodes(
          `tokens = Unsqueeze x first_axis
           a = com.microsoft:FusedMatMul tokens w
           b = com.microsoft:BiasGelu a bias
           c = com.microsoft:SkipLayerNormalization a b gain shift bias
           d = com.microsoft:FastGelu c bias
           y = com.microsoft:SkipSimplifiedLayerNormalization c d gain bias`,
          { a: { transB: 1n } },
        ),
        [
          longs('first_axis', [0]),
          weight('w', 64, 64),
          ...['bias', 'gain', 'shift'].map((name) => weight(name, 64)),
        ],
      ),
    );
    const { operators } = await rewrite(FLOAT32_NPU);
    expect(operators.filter((name) => /Fused|Bias|Skip|Fast/.test(name))).toEqual([]);
  });

  test('has its RMS norms fused for float16, whose range their squares would pass', async () => {
    const rewrite = await rewriter(
      rows(
        nodes(
          `large = Mul x thousand
           squares = Pow large two
           mean = ReduceMean squares last_axis
           sum = Add mean epsilon
           root = Sqrt sum
           inverse = Div one root
           normed = Mul large inverse
           y = Mul gain normed`,
        ),
        [
          ...Object.entries({ thousand: 1000, two: 2, one: 1, epsilon: 5000 }).map(
            ([name, value]) => scalar(name, value),
          ),
          longs('last_axis', [-1]),
          weight('gain', 64),
        ],
      ),
    );
    expect((await rewrite(FLOAT16_NPU)).operators).toEqual(['Mul', 'SimplifiedLayerNormalization']);
  });

  test('in float16 is near the same, and keeps the types of its ports', async () => {
    const half = await encodeModel(toFloat16(decode(dense()), new Set()));
    const error = difference(await stockOutputs(half, [X]), await stockOutputs(dense(), [X]));
    expect(error).toBeGreaterThan(1e-5);
    expect(error).toBeLessThan(2e-3);
  });

  test('that is QDQ keeps its form', async () => {
    const quantised = [
      ...nodes(
        `levels = QuantizeLinear x scale middle
         rounded = DequantizeLinear levels scale middle`,
      ),
      makeNode('com.microsoft:FusedMatMul', ['rounded', 'w'], ['y'], { transB: 1n }),
    ];
    const middle = inlineTensor(tensorOf('middle', 'uint8', [], [128]));
    const rewrite = await rewriter(
      rows(quantised, [scalar('scale', 1 / 256), middle, weight('w', 64, 64)]),
    );
    for (const device of [QDQ_NPU, FLOAT16_NPU]) {
      expect(await rewrite(device)).toMatchObject({ node: quantised, rewrites: ['fixed shapes'] });
    }
  });
});
