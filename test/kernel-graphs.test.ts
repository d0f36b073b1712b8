// Graphs are lowered to our kernels, run in real workers, and compared with the runtime's operators.
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, afterEach, describe, expect, test, vi } from 'vitest';
import {
  composeAsStored,
  composeForKernels,
  composeReference,
} from '../src/main/models/lower/for-device.ts';
import { withKernels } from '../src/main/models/lower/kernels.ts';
import type { LanguageManifest } from '../src/main/models/manifest.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { graphOf } from '../src/main/models/ports.ts';
import { encodeModel } from '../src/main/models/serialization.ts';
import { narrow, widen } from '../src/main/network/loans/activations.ts';
import { mostPagesOf } from '../src/shared/decoder/state.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { sum } from '../src/shared/lists.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import { DTYPES } from '../src/shared/tensor.ts';
import { Runtime } from '../src/worker/runtime/library.ts';
import { PagedKv } from '../src/worker/state/paged-kv.ts';
import { PooledRecurrentState } from '../src/worker/state/pooled-recurrent.ts';
import { loadInto, play, startWorker, type Script } from './support/device-stage.ts';
import { draftFrom } from './support/drafts.ts';
import { folderWith } from './support/folders.ts';
import { nodes, quantizedProduct, weight } from './support/graph-text.ts';
import { makeNode, onnx, stockOutputs } from './support/graphs.ts';
import { startHost } from './support/host.ts';
import { difference } from './support/in-stages.ts';
import { HYBRIDS, tinyCheckpoint, VARIANTS, WINDOWED } from './support/tiny-checkpoint.ts';
import { fusedDecoder } from './support/tiny-decoders.ts';

// It configures koffi, which can't be done once a worker's start has loaded a library.
const runtime = new Runtime();
const { host, call, close } = await startHost({ parallel: 4 });
const { blobs } = host.store;
const workers = await Promise.all([startWorker(), startWorker()]);
afterAll(() => Promise.all([close(), ...workers.map((worker) => worker.retire())]));
afterEach(() => void vi.restoreAllMocks());

const decode = (graph: Uint8Array) => fromBinary(ModelProtoSchema, graph);
const operatorsOf = (graph: Uint8Array) => graphOf(decode(graph)).node.map(({ opType }) => opType);
const load = (index: number, composed) =>
  loadInto(workers[index], blobs, composed, { kernels: instructionSet(), intra_op_num_threads: 2 });

describe('a plain graph', () => {
  async function errorOf(products, further = '', constants = [], dtype = 'float32' as const) {
    const model = onnx(
      { x: [dtype, ['rows', 200]] },
      { y: [dtype, null] },
      [...products.map(({ node }) => node), ...(further ? nodes(further) : [])],
      [...products.flatMap(({ weights }) => weights), ...constants],
    );
    const graph = await encodeModel(withKernels(decode(model))!.model);
    const stage = await load(0, { graphs: [graph] });
    const errors: number[] = [];
    for (const rows of [1, 3, 20]) {
      const inputs = [seededTensor('x', dtype, [rows, 200], -1, 1)];
      errors.push(difference(await stage.run(inputs), await stockOutputs(model, inputs)));
    }
    return { error: Math.max(...errors), operators: operatorsOf(graph) };
  }

  test.each([
    { bits: 4, block_size: 16, zeros: 'packed' },
    { bits: 4, block_size: 64, zeros: 'float', bias: true },
    { bits: 4, block_size: 256 },
    { bits: 8, block_size: 32, zeros: 'packed' },
    { bits: 8, block_size: 128 },
    { bits: 2, block_size: 32, zeros: 'packed' },
    { bits: 2, block_size: 64 },
    { bits: 4, block_size: 32, bias: true, dtype: 'float16' },
  ] as const)("%o is read as the runtime's MatMulNBits reads it", async (format) => {
    const product = quantizedProduct('x', 'y', { K: 200, N: 37, ...format });
    const { error, operators } = await errorOf([product], '', [], format.dtype);
    expect(operators.filter((name) => name !== 'Cast')).toEqual(['Linear']);
    expect(error).toBeLessThan(0.01);
  });

  // The path for one row goes through such a depth in several spans.
  test.each([4, 8])('a deep row with %i bits is the same alone as in a batch', async (bits) => {
    const K = 33_000;
    const { node, weights } = quantizedProduct('x', 'y', { K, N: 19, bits, zeros: 'packed' });
    const model = onnx({ x: ['float32', ['rows', K]] }, { y: ['float32', null] }, [node], weights);
    const stage = await load(0, { graphs: [await encodeModel(withKernels(decode(model))!.model)] });
    const x = seededTensor('x', 'float32', [12, K], -1, 1);
    const [batch] = await stage.run([x]);
    const [alone] = await stage.run([{ ...x, shape: [1, K], data: x.data.subarray(0, 4 * K) }]);
    expect(numbersOf(alone)).toEqual(numbersOf(batch).slice(0, 19));
  });

  test('biases and a gate go into the product, and what else reads a part still gets it', async () => {
    const products = ['g', 'u'].map((name) => quantizedProduct('x', name, { K: 200, N: 40 }));
    const biases = [weight('b', 40), weight('c', 40)];
    const gated = 'gb = Add b g\nub = Add u c\ns = Sigmoid gb\nsilu = Mul s gb\nm = Mul ub silu\n';
    const fused = await errorOf(products, `${gated}y = Neg m`, biases);
    expect(fused.operators).toEqual(['Linear', 'Neg']);
    expect(fused.error).toBeLessThan(0.02);
    expect((await errorOf(products, `${gated}y = Sub m silu`, biases)).error).toBeLessThan(0.02);
    // This one is added to each row, and not to each column.
    const column = [weight('b', 1, 1, 1)];
    expect((await errorOf([products[0]], 'y = Add g b', column)).operators).toContain('Add');
  });
});

