import fs from 'node:fs';
import path from 'node:path';
import { fromBinary, toBinary } from '@bufbuild/protobuf';
import fc from 'fast-check';
import { ModelProtoSchema } from 'onnx-buf';
import { expect, test } from 'vitest';
import { Blobs } from '../../src/main/models/blobs.ts';
import { composeGraph } from '../../src/main/models/compose.ts';
import { unmergeDecoder } from '../../src/main/models/cut/text-decoder.ts';
import { totalBytes } from '../../src/main/models/manifest.ts';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { blocksOf, portsOf } from '../../src/main/models/part.ts';
import { declare } from '../../src/main/models/ports.ts';
import { FolderFiles } from '../../src/main/models/sources/model-files.ts';
import { ingestGraph } from '../../src/main/models/sources/onnx-graph.ts';
import { importPlainGraph } from '../../src/main/models/sources/plain-graph.ts';
import { planRoute } from '../../src/main/placement/plan/plan.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { findTensor } from '../../src/shared/tensor.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { graph, makeNode, onnx, plain, randomTensor, stockOutputs } from '../support/graphs.ts';
import { openHost, openLender } from '../support/host.ts';
import { difference, expectSameInStages } from '../support/in-stages.ts';

const WIDTH = 40;
const ROWS = ['float32', ['rows', WIDTH]] as ['float32', (string | number)[]];
const INPUTS = [randomTensor('x', [3, WIDTH], 5), randomTensor('z', [3, WIDTH], 6)];
const WEIGHTS = [0, 1, 2].map((index) =>
  inlineTensor(randomTensor(`w${index}`, [WIDTH, WIDTH], index + 1)),
);
const fileOf = (bytes: Uint8Array) => path.join(folderWith({ 'm.onnx': bytes }), 'm.onnx');

/** Each makes `out` from two earlier tensors and a weight, which other steps may read too. */
const STEPS = {
  project: (a, b, w, out) => [
    makeNode('MatMul', [a, w], [`${out}p`]),
    makeNode('Tanh', [`${out}p`], [out]),
  ],
  transposedWeight: (a, b, w, out) => [
    makeNode('Transpose', [w], [`${out}t`]),
    makeNode('MatMul', [a, `${out}t`], [`${out}p`]),
    makeNode('Tanh', [`${out}p`], [out]),
  ],
  skip: (a, b, w, out) => [makeNode('Add', [a, b], [out])],
  dynamicShape: (a, b, w, out) => [
    makeNode('Shape', [b], [`${out}s`]),
    makeNode('Flatten', [a], [`${out}f`], { axis: 0n }),
    makeNode('Reshape', [`${out}f`, `${out}s`], [out]),
  ],
  split: (a, b, w, out) => [
    makeNode('Split', [a], [`${out}l`, `${out}r`], { axis: 1n, num_outputs: 2n }),
    makeNode('Concat', [`${out}r`, `${out}l`], [out], { axis: 1n }),
  ],
  mask: (a, b, w, out) => [
    makeNode('Less', [a, b], [`${out}m`]),
    makeNode('Where', [`${out}m`, a, b], [out]),
  ],
  sequence: (a, b, w, out) => [
    makeNode('SequenceConstruct', [a, b], [`${out}q`]),
    makeNode('SequenceAt', [`${out}q`, 'one'], [`${out}u`]),
    makeNode('Cast', [`${out}u`], [out], { to: 1n }),
  ],
  branch: (a, b, w, out) => [
    makeNode('ReduceSum', [a], [`${out}s`], { keepdims: 0n }),
    makeNode('Greater', [`${out}s`, 'zero'], [`${out}c`]),
    makeNode('If', [`${out}c`], [out], {
      then_branch: graph({}, { [`${out}t`]: ROWS }, [makeNode('MatMul', [b, w], [`${out}t`])]),
      else_branch: graph({}, { [`${out}e`]: ROWS }, [makeNode('Neg', [b], [`${out}e`])]),
    }),
  ],
};

const step = fc.tuple(fc.constantFrom(...Object.keys(STEPS)), fc.nat(), fc.nat(2));
const anyGraph = fc
  .tuple(fc.array(step, { minLength: 4, maxLength: 50, size: 'max' }), fc.nat())
  .map(([steps, extra]) => {
    const names = ['z', 'x'];
    const nodes = steps.flatMap(([kind, other, weight], index) => {
      const made = STEPS[kind](
        names.at(-1),
        names[other % names.length],
        `w${weight}`,
        `t${index}_`,
      );
      names.push(`t${index}_`);
      return made;
    });
    const outputs = { [names.at(-1)!]: ROWS, [names[2 + (extra % steps.length)]]: ROWS };
    const constants = [tensorOf('one', 'int64', [], [1]), tensorOf('zero', 'float32', [], [0])].map(
      inlineTensor,
    );
    return onnx({ x: ROWS, z: ROWS }, outputs, nodes, [...WEIGHTS, ...constants]);
  });

