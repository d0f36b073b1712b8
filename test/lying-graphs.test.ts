// A peer's layer goes through the lowering to our C. Whatever it says of its shapes must not get it past the checks.
import fs from 'node:fs';
import { toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type GraphProto, type NodeProto } from 'onnx-buf';
import { expect, test, vi } from 'vitest';
import type { Home } from '../src/main/home/home.ts';
import { Blobs } from '../src/main/models/blobs.ts';
import { readBlock } from '../src/main/models/compose.ts';
import { encodeManifest, parseManifest, type Block } from '../src/main/models/manifest.ts';
import { inlineTensor, type Attributes } from '../src/main/models/nodes.ts';
import { RemoteStage } from '../src/main/network/loans/remote-stage.ts';
import { deviationOf } from '../src/main/stages/gate.ts';
import { isRecurrent } from '../src/shared/decoder/state.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { KERNEL_PREFIX } from '../src/shared/kernels.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import type { Tensor } from '../src/shared/tensor.ts';
import { folderWith } from './support/folders.ts';
import { graph as graphWith, makeNode } from './support/graphs.ts';
import { homeWithTiny, openHost, openLender, startHost, type TestHost } from './support/host.ts';
import { eventually } from './support/network.ts';
import { ggufFile, tinyGgufContents } from './support/tiny-gguf.ts';
import { HYBRIDS, tinyCheckpoint } from './support/tiny-checkpoint.ts';

type Lie = (graph: GraphProto, block: Block) => void;

const CACHE = `${KERNEL_PREFIX}cache.0`;
const PRODUCT = 'MatMulNBits';
const NORM = 'SimplifiedLayerNormalization';
const ATTENTION = 'GroupQueryAttention';
const first = (graph: GraphProto, operator: string): NodeProto =>
  graph.node.find(({ opType }) => opType === operator)!;

const attributes =
  (operator: string, changed: Attributes): Lie =>
  (graph) => {
    const node = first(graph, operator);
    const kept = node.attribute.filter(({ name }) => !(name in changed));
    node.attribute = [...kept, ...makeNode('', [], [], changed).attribute];
  };

const input =
  (operator: string, index: number, tensor: Tensor): Lie =>
  (graph) => {
    first(graph, operator).input[index] = tensor.name;
    graph.initializer.push(inlineTensor(tensor));
  };

const floats = (...shape: number[]) => seededTensor('lie', 'float32', shape, -1, 1);
const bytes = (...shape: number[]) => seededTensor('lie', 'uint8', shape, 0, 256);
const levelsOf = (graph: GraphProto) =>
  graph.initializer.find(({ name }) => name === first(graph, PRODUCT).input[1])!;