describe('a layer written by hand', () => {
  /** `x` is projected to a query, a key and a value, and `then` makes `y` of `output`. `cut` crosses a cut. */
  async function errorOf(dtype: 'float32' | 'float16', then: string, cut: string) {
    const products = [
      quantizedProduct('x', 'packed', { K: 32, N: 96, dtype }),
      quantizedProduct('attended', 'output', { K: 32, N: 32, dtype }),
    ];
    const sides = ['key', 'value'];
    const caches = (prefix: string) =>
      Object.fromEntries(sides.map((side) => [prefix + side, [dtype, ['batch', 1, prefix, 32]]]));
    const attention = makeNode(
      'com.microsoft:GroupQueryAttention',
      ['packed', '', '', 'past_key', 'past_value', 'last', 'total'],
      ['attended', 'present_key', 'present_value'],
      { num_heads: 1n, kv_num_heads: 1n, scale: 0.02 },
    );
    const model = onnx(
      { x: [dtype, ['batch', 'tokens', 32]], ...caches('past_') },
      { y: [dtype, null], ...caches('present_') },
      [products[0].node, attention, products[1].node, ...nodes(then)],
      [
        ...products.flatMap(({ weights }) => weights),
        inlineTensor(tensorOf('last', 'int32', [1], [4])),
        inlineTensor(tensorOf('total', 'int32', [], [5])),
        weight('norm', 32),
      ],
    );
    const state = sides.map((side) => ({
      ...{ kind: 'kv' as const, past: `past_${side}`, present: `present_${side}` },
      ...{ dtype, heads: 1, size: 32 },
    }));
    const layout = {
      ...{ context: 16, slots: 1, inputs: ['x'], outputs: ['y'], feeds: [], state },
      ...{ in_place: true, batches: true, logits: null },
    };
    const outputOf = async (graph: Uint8Array, layout) => {
      const stage = await load(0, { graphs: [graph], layout });
      await stage.claim('a');
      const tensors = [seededTensor('x', dtype, [1, 5, 32], -1, 1)];
      return (await stage.step([{ sequence: 'a', position: 0, length: 5, tensors }], 0))[0].tensors;
    };
    const lowered = withKernels(decode(model), layout, new Map([[cut, DTYPES[dtype].onnx]]))!;
    expect(graphOf(lowered.model).node.map(({ opType }) => opType)).toEqual(
      expect.arrayContaining(['Attention', 'Round']),
    );
    const own = await outputOf(await encodeModel(lowered.model), lowered.layout);
    return difference(own, await outputOf(model, layout));
  }

  test('may be in float16', async () => {
    expect(await errorOf('float16', 'y = Neg output', 'output')).toBeLessThan(0.03);
  });

  test('may end in a norm, whose output crosses a cut', async () => {
    const normed = 'y = SimplifiedLayerNormalization output norm';
    expect(await errorOf('float32', normed, 'y')).toBeLessThan(0.03);
  });
});

