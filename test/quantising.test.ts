import fc from 'fast-check';
import { afterAll, expect, test } from 'vitest';
import { outlineBlocks } from '../src/main/models/outline.ts';
import { architectureOf } from '../src/main/models/families/architecture.ts';
import { measureFactors } from '../src/main/models/weights/balance.ts';
import { convertRows } from '../src/main/models/weights/native.ts';
import { formatOf, type Format } from '../src/main/models/weights/quantize.ts';
import { add, Graph, type Value } from '../src/main/models/layers/graph.ts';
import { linear } from '../src/main/models/layers/linear.ts';
import { rmsNorm } from '../src/main/models/layers/norms.ts';
import { composeReference } from '../src/main/models/lower/for-device.ts';
import { totalBytes, type LanguageManifest } from '../src/main/models/manifest.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { sum } from '../src/shared/lists.ts';
import { numbersOf, tensorOf, valuesOf } from '../src/shared/tensor-values.ts';
import { bytesOf } from '../src/shared/tensor.ts';
import { loadInto, play, startWorker } from './support/device-stage.ts';
import { folderWith } from './support/folders.ts';
import { makeNode, onnx, randomTensor, stockOutputs } from './support/graphs.ts';
import { startHost } from './support/host.ts';
import { HYBRIDS, safetensors, tinyCheckpoint, type Weights } from './support/tiny-checkpoint.ts';

const { host, call, close } = await startHost();
const worker = await startWorker();
afterAll(() => Promise.all([close(), worker.retire()]));

const squaredError = (actual: ArrayLike<number>, wanted: ArrayLike<number>, counts?: number[]) =>
  sum(Array.from(wanted, (value, index) => (actual[index] - value) ** 2 * (counts?.[index] ?? 1)));

const rowsOf = (weights: Float32Array, width: number) =>
  ({ type: 'F32', count: weights.length / width, width, bytes: bytesOf(weights) }) as const;

/** The weights as ONNX Runtime reads them: their product with the identity. */
async function readByRuntime(weights: Float32Array, columns: number, format: Format) {
  const {
    data: levels,
    scales,
    zeroPoints,
  } = await convertRows(rowsOf(weights, columns), { format });
  const rows = weights.length / columns;
  const groups = Math.ceil(columns / format.groupSize);
  const stored = [
    tensorOf('levels', 'uint8', [rows, groups, (format.groupSize * format.bits) / 8], levels),
    tensorOf('scales', 'float32', [rows, groups], scales),
    ...(format.bits === 4
      ? [tensorOf('zeros', 'uint8', [rows, Math.ceil(groups / 2)], zeroPoints)]
      : []),
  ];
  const node = makeNode(
    'com.microsoft:MatMulNBits',
    ['x', ...stored.map(({ name }) => name)],
    ['y'],
    {
      K: BigInt(columns),
      N: BigInt(rows),
      bits: BigInt(format.bits),
      block_size: BigInt(format.groupSize),
      accuracy_level: 4n,
    },
  );
  const model = onnx(
    { x: ['float32', [columns, columns]] },
    { y: ['float32', [columns, rows]] },
    [node],
    stored.map(inlineTensor),
  );
  const ones = Array.from({ length: columns ** 2 }, (_, at) => Number(at % (columns + 1) === 0));
  const [product] = await stockOutputs(model, [tensorOf('x', 'float32', [columns, columns], ones)]);
  const transposed = numbersOf(product);
  return weights.map((_, at) => transposed[(at % columns) * rows + Math.floor(at / columns)]);
}

test.each([
  [4, 32, 96],
  [4, 64, 576],
  [4, 128, 576],
  [8, 32, 64],
  [8, 128, 576],
] as const)(
  'the runtime reads %i-bit groups of %i in rows of %i to within a level',
  async (bits, groupSize, columns) => {
    // Rows of different sizes and centres, so that one's scale or zero point fits no other.
    const weights = (valuesOf(randomTensor('', [6, columns])) as Float32Array).map((value, at) => {
      const row = Math.floor(at / columns);
      return row * (value + (row - 3) / 8);
    });
    const read = await readByRuntime(weights, columns, { bits, groupSize });
    for (let start = 0; start < weights.length; start += columns) {
      const row = weights.subarray(start, start + columns);
      const step = (2 * Math.max(...row.map(Math.abs))) / 2 ** bits;
      const errors = row.map((weight, column) => Math.abs(read[start + column] - weight));
      expect(Math.max(...errors)).toBeLessThanOrEqual(1.5 * step);
      expect(sum(errors) / columns).toBeLessThanOrEqual(0.3 * step);
    }
  },
);