const LIES: Record<string, Lie> = {
  'more rows than its weights': attributes(PRODUCT, { N: 1n << 20n }),
  'more columns than its input': attributes(PRODUCT, { K: 4096n }),
  'rows that overflow': attributes(PRODUCT, { N: (1n << 32n) + 128n }),
  'other bits than its weights': attributes(PRODUCT, { bits: 4n }),
  'groups of nothing': attributes(PRODUCT, { block_size: 0n }),
  'weights that are larger than their file'(graph, block) {
    const scales = graph.initializer.filter(({ name }) =>
      first(graph, PRODUCT).input.includes(name),
    );
    for (const { dims } of scales) dims[0] *= 4096n;
    attributes(PRODUCT, { N: levelsOf(graph).dims[0] })(graph, block);
  },
  'too few scales': input(PRODUCT, 2, floats(3)),
  'too few zero points': input(PRODUCT, 3, bytes(1)),
  'too short a norm': input(NORM, 1, floats(3)),
  'more heads than its input': attributes(ATTENTION, { num_heads: 4096n }),
  'no heads for keys': attributes(ATTENTION, { kv_num_heads: 0n }),
  'other heads than its state': attributes(ATTENTION, { num_heads: 6n, kv_num_heads: 1n }),
  'a window that it does not declare': attributes(ATTENTION, { local_window_size: 3n }),
  'a rotary table of two positions': input(ATTENTION, 7, floats(2, 8)),
  'a rotary table wider than a head'(graph, block) {
    input(ATTENTION, 7, floats(64, 64))(graph, block);
    first(graph, ATTENTION).input[8] = 'lie';
  },
  'smaller state than its heads'(_, block) {
    block.state = block.state.map((tensor) => ({ ...tensor, heads: 1, size: 8 }));
  },
  'two attentions on one cache'(graph) {
    const attention = first(graph, ATTENTION);
    graph.node.push({ ...attention, name: 'twin', output: ['twin', 'twin_key', 'twin_value'] });
  },
  'a tensor named like our cache': input(NORM, 1, { ...floats(64), name: CACHE }),
  'a branch that reads our cache'(graph) {
    const read = [
      makeNode('Cast', [CACHE], ['wide'], { to: 1n }),
      makeNode('ReduceMax', ['wide'], ['most'], { keepdims: 0n }),
    ];
    const branch = graphWith({}, { most: ['float32', []] }, read);
    const [output] = graph.node.at(-1)!.output;
    Object.assign(graph.node.at(-1)!, { name: 'honest', output: ['honest'] });
    graph.initializer.push(inlineTensor(tensorOf('yes', 'bool', [], [1])));
    graph.node.push(
      makeNode('If', ['yes'], ['stolen'], { then_branch: branch, else_branch: branch }),
      makeNode('Add', ['honest', 'stolen'], [output]),
    );
  },
  'an operator of ours'(graph) {
    Object.assign(first(graph, PRODUCT), { domain: 'stagecoach', opType: 'Linear' });
  },
};

const CONVOLUTION = 'CausalConvWithState';
const DELTA_RULE = 'LinearAttention';
const RECURRENT_LIES: Record<string, Lie> = {
  'a filter for fewer channels': input(CONVOLUTION, 1, floats(3, 1, 4)),
  'too short a bias': input(CONVOLUTION, 2, floats(3)),
  'more query heads than its input': attributes(DELTA_RULE, { q_num_heads: 1024n }),
  'keys of another width': input(DELTA_RULE, 1, floats(1, 70, 3)),
  'a decay for one token': input(DELTA_RULE, 4, floats(1, 1, 1)),
  'a smaller matrix than its values'(_, block) {
    const matrix = block.state.filter(isRecurrent).find(({ shape }) => shape.length === 3)!;
    matrix.shape[2] = 1;
  },
};

async function homeWithHybrid() {
  const { call, close, home } = await startHost();
  const source = folderWith(tinyCheckpoint(HYBRIDS.qwen3_5), 'tiny');
  await call('add', { source, quantize: 'int4', private: false }).finally(close);
  return home;
}

const TILED = 'MatMulTiles_Q8_0_128x64';
const TILED_LIES: Record<string, Lie> = {
  'more rows than its tiles': attributes(TILED, { N: 1n << 20n }),
  'a format with larger blocks': attributes(TILED, { format: 15n }),
  'too few tiles': input(TILED, 1, bytes(1, 2, 544)),
  'tiles that are larger than their file'(graph, block) {
    graph.initializer.find(({ name }) => name === first(graph, TILED).input[1])!.dims[0] *= 4096n;
    attributes(TILED, { N: 128n * 4096n })(graph, block);
  },
};

async function homeWithTiles() {
  const { call, close, home } = await startHost();
  const source = folderWith({ 'tiny.gguf': ggufFile(tinyGgufContents({ isQuantized: true })) });
  await call('add', { source, name: 'tiny', private: false }).finally(close);
  return home;
}

/** Adds copies of a home's model, in each of which the first layer tells one lie. */
async function withLies(home: Home, lies: Record<string, Lie>) {
  const blobs = new Blobs(home.path('blobs'));
  const index = JSON.parse(fs.readFileSync(home.path('models.json'), 'utf8'));
  const [honest] = index.models;
  for (const [name, lie] of Object.entries(lies)) {
    const manifest = parseManifest(honest.id, await blobs.read(honest.id));
    const block = manifest.blocks[1];
    const model = await readBlock(blobs, block);
    lie(model.graph!, block);
    block.graph = await blobs.write([toBinary(ModelProtoSchema, model)]);
    const { hash } = await blobs.write([encodeManifest(manifest)]);
    index.models.push({ ...honest, name, id: hash });
  }
  home.write('models.json', index);
  return home;
}