describe('a decoder', () => {
  const CONTEXT = 500;
  async function decoderFrom(source: string, quantize?: string) {
    const { name } = await call('add', { source, quantize });
    const manifest = (await host.store.model(name)).manifest as LanguageManifest;
    const partOf = (start = 0, end = manifest.blocks.length) =>
      ({ start, end, context: CONTEXT, slots: 4 }) as const;
    const lower = (...range: number[]) => composeForKernels(blobs, manifest, partOf(...range));
    /** How far our logits are from those without any rounding, and how far the runtime's own are. */
    async function errorsIn(script: Script) {
      const logitsOf = async (composed) => play([await load(0, await composed)], manifest, script);
      const exact = await logitsOf(composeReference(blobs, manifest, partOf()));
      // These tiny models magnify a rounding here and there, so the mean over the steps says more than the worst.
      const errorOf = async (composed) =>
        sum((await logitsOf(composed)).map((own, step) => difference([own], [exact[step]]))) /
        script.length;
      return [await errorOf(lower()), await errorOf(composeAsStored(blobs, manifest, partOf()))];
    }
    return { name, manifest, lower, errorsIn };
  }
  const checkpoint = (variant: { config?: object }, changes = {}) =>
    folderWith(tinyCheckpoint({ ...variant, config: { ...variant.config, ...changes } }));
  const TWO_LAYERS = { num_hidden_layers: 2, max_window_layers: 1 };

  test.each([
    ['int8', 'GatherBlockQuantized', [0, 2]],
    ['int4', 'Lookup', [1]],
  ] as const)(
    'maps the %s table of a tied head and embedding once',
    async (bits, lookup, places) => {
      const source = checkpoint({}, { ...TWO_LAYERS, tie_word_embeddings: true });
      const { node } = graphOf(
        decode((await (await decoderFrom(source, bits)).lower())!.graphs[0]),
      );
      const { input } = node.find(({ opType }) => opType === lookup)!;
      const head = node.findLast(({ opType }) => opType === 'Linear')!;
      expect(head.input).toEqual(expect.arrayContaining(places.map((place) => input[place])));
    },
  );

  /** Chunks over several pages, single tokens, rewinds, and the last position. */
  const SCRIPT: Script = [
    ['a', 0, 70],
    ['b', 0, 1],
    ['a', 70, 9],
    ['b', 1, 130],
    ['a', 79, 1],
    ['a', 63, 1],
    ['a', 64, 256],
    ['b', 131, 1],
    ['a', 320, 179],
    ['a', 499, 1],
    ['a', 0, 3],
    ['b', 20, 2],
  ];

  test.each([
    ['llama, tied, bf16, in three shards', 'int4'],
    ['llama with heads of 8, f16', 'int8'],
    ['qwen2, sliding in its upper layers', 'int4'],
    ['qwen3', 'int8'],
    ['qwen3_5', 'int8'],
    ['lfm2 in its first form, tied, with biases', 'int8'],
  ])("%s (%s) is as exact as with the runtime's kernels", async (variant, quantize) => {
    const hybrid = HYBRIDS[variant];
    const source = hybrid ? checkpoint(hybrid) : checkpoint(VARIANTS[variant], TWO_LAYERS);
    const { errorsIn, lower } = await decoderFrom(source, quantize);
    expect((await lower())!.layout).toMatchObject({ state: [], packs: true });
    // Recurrent state goes back only to the start of its last step.
    const [own, runtime] = await errorsIn(
      hybrid ? SCRIPT.slice(0, 5).concat([['a', 79, 3]]) : SCRIPT,
    );
    expect(own).toBeLessThan(1.5 * runtime);
  });

  test('a layer is five nodes after its input is rounded, and float32 weights are left to the runtime', async () => {
    const source = checkpoint({}, { num_hidden_layers: 3 });
    const { graphs } = (await (await decoderFrom(source, 'int8')).lower(1, 2))!;
    expect(operatorsOf(graphs[0]).join(' ')).toBe('Round Linear Attention Linear Linear Linear');
    expect(await (await decoderFrom(source, 'none')).lower()).toBeUndefined();
  });

  // These small scales keep the softmax flat, so that rounding the queries moves it little.
  test.each([
    { sinks: true, attributes: { scale: 0.02, local_window_size: 3n } },
    { attributes: { scale: 0.02, smooth_softmax: 1n, local_window_size: 2n } },
    { attributes: { scale: 0.1, softcap: 0.5 } },
    { pairs: 8, attributes: { scale: 0.1, rotary_interleaved: 1n } },
    { rotary: {}, attributes: { scale: 0.1 } },
    { longFrom: 100, attributes: { scale: 0.1 } },
  ])("an export with %o gives the runtime's logits", async (options) => {
    const { errorsIn, lower } = await decoderFrom(fusedDecoder({ ...options, isQuantized: true }));
    expect(operatorsOf((await lower())!.graphs[0])).toContain('Attention');
    const [own] = await errorsIn(SCRIPT);
    expect(own).toBeLessThan(0.002);
  });

  test("a window goes on from its last prompt's end, after a long answer that is dropped", async () => {
    const source = checkpoint(WINDOWED['a window in the upper layers, with heads of 8']);
    const { name } = await decoderFrom(source, 'int4');
    const text = Array.from({ length: 130 }, (_, at) => (at * at * 7 + 11) % 256);
    const ask = (input_ids: number[], fields: object) =>
      call('chat', { model: name, input_ids, temperature: 0, ignore_eos: true, ...fields });
    await ask(text.slice(0, 100), { max_tokens: 330 });
    const cached = await ask(text, { max_tokens: 12 });
    const fresh = await ask(text, { max_tokens: 12, cache_prompt: false });
    expect([cached.cached_tokens, cached.output_ids]).toEqual([100, fresh.output_ids]);
    await call('unload', { model: name });
  });

  describe.each([
    ['llama', VARIANTS.llama, 'int4'],
    ['qwen3', VARIANTS.qwen3, 'int8'],
    ['a window', WINDOWED['a window in the upper layers, with heads of 8'], 'int4'],
    ['qwen3_5', HYBRIDS.qwen3_5, 'int4'],
    ['lfm2', HYBRIDS.lfm2, 'int4'],
  ])('%s', async (_, variant, quantize) => {
    const { name, manifest, lower } = await decoderFrom(checkpoint(variant), quantize);
    const textOf = (sequence: number) =>
      Array.from({ length: 480 }, (_, at) => (at * at * 7 + sequence * 31 + 11) % 256);

    /** Each round has each sequence's next length. Returns the logits, by sequence and position. */
    async function logitsOf(stages, rounds: number[][]) {
      const logits = new Map<string, number[]>();
      const positions = [0, 0, 0];
      for (const lengths of rounds) {
        let steps = lengths.flatMap((length, index) => {
          const position = positions[index];
          positions[index] += length;
          const ids = textOf(index).slice(position, position + length);
          const tensors = [tensorOf('input_ids', 'int64', [1, length], ids)];
          return length ? { sequence: `${index}`, position, length, tensors, logits: true } : [];
        });
        for (const stage of stages) {
          for (const { sequence } of steps) await stage.claim(sequence);
          const results = await stage.step(steps, 0);
          // As over a slow link.
          const passed = ({ tensors }) =>
            stage === stages.at(-1) ? tensors : widen(narrow(tensors));
          steps = steps.map((step, index) => ({ ...step, tensors: passed(results[index]) }));
        }
        for (const { sequence, position, length, tensors } of steps)
          logits.set(`${sequence}@${position + length}`, numbersOf(tensors[0]));
      }
      return logits;
    }

    test("a token's logits have the same bits in any chunk, batch and split, also over a slow link", async () => {
      const alone = await logitsOf(
        [await load(0, await lower())],
        [[256], [224], [0, 100], [0, 0, 30]],
      );
      const halves = [await load(0, await lower(0, 3)), await load(1, await lower(3))];
      const mixed = await logitsOf(halves, [
        [1, 5, 9],
        [200, 70, 3],
        [55, 1, 16],
        [222, 22, 0],
        [1, 1, 1],
        [1, 1, 1],
      ]);
      expect(alone.size).toBe(4);
      for (const [place, logits] of alone) expect(mixed.get(place), place).toEqual(logits);
      expect(alone.get('0@256')).toHaveLength(manifest.vocabulary_size);
    });

    test('drafts, batches and the prefix cache leave a sampled text as it is', async () => {
      const ask = (sequence: number, fields = {}) =>
        call('chat', {
          ...{ model: name, input_ids: textOf(sequence).slice(0, 70), max_tokens: 40 },
          ...{ temperature: 1, seed: 5, ignore_eos: true, ...fields },
        });
      const plain = { speculation: false, cache_prompt: false };
      const [first, second] = [await ask(0, plain), await ask(1, plain)];
      draftFrom(first.output_ids);
      const together = await Promise.all([0, 1, 0].map((one) => ask(one, { speculation: true })));
      const again = await ask(0, { speculation: true });
      expect([...together, again].map(({ output_ids }) => output_ids)).toEqual(
        [first, second, first, first].map(({ output_ids }) => output_ids),
      );
      expect(again.cached_tokens).toBeGreaterThan(0);
      expect(again.accepted_tokens).toBeGreaterThan(0);
      await call('unload', { model: name });
    });
  });
});