test.each([
  [2048, 'usual', 'INT4_128'],
  [2048, 'sensitive', 'INT4_64'],
  [960, 'usual', 'INT4_64'],
  [960, 'table', 'INT6_64'],
  [96, 'usual', { bits: 4, groupSize: 32 }],
  [608, 'high', { bits: 8, groupSize: 128 }],
  [608, 'table', { bits: 8, groupSize: 32 }],
] as const)('%i %s weights become %o', (columns, precision, format) => {
  expect(formatOf({ shape: [8, columns], precision }, 'int4')).toEqual(format);
});

/** The squared errors in one group: of the search, and of rounding to its range's sixteen levels. */
async function errorsOf(group: Float32Array, importance: number[]) {
  const format = { bits: 4, groupSize: group.length } as const;
  const {
    data: levels,
    scales,
    zeroPoints,
  } = await convertRows(rowsOf(group, group.length), {
    format,
    importance: Float32Array.from(importance),
  });
  const searched = Array.from(
    group,
    (_, at) => scales[0] * (((levels[at >> 1] >> (4 * (at % 2))) & 15) - zeroPoints[0]),
  );
  const least = Math.min(0, ...group);
  const step = (Math.max(0, ...group) - least) / 15 || 1;
  const zero = Math.round(-least / step);
  const plain = Array.from(
    group,
    (weight) => step * Math.min(Math.max(Math.round(weight / step), -zero), 15 - zero),
  );
  return [searched, plain].map((rounded) => squaredError(rounded, group, importance));
}

test('the search never has more error than plain rounding', async () => {
  const listOf = (min: number, max: number) =>
    fc.array(fc.integer({ min, max }), { minLength: 32, maxLength: 32 });
  await fc.assert(
    fc.asyncProperty(listOf(-1e6, 1e6), listOf(1, 256), async (weights, importance) => {
      // Sines, because whole numbers fall halfway between levels, where either choice is plain.
      const group = Float32Array.from(weights, (weight) => Math.sin(weight) ** 3);
      const [searched, plain] = await errorsOf(group, importance);
      expect(searched).toBeLessThanOrEqual(plain * 1.0001 + 1e-10);
    }),
    { seed: 1, numRuns: 500 },
  );
});

test('on bell-shaped weights the search has clearly less', async () => {
  const errors = await Promise.all(
    Array.from({ length: 100 }, (_, seed) => {
      const uniform = numbersOf(randomTensor('', [128, 4], seed + 1));
      const group = new Float32Array(128).map((_, at) => sum(uniform.slice(4 * at, 4 * at + 4)));
      return errorsOf(group, Array(128).fill(1));
    }),
  );
  const [searched, plain] = [0, 1].map((kind) => sum(errors.map((pair) => pair[kind])));
  expect(searched).toBeLessThan(0.95 * plain);
});

test('a column of one huge weight is stretched, though it is no smaller than the others', async () => {
  const weights = valuesOf(randomTensor('', [256, 64])) as Float32Array;
  for (let row = 0; row < 256; row++) weights[row * 64 + 5] *= 0.7;
  weights[5] = 30;
  async function* pieces() {
    yield rowsOf(weights, 64);
  }
  const matrix = { name: '', shape: [256, 64], pieces };
  expect((await measureFactors(matrix, { readsAlone: false }))[5]).toBeLessThan(1.2);
  const factors = await measureFactors(matrix, { readsAlone: true });
  expect(factors[5]).toBeGreaterThan(6);
  for (const factor of factors.toSpliced(5, 1)) expect(Math.abs(factor - 1)).toBeLessThan(0.2);
});

