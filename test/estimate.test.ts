import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { expect, test } from 'vitest';
import { poolBytesOf, ramBytesOf } from '../src/main/machine/charge.ts';
import { CPU_WORKER, estimateBytes, estimateCharge } from '../src/main/machine/estimate.ts';
import { isQuantized } from '../src/main/models/quantized-blocks.ts';
import { architectureOf } from '../src/main/models/families/architecture.ts';
import { SMALL_DECODER } from '../src/main/models/families/random.ts';
import listings from '../resources/catalogue.json';
import { outline as madeUp } from '../bench/made-up-hosts.ts';
import { ACCELERATORS, ledgerOn } from '../scripts/device-table/figures.ts';
import { outlineBlocks, outlineOf } from '../src/main/models/outline.ts';
import { blobsOfBlocks, totalBytes } from '../src/main/models/manifest.ts';
import { footprintOf } from '../src/main/models/sources/footprint.ts';
import { GIB, MIB } from '../src/shared/sizes.ts';
import { externalTensor, makeNode, onnx, randomTensor } from './support/graphs.ts';

const TABLE = { hash: 'table', bytes: 4 * 64 * 32 };

function footprintWith(...nodes: ReturnType<typeof makeNode>[]) {
  const weight = externalTensor(randomTensor('w', [64, 32]), TABLE.hash);
  const model = fromBinary(
    ModelProtoSchema,
    onnx({ x: ['float32', [1, 64]] }, {}, nodes, [weight]),
  );
  return footprintOf(model, [TABLE]);
}

const lookUp = makeNode('Gather', ['w', 'x'], ['row']);
const multiply = (output: string) => makeNode('MatMul', ['x', 'w'], [output]);

test('a weight is mapped if it is looked up, and copied once for each multiplication', () => {
  expect(footprintWith(lookUp)).toMatchObject({ mapped: [0], packed_bytes: 0, loading_bytes: 0 });
  expect(footprintWith(multiply('a'), multiply('b'))).toMatchObject({
    mapped: [],
    packed_bytes: 2 * TABLE.bytes,
    loading_bytes: TABLE.bytes,
  });
  expect(footprintWith(lookUp, multiply('a'))).toMatchObject({
    mapped: [0],
    packed_bytes: TABLE.bytes,
  });
});

const outline = outlineOf(listings.find(({ title }) => title === 'SmolLM2 360M')!.config).manifest;
const whole = { start: 0, end: outline.blocks.length, context: 1024, slots: 4 };

test('a model is given what its worker was measured to need, with footprints or without', () => {
  // The peak of the benchmark's int8 model of this shape.
  const measuredBytes = 968 * MIB;
  expect(estimateBytes(outline, whole)).toBeGreaterThan(measuredBytes);
  expect(estimateBytes(outline, whole)).toBeLessThan(1.3 * measuredBytes + 64 * MIB);
  const blocks = outline.blocks.map((block) => ({ ...block, footprint: undefined }));
  expect(estimateBytes({ ...outline, blocks }, whole)).toBeGreaterThan(measuredBytes);
});

test('loading counts only for what it needs beyond a run', () => {
  const blocks = outline.blocks.map((block) => ({
    ...block,
    footprint: { ...footprintWith(), loading_bytes: 900 * MIB },
  }));
  const [few, more, many] = [1, 2, 16].map(
    (slots) => estimateCharge({ ...outline, blocks }, { ...whole, slots }).items,
  );
  expect(few.compile_bytes).toBeGreaterThan(0);
  expect(few.compile_bytes - more.compile_bytes).toBeCloseTo(few.cache_bytes, -6);
  expect(many.compile_bytes).toBe(0);
});

test("a peer's footprints can't make weights count for less than they are stored in", () => {
  const blocks = outline.blocks.map((block) => ({
    ...block,
    footprint: { ...footprintWith(), mapped: [] },
  }));
  expect(estimateCharge({ ...outline, blocks }, whole).items.weights_bytes).toBeGreaterThan(400e6);
});

const GPU = { type: 'gpu', ep: 'webgpu', pool: 'card', isOutside: false } as const;
const LAYER = { start: 1, end: 2, context: 8192, slots: 2 };
const withState = (stateOf) => ({
  ...outline,
  blocks: outline.blocks.map((block) => ({ ...block, state: block.state.flatMap(stateOf) })),
});

test('a windowed layer reserves only its window, but only in our own worker on the CPU', () => {
  const windowed = withState((tensor) => ({ ...tensor, window: 512 }));
  // Keys and values, 5 heads of 64 floats, and two slots.
  const tokenBytes = 2 * 5 * 64 * 4 * 2;
  const tokensKept = (manifest, worker = CPU_WORKER, context = 8192) =>
    estimateCharge(manifest, { ...LAYER, context }, worker).items.cache_bytes / tokenBytes;
  expect(tokensKept(windowed)).toBe(512 + 256);
  expect(tokensKept(windowed, CPU_WORKER, 600)).toBe(600);
  expect(tokensKept(outline)).toBe(8192);
  expect(tokensKept(windowed, GPU)).toBe(tokensKept(outline, GPU));
  expect(tokensKept(windowed, { ...CPU_WORKER, isOutside: true })).toBe(8192);
  expect(tokensKept({ ...windowed, in_place: false })).toBeGreaterThan(8192);
});