describe('the paged cache', () => {
  const cache = { name: 'cache', heads: 2, size: 8 };
  function paged(window?: number) {
    const state = new PagedKv(runtime, [cache], window, { slots: 2, context: 100_000 });
    const run = (slot: number, position: number, length: number) =>
      numbersOf(state.bind([{ slot, position, length }]).feeds![0]).slice(2);
    return { state, run, pages: () => state['pools'].entries };
  }

  test('grows with its texts, and uses pages again that a text has given up', () => {
    const { state, run, pages } = paged();
    expect(pages()).toBe(0);
    expect([run(0, 0, 65), run(1, 0, 1), run(0, 65, 64)]).toEqual([[0, 1], [2], [0, 1, 3]]);
    expect([run(0, 64, 0), run(1, 1, 64)]).toEqual([[0], [2, 1]]);
    state.forget(0);
    expect([run(1, 65, 128), pages()]).toEqual([[2, 1, 0, 3], 4]);
  });

  test.each([1, 24, 64, 100])('with a window of %i it stays within its reservation', (window) => {
    const { state, run, pages } = paged(window);
    for (let position = 0, turn = 0; position < 30_000; turn++) {
      const length = [256, 1, 62, 256, 256][turn % 5];
      for (const slot of [0, 1]) run(slot, position, length);
      const back = Math.max(position - 128, 0);
      expect(state.reach(0, back)).toBe(back);
      position += length;
    }
    expect(pages()).toBeLessThanOrEqual(2 * mostPagesOf(100_000, window));
    expect(state.reach(0, 29_000)).toBe(0);
  });

  test("a window keeps its prompt's end, and yields those pages only if no claim needs them", () => {
    const { state, run } = paged(1024);
    const feed = (slot: number, from: number, to: number, length: number) => {
      let pages: number[] = [];
      for (let position = from; position < to; position += length) {
        state.beginStep(slot, position, position + length === 2048 ? 'prompt' : undefined, length);
        pages = run(slot, position, length);
      }
      return pages;
    };
    const ofPrompt = feed(0, 0, 2048, 256).slice(16);
    feed(0, 2048, 5000, 8);
    expect([1900, 2040, 2051, 3000].map((to) => state.reach(0, to))).toEqual([0, 2040, 2048, 2048]);

    state.rewind(0, 2048);
    feed(1, 0, 5120, 256);
    expect(run(0, 2048, 1).slice(16, 32)).toEqual(ofPrompt);
    feed(0, 2048, 5120, 256);
    expect([state.reach(1, 2048), state.reach(1, 5120)]).toEqual([0, 5120]);
  });
});

// Rows pad a batch where attention has stayed with the runtime.
test('a row that pads a batch leaves the pooled state of its slot alone', () => {
  const state = new PooledRecurrentState(runtime, [{ name: 'state', past: 's', shape: [4] }], 3);
  for (const slot of [0, 1, 2]) {
    state.beginStep(slot, 0, undefined);
    state.bind([{ slot, position: 0, length: 5 }]).keep!([]);
  }
  for (const slot of [0, 2]) state.beginStep(slot, 5, undefined);
  const rows = [0, 1, 2].map((slot) => ({ slot, position: 5, length: 1, isPadding: slot === 1 }));
  state.bind(rows).keep!([]);
  expect([state.reach(0, 6), state.reach(1, 5), state.reach(2, 6)]).toEqual([6, 5, 6]);
  state.dispose();
});