/** Imports a graph and plans its stages as a host does, but in this process, to be quick. */
async function cut(bytes: Uint8Array) {
  const job = {
    files: new FolderFiles(path.dirname(fileOf(bytes))),
    blobs: new Blobs(newFolder()),
    report: () => {},
  };
  const manifest = await importPlainGraph(job, await ingestGraph(job, 'm.onnx'));
  const capacity = {
    peer: null,
    freeBytes: Infinity,
    maxLayers: Infinity,
    rttMs: 0,
    networkBytesPerS: 1,
    devices: [],
    stored: [],
    loaded: [],
    shortfall: () => undefined,
  };
  const partsFor = (stages: number) =>
    planRoute(
      { id: '', name: '', manifest, isPrivate: true },
      { context: 0, slots: [1], stages },
      capacity,
      [],
    ).map(({ part }) => part);
  return { manifest, blobs: job.blobs, partsFor };
}

test('random graphs give the same output on any number of stages', async () => {
  const property = fc.asyncProperty(anyGraph, async (bytes) => {
    const { manifest, blobs, partsFor } = await cut(bytes);
    const expected = await stockOutputs(bytes, INPUTS);
    for (const stages of [2, 3]) {
      const known = [...INPUTS];
      expect(partsFor(stages)).toHaveLength(stages);
      for (const part of partsFor(stages)) {
        fs.writeFileSync(blobs.pathOf('stage.onnx'), await composeGraph(blobs, manifest, part));
        const inputs = portsOf(manifest, part).inputs.map(({ name }) => findTensor(known, name));
        known.push(...(await stockOutputs(blobs.pathOf('stage.onnx'), inputs)));
      }
      expect(
        difference(
          expected.map(({ name }) => findTensor(known, name)),
          expected,
        ),
      ).toBeLessThan(1e-5);
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 60 });
});

test.each(
  fc.sample(anyGraph, { seed: 2, numRuns: 2 }).map((bytes, index) => [index, bytes] as const),
)('random graph %i does so on real workers too', (_, bytes) =>
  expectSameInStages(fileOf(bytes), INPUTS),
);

function chain(...widths: number[]) {
  const layers = widths.slice(1).map((width, index) => ({
    node: makeNode('MatMul', [`h${index}`, `w${index}`], [`h${index + 1}`]),
    weight: inlineTensor(randomTensor(`w${index}`, [widths[index], width], index + 1)),
  }));
  const end = (index: number) => ({
    [`h${index}`]: ['float32', ['rows', widths[index]]] as typeof ROWS,
  });
  return onnx(
    end(0),
    end(layers.length),
    layers.map(({ node }) => node),
    layers.map(({ weight }) => weight),
  );
}

test('stages get about the same weight, and a cut moves a little to reach a narrow place', async () => {
  const even = await cut(chain(...Array(13).fill(128)));
  const weights = even
    .partsFor(3)
    .map((part) => totalBytes(blocksOf(even.manifest, part).flatMap((block) => block.weights)));
  expect(weights).toEqual(Array(3).fill(4 * 128 * 128 * 4));
  const waisted = await cut(chain(...Array(6).fill(128), 16, ...Array(8).fill(128)));
  expect(portsOf(waisted.manifest, waisted.partsFor(2)[1]).inputs.map(({ name }) => name)).toEqual([
    'h6',
  ]);
});

test('a default in a later stage can still be replaced, and a random tensor is drawn once', async () => {
  const pair = ['float32', [2]] as typeof ROWS;
  const nodes = [
    makeNode('RandomUniform', [], ['noise'], { shape: [2n] }),
    makeNode('Add', ['x', 'noise'], ['noisy']),
    makeNode('Sub', ['noisy', 'noise'], ['clean']),
    makeNode('Round', ['clean'], ['whole']),
    makeNode('Mul', ['whole', 'scale'], ['y']),
  ];
  const scale = tensorOf('scale', 'float32', [2], [2, 2]);
  const { call } = await openHost({ stages: 5 });
  await call('add', {
    source: fileOf(
      onnx({ x: pair, scale: pair }, { y: pair, clean: pair }, nodes, [inlineTensor(scale)]),
    ),
  });
  const x = tensorOf('x', 'float32', [2], [3, 4]);
  const valuesFor = async (...inputs) =>
    plain((await call('run', { model: 'm', inputs })).outputs).map(({ values }) => values);
  expect(await valuesFor(x)).toEqual([
    [6, 8],
    [expect.closeTo(3, 5), expect.closeTo(4, 5)],
  ]);
  expect((await valuesFor(x, tensorOf('scale', 'float32', [2], [10, 10])))[0]).toEqual([30, 40]);
});

test('a graph that fits on no one host is cut over several', async () => {
  const bytes = chain(...Array(9).fill(1024));
  // Enough memory for a worker and five of the eight 4 MiB weights.
  const memory = '214m';
  const a = await openHost({ memory });
  await a.call('add', { source: fileOf(bytes), private: false });
  const inputs = [randomTensor('h0', [2, 1024])];
  await expect(a.call('run', { model: 'm', inputs })).rejects.toMatchObject({
    code: 'budget_exceeds_device',
  });
  await openLender(a, { memory });
  const { outputs, stages } = await a.call('run', { model: 'm', inputs });
  expect(stages.map(({ peer }) => peer?.name)).toEqual([undefined, 'lender']);
  expect(difference(outputs, await stockOutputs(bytes, inputs))).toBeLessThan(1e-5);
});

test('a graph that has no cut runs whole, and says why', async () => {
  const { call } = await openHost({ stages: 2 });
  const { notes } = await call('add', {
    source: fileOf(onnx({ x: ROWS }, { y: ROWS }, [makeNode('Neg', ['x'], ['y'])])),
  });
  expect(notes).toEqual([expect.stringMatching(/can't be cut \(it has no place/)]);
  expect((await call('run', { model: 'm', inputs: [INPUTS[0]] })).stages).toHaveLength(1);
});

test('a merged decoder whose branch with a past lost its causal mask takes one token at a time', () => {
  const branch = (...operators: string[]) =>
    graph(
      {},
      { out: ROWS },
      operators.map((operator) => makeNode(operator, ['x', 'x'], ['out'])),
    );
  const merged = (withPast: string[]) =>
    fromBinary(
      ModelProtoSchema,
      onnx({ x: ROWS, use_cache_branch: ['bool', [1]] }, { logits: ROWS }, [
        makeNode('If', ['use_cache_branch'], ['logits'], {
          then_branch: branch(...withPast),
          else_branch: branch('Less', 'Add'),
        }),
      ]),
    );
  expect(unmergeDecoder(merged(['Less', 'Mul'])).takesOneToken).toBe(false);
  const { model, takesOneToken } = unmergeDecoder(merged(['Mul']));
  expect([
    takesOneToken,
    model.graph!.node.map(({ opType }) => opType),
    model.graph!.input.length,
  ]).toEqual([true, ['Mul', 'Identity'], 1]);
});

test('a stale size inside a graph does not bind the stage after a cut', async () => {
  const model = fromBinary(ModelProtoSchema, chain(WIDTH, WIDTH, WIDTH, WIDTH));
  model.graph!.valueInfo = ['h1', 'h2'].map((name) => declare(name, 1, [1, WIDTH]));
  await expectSameInStages(fileOf(toBinary(ModelProtoSchema, model)), [
    { ...INPUTS[0], name: 'h0' },
  ]);
});

test("a convolution's channels and strides tell how wide a cut is", async () => {
  const kernel = (name: string, outputs: number, inputs: number) =>
    inlineTensor(randomTensor(name, [outputs, inputs, 1, 1]));
  const nodes = [
    makeNode('Conv', ['x', 'k1'], ['a']),
    makeNode('Conv', ['a', 'k2'], ['b'], { strides: [2n, 2n] }),
    makeNode('GlobalAveragePool', ['b'], ['c']),
    makeNode('Relu', ['c'], ['y']),
  ];
  const { manifest } = await cut(
    onnx({ x: ['float32', ['n', 3, 8, 8]] }, { y: ['float32', null] }, nodes, [
      kernel('k1', 32, 3),
      kernel('k2', 4, 32),
    ]),
  );
  expect(manifest.blocks.map(({ width }) => width)).toEqual(
    [0, 32 * 8 * 8, 4 * 4 * 4, 4].map((elements) => 4 * elements),
  );
});