test("recurrent state doesn't grow with the context, and stays out of a graphics card's memory", () => {
  const [stateless, linear] = [[], { kind: 'recurrent', dtype: 'float32', shape: [512, 256] }].map(
    (state) => withState(() => state),
  );
  // Two tensors of half a MiB. Each slot has eight copies, and the stage two more.
  const stateBytes = (2 * 8 + 2) * MIB;
  expect(estimateCharge(linear, LAYER).items.cache_bytes).toBe(stateBytes);
  expect(estimateBytes(linear, { ...LAYER, context: 1024 })).toBe(estimateBytes(linear, LAYER));
  const [without, withIt] = [stateless, linear].map((one) => estimateCharge(one, LAYER, GPU));
  expect(poolBytesOf(withIt)).toBe(poolBytesOf(without));
  expect(ramBytesOf(withIt) - ramBytesOf(without)).toBe(stateBytes);
});

test('a file that several blocks have counts once in each stage', () => {
  const table = { hash: 'table', bytes: 64 * MIB };
  const blocks = outline.blocks.map((block) => ({
    ...block,
    weights: [table],
    footprint: footprintWith(lookUp),
  }));
  for (const end of [2, 9])
    expect(estimateCharge({ ...outline, blocks }, { ...LAYER, end }).items.weights_bytes).toBe(
      table.bytes,
    );
});

test.each(Object.entries(ACCELERATORS))(
  "Qwen3-4B at 4 bits with 4,096 tokens fits a 16 GB PC's limit on %s",
  (_, device) => {
    // Such a PC has about 15.5 GiB to use, and the default limit is half of that.
    expect(ledgerOn(madeUp('Qwen3-4B').manifest, device, 4096).loadingBytes).toBeLessThan(
      7.5 * GIB,
    );
  },
);

test("an accelerator's cache is for one text at first, but a peer is promised every slot's", () => {
  const npu = { ...CPU_WORKER, ep: 'openvino', type: 'npu' } as const;
  const cacheBytes = (slots: number, growsCache: boolean) =>
    estimateCharge(outline, { ...whole, slots }, { ...npu, growsCache }).items.cache_bytes;
  // 32 layers' keys and values, in 5 heads of 64 float16s.
  const slotBytes = 32 * 2 * 5 * 64 * 2 * whole.context;
  expect(cacheBytes(4, true) / slotBytes).toBeCloseTo(1, 1);
  expect(cacheBytes(4, false) - cacheBytes(4, true)).toBe(3 * slotBytes);
});

const WITH_KERNELS = { ...CPU_WORKER, hasKernels: true };

test('with our kernels, each file counts once, and keys and values are float16 in whole pages', () => {
  const { items } = estimateCharge(outline, { ...whole, context: 1000 }, WITH_KERNELS);
  expect(items.weights_bytes).toBe(totalBytes(blobsOfBlocks(outline.blocks)));
  expect(items.compile_bytes).toBe(0);
  // 32 layers, keys and values, 5 heads of 64, and four slots.
  expect(items.cache_bytes).toBe(32 * 2 * 5 * 64 * 2 * 1024 * 4);
  const odd = withState((tensor) => ({ ...tensor, size: 40, window: 512 }));
  expect(estimateCharge(odd, LAYER, WITH_KERNELS).items.cache_bytes).toBe(
    2 * 5 * 48 * 2 * (512 + 448) * 2,
  );
  const unfused = { ...outline, in_place: false };
  expect(estimateCharge(unfused, LAYER, WITH_KERNELS).items.cache_bytes).toBe(
    estimateCharge(unfused, LAYER).items.cache_bytes,
  );
});

test.each([
  ['int4', true],
  ['int8', true],
  ['none', false],
] as const)(
  'a manifest shows whether a checkpoint of %s is quantised',
  (quantization, expected) => {
    const { graph } = architectureOf(SMALL_DECODER).describe(quantization);
    const sizes = {
      hidden_size: SMALL_DECODER.hidden_size,
      vocabulary_size: SMALL_DECODER.vocab_size,
    };
    const manifest = { ...outline, ...sizes, blocks: outlineBlocks(graph) };
    expect(isQuantized(manifest, { start: 0, end: 1 })).toBe(false);
    for (let start = 1; start < manifest.blocks.length; start++)
      expect(isQuantized(manifest, { start, end: start + 1 })).toBe(expected);
  },
);

test('on the CPU, rotary tables count only as far as the context', () => {
  const { config } = listings.find(({ title }) => title === 'SmolLM2 360M')!;
  const long = outlineOf({ ...config, max_position_embeddings: 2 ** 20 }).manifest;
  // Two tables, with 32 floats for each position.
  const moreMib = (worker, context = 8192) => {
    const [bytes, usual] = [long, outline].map(
      (manifest) => estimateCharge(manifest, { ...LAYER, context }, worker).items.weights_bytes,
    );
    return (bytes - usual) / MIB;
  };
  expect([moreMib(CPU_WORKER), moreMib(WITH_KERNELS)]).toEqual([4, 4]);
  expect([moreMib(GPU), moreMib(CPU_WORKER, 2 ** 20)]).toEqual([254, 254]);
});