/** Its MLP ends in a part of a group, and has an odd number of them. */
const CONFIG = {
  num_hidden_layers: 2,
  intermediate_size: 352,
  tie_word_embeddings: true,
  mlp_bias: true,
};

async function imported(quantize: 'none' | 'int4' | 'int8', options = {}) {
  const files = tinyCheckpoint({ config: CONFIG, ...options });
  const { name } = await call('add', { source: folderWith(files), quantize });
  const { id, manifest } = await host.store.model(name);
  return { id, manifest: manifest as LanguageManifest, config: files['config.json'] };
}

/** Adds biases to the MLP, and moves size from some columns to their inputs, as training does. */
const unevenBy = (factor: number) => (weights: Weights) => {
  const isLoud = (index: number) => index % 16 === 3;
  const scale = (name: string, applies: (at: number) => boolean, by: number) =>
    weights[name].values.forEach((value, at, all) => (all[at] = applies(at) ? value * by : value));
  for (const layer of ['model.layers.0', 'model.layers.1']) {
    const bias = valuesOf(randomTensor('', [352])) as Float32Array;
    weights[`${layer}.mlp.up_proj.bias`] = { shape: [352], values: bias };
    for (const maker of ['input_layernorm.weight', 'post_attention_layernorm.weight'])
      scale(`${layer}.${maker}`, isLoud, factor);
    scale(`${layer}.mlp.up_proj.bias`, isLoud, factor);
    scale(`${layer}.mlp.up_proj.weight`, (at) => isLoud(at >> 6), factor);
    for (const reader of ['q', 'k', 'v'])
      scale(`${layer}.self_attn.${reader}_proj.weight`, isLoud, 1 / factor);
    for (const reader of ['gate', 'up', 'down'])
      scale(`${layer}.mlp.${reader}_proj.weight`, isLoud, 1 / factor);
  }
};

async function logitsOf(manifest: LanguageManifest) {
  const whole = { start: 0, end: manifest.blocks.length, context: 32, slots: 1 };
  const { blobs } = host.store;
  const stage = await loadInto(worker, blobs, await composeReference(blobs, manifest, whole), {
    ep: 'cpu',
    intra_op_num_threads: 1,
  });
  const steps = Array.from({ length: 32 }, (_, at): [string, number, number] => ['a', at, 1]);
  return (await play([stage], manifest, steps)).flatMap(numbersOf);
}

test('small weights that meet large activations lose little more than any others', async () => {
  const exact = await logitsOf((await imported('none', { edit: unevenBy(1) })).manifest);
  const errorWith = async (factor: number) =>
    squaredError(
      await logitsOf((await imported('int4', { edit: unevenBy(factor) })).manifest),
      exact,
    ) / sum(exact.map((logit) => logit ** 2));
  const even = await errorWith(1);
  expect(even).toBeLessThan(0.2);
  expect(await errorWith(12)).toBeLessThan(1.6 * even);
});

const relativeError = (actual: number[], exact: number[]) =>
  squaredError(actual, exact) / sum(exact.map((logit) => logit ** 2));

test.each(['qwen3_5', 'lfm2'])(
  'balancing alone changes the weights of %s, and not its logits',
  async (family) => {
    // No row is a multiple of 32 long, so nothing is rounded. Shards make some tensors wait for others.
    const config = {
      ...HYBRIDS[family].config,
      ...{ num_hidden_layers: 3, hidden_size: 48, intermediate_size: 80, conv_bias: true },
      ...{ num_attention_heads: 3, num_key_value_heads: 1, head_dim: 16 },
      ...{ linear_num_key_heads: 1, linear_num_value_heads: 3 },
    };
    const plain = (await imported('none', { config })).manifest;
    const balanced = (await imported('int4', { config, shards: 3 })).manifest;
    for (const layer of [1, 3])
      expect(balanced.blocks[layer].weights).not.toEqual(plain.blocks[layer].weights);
    expect(relativeError(await logitsOf(balanced), await logitsOf(plain))).toBeLessThan(1e-8);
  },
);