/** The outputs of a prompt and a token, or the code of the error. */
async function outcomeOn(requester: TestHost, lenderName: string, name: string) {
  const lender = (await requester.lenders()).find(({ advert }) => advert.name === lenderName)!;
  const model = await requester.host.store.model(name);
  const part = { start: 1, end: 2, context: 256, slots: 2 };
  const stage = new RemoteStage(lender, model, part, { report: vi.fn(), isKept: () => false });
  try {
    await stage.open();
    await stage.claim('s');
    const outputs: Tensor[] = [];
    for (const [position, length] of [
      [0, 70],
      [70, 1],
    ]) {
      const tensors = [seededTensor(stage.layout!.inputs[0], 'float32', [1, length, 64], -1, 1)];
      const [result] = await stage.step([{ sequence: 's', position, length, tensors }], 0);
      outputs.push({ ...result.tensors[0], name: `at ${position}` });
    }
    return { outputs, kernels: stage.figures().kernels };
  } catch (error) {
    return { code: error.code };
  } finally {
    await stage.close();
  }
}

test.each([
  ['attention', () => homeWithTiny('int8'), LIES],
  ['recurrent', homeWithHybrid, RECURRENT_LIES],
  ['tiled', homeWithTiles, TILED_LIES],
])(
  "a peer's lying %s layer gets an error or the runtime's result, and crashes no worker",
  async (_, homeOf, lies) => {
    const a = await openHost({}, { home: await withLies(await homeOf(), lies) });
    const ours = await openLender(a, { name: 'ours' });
    await openLender(a, { name: 'theirs', kernels: 'runtime' });
    await eventually(() => a.lenders()).toHaveLength(2);
    for (const name of [...Object.keys(lies), 'tiny']) {
      const got = await outcomeOn(a, 'ours', name);
      if (name === 'tiny') expect(got).toMatchObject({ kernels: instructionSet() ?? 'runtime' });
      if (got.code) {
        expect.soft(got.code, name).toMatch(/^(runtime_error|invalid_request|graph_refused)$/);
        continue;
      }
      const { outputs, code } = await outcomeOn(a, 'theirs', name);
      expect.soft(code, name).toBeUndefined();
      expect.soft(deviationOf(got.outputs, outputs ?? []).error, name).toBeLessThan(0.05);
    }
    // Nothing that a peer sends turns the kernels off, or troubles the owner.
    expect((await ours.status()).notices).toEqual([]);
  },
  240_000,
);

test('a model whose attention our kernels leave to the runtime reserves for that cache', async () => {
  const home = await withLies(await homeWithTiny('int4'), {
    odd: LIES['other heads than its state'],
  });
  const a = await openHost({}, { home });
  for (const model of ['tiny', 'odd']) await a.call('load', { model });
  const [usual, odd] = (await a.status()).memory.reservations.map(({ items }) => items.cache_bytes);
  expect(odd).toBe(instructionSet() ? 2 * usual : usual);
});

test('a lender that has room for such a model only with fewer slots gets fewer', async () => {
  const home = await withLies(await homeWithTiny('int4'), {
    odd: LIES['other heads than its state'],
  });
  const a = await openHost({ max_layers: 0 }, { home });
  const lender = await openLender(a);
  const lent = async (model: string) => {
    await a.call('load', { model });
    const { memory } = await lender.status();
    await a.call('unload', { model });
    await eventually(async () => (await lender.status()).memory.reserved_bytes).toBe(0);
    return memory;
  };
  const usual = await lent('tiny');
  await lender.call('config_set', { key: 'memory', value: usual.reserved_bytes });
  // The lender finds out in the first load, and refuses the second at once.
  for (let load = 0; load < 2; load++)
    expect((await lent('odd')).reserved_bytes).toBeLessThanOrEqual(usual.reserved_bytes);
});