test('an input that something else reads too is not balanced', () => {
  const graph = new Graph('int4', ['projection']);
  const layer = (x: Value) => {
    const normed = rmsNorm(x, 'norm', { epsilon: 1e-6 });
    return add(linear(normed, 'projection', 32), normed, 'output');
  };
  expect(() => graph.layers({ graph, name: 'x', width: 32 }, 1, layer)).toThrow(
    /can't be balanced/,
  );
});

test.each(['qwen3_5', 'lfm2'])('quantised, %s stays near float32', async (family) => {
  const options = { config: { ...HYBRIDS[family].config, num_hidden_layers: 3 } };
  const logitsWith = async (quantization) =>
    logitsOf((await imported(quantization, options)).manifest);
  const exact = await logitsWith('none');
  // Unrelated logits would have an error of 2.
  expect(relativeError(await logitsWith('int8'), exact)).toBeLessThan(0.005);
  expect(relativeError(await logitsWith('int4'), exact)).toBeLessThan(0.25);
});

test('the model is the same however its checkpoint is sharded', async () => {
  const edit = unevenBy(12);
  const { id } = await imported('int4', { edit });
  for (const shards of [2, 3]) expect((await imported('int4', { edit, shards })).id).toBe(id);
});

test.each(['int4', 'int8', 'none'] as const)(
  'with %s a tensor may come again in a second file, unless its values differ',
  async (quantize) => {
    let all: Weights;
    const edit = (weights: Weights) => void (all = weights);
    const { 'model.safetensors': first, ...rest } = tinyCheckpoint({ config: CONFIG, edit });
    const addWith = async (repeated: Weights) => {
      const files = {
        'model-00001-of-00002.safetensors': first,
        'model-00002-of-00002.safetensors': safetensors(repeated),
      };
      const { name } = await call('add', { source: folderWith({ ...rest, ...files }), quantize });
      return (await host.store.model(name)).id;
    };
    const equal = Object.entries(all).filter(([name]) =>
      /0.*[qv]_proj|1.*(k_proj|norm)/.test(name),
    );
    expect(await addWith(Object.fromEntries(equal))).toBe((await imported(quantize)).id);
    const name = 'model.layers.1.self_attn.k_proj.weight';
    await expect(addWith({ [name]: all[name.replace('k_proj', 'v_proj')] })).rejects.toThrow(
      /"layers.1.self_attn.k_proj.weight" twice, with different values/,
    );
  },
);

test.each([
  ['int4', NaN],
  ['int8', -Infinity],
] as const)('%s refuses a weight that is %d, and names its tensor', async (quantization, value) => {
  const edit = (weights: Weights) =>
    (weights['model.layers.1.self_attn.v_proj.weight'].values[70] = value);
  await expect(imported(quantization, { edit })).rejects.toThrow(
    /"layers.1.self_attn.v_proj.weight" has weights that are NaN or infinite/,
  );
});

test.each(['none', 'int8', 'int4'] as const)(
  'with %s a tied embedding is stored once',
  async (quantization) => {
    const { blocks } = (await imported(quantization)).manifest;
    const [embedding, head] = [blocks[0], blocks.at(-1)];
    expect(head.weights).toEqual(expect.arrayContaining(embedding.weights));
    expect(totalBytes(head.weights)).toBe(totalBytes(embedding.weights) + 4 * 64);
  },
);

test.each([
  ['llama', 'none', { config: { ...CONFIG, mlp_bias: false } }],
  ['llama', 'int4', { config: { ...CONFIG, mlp_bias: false } }],
  ['qwen3_5', 'int4', HYBRIDS.qwen3_5],
  ['lfm2', 'int4', HYBRIDS.lfm2],
] as const)('the outline of %s with %s foretells its blocks', async (_, quantization, options) => {
  const { manifest, config } = await imported(quantization, options);
  const sizesOf = ({ weights, read_bytes, layers, state, activations, footprint }) => ({
    packed: footprint.packed_bytes,
    loading: footprint.loading_bytes,
    bytes: totalBytes(weights),
    ...{ read_bytes, layers, activations },
    state: state.toSorted((a, b) => a.past.localeCompare(b.past)),
  });
  const outline = outlineBlocks(architectureOf(config).describe(quantization).graph);
  expect(outline.map(sizesOf)).toEqual(manifest.blocks.map(sizesOf));
});
