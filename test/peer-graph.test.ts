import { create } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { expect, test } from 'vitest';
import type { Block } from '../src/main/models/manifest.ts';
import { checkPeerGraph, checkPeerManifest } from '../src/main/models/peer-graph.ts';
import { externalTensor, graph, makeNode, WEIGHT } from './support/graphs.ts';

const OWN = 'a'.repeat(64);
const block = {
  weights: [{ hash: OWN, bytes: WEIGHT.data.length }],
  state: [],
} as unknown as Block;
const compiled = makeNode('com.microsoft:EPContext', [], ['y']);
const of = (nodes = [], weights = []) => graph({}, {}, nodes, weights);
const inBranch = (inner) => of([makeNode('If', ['c'], ['y'], { then_branch: inner })]);
const constant = (tensor) => ({
  ...makeNode('Constant', [], ['y']),
  attribute: [{ name: 'value', t: tensor, graphs: [], tensors: [], sparseTensors: [] }],
});
const check = (fields: object) => () => checkPeerGraph(create(ModelProtoSchema, fields), block);

test('listed operators, functions of them, and its own weights are admitted', () => {
  const nodes = [
    makeNode('Relu', [], ['a']),
    makeNode('com.microsoft:MatMulNBits', [], ['b']),
    makeNode('mine:Twice', [], ['c']),
  ];
  const functions = [{ domain: 'mine', name: 'Twice', node: [makeNode('Add', [], ['d'])] }];
  expect(check({ graph: of(nodes, [externalTensor(WEIGHT, OWN)]), functions })).not.toThrow();
});

test.each([
  ['EPContext', { graph: of([compiled]) }],
  ['EPContext in a subgraph', { graph: inBranch(inBranch(of([compiled]))) }],
  [
    'EPContext in a function',
    { graph: of(), functions: [{ domain: 'mine', name: 'F', node: [compiled] }] },
  ],
  ['a custom operator', { graph: of([makeNode('ai.onnx.contrib:PyOp', [], ['y'])]) }],
  [
    "a function that hides behind a runtime operator's name",
    {
      graph: of([makeNode('com.microsoft:Inverse', [], ['y'])]),
      functions: [{ domain: 'com.microsoft', name: 'Inverse' }],
    },
  ],
])('%s is refused', (_, fields) => {
  expect(check(fields)).toThrow(/is not on this host's list/);
});

test.each([
  ["another model's weight", of([], [externalTensor(WEIGHT, 'b'.repeat(64))])],
  ['a path', of([], [externalTensor(WEIGHT, '../home.json')])],
  ['a range beyond its weight', of([], [externalTensor(WEIGHT, OWN, 8)])],
  ['a path in a subgraph', inBranch(of([], [externalTensor(WEIGHT, '../home.json')]))],
  ['a path in a constant', of([constant(externalTensor(WEIGHT, '../home.json'))])],
])('reading %s is refused', (_, inner) => {
  expect(check({ graph: inner })).toThrow(/not among its weights/);
});

const KEYS = { kind: 'kv', past: 'k', present: 'k2', dtype: 'float32', heads: 2, size: 16 };
const MEMORY = { kind: 'recurrent', past: 'm', present: 'm2', dtype: 'float32', shape: [4, 16] };
const STREAM = { name: 'h', dtype: 'float32', shape: [64] };

test("a declared window must be the attention's own", () => {
  const attention = makeNode('com.microsoft:GroupQueryAttention', ['q', '', '', 'k'], ['y', 'k2'], {
    local_window_size: 7n,
  });
  const model = create(ModelProtoSchema, { graph: of([attention]) });
  const declaring = (window?: number) => () =>
    checkPeerGraph(model, { ...block, state: [{ ...KEYS, window }] } as Block);
  expect(declaring(7)).not.toThrow();
  expect(declaring(undefined)).not.toThrow();
  expect(declaring(6)).toThrow(/a window that its attention does not have/);
});

test.each([
  [{ layers: 2000 }, /in 2000 layers/],
  [{ state: Array(9).fill(KEYS) }, /9 state tensors/],
  [{ state: [KEYS, KEYS] }, /not among its inputs and outputs/],
  [{ state: [{ ...MEMORY, past: 'other' }] }, /not among its inputs and outputs/],
  [{ activations: [{ ...STREAM, name: 'other' }] }, /not among its inputs and outputs/],
  [{ state: [{ ...KEYS, heads: 2 ** 40 }] }, /for a token/],
  [{ activations: [{ ...STREAM, shape: [2 ** 52, 2 ** 52] }] }, /for a token/],
  [{ state: [{ ...MEMORY, shape: [2 ** 20, 2 ** 20] }] }, /of recurrent state/],
  [{ read_bytes: 2 ** 50 }, /reads more bytes/],
])('a block that declares what no model has is refused: %#', (changes, message) => {
  const file = { hash: OWN, bytes: 1 };
  const ports = (...names: string[]) => names.map((name) => ({ name }));
  const declared = {
    ...{ ...block, graph: file, inputs: ports('k', 'm'), outputs: ports('k2', 'm2', 'h') },
    ...{ layers: 1, state: [KEYS, MEMORY], activations: [STREAM], read_bytes: 1 },
  };
  const checkWith = (fields: object) => () =>
    checkPeerManifest({
      ...{ kind: 'language', tokenizer: file, tokenizer_config: file },
      blocks: [{ ...declared, ...fields }],
    } as never);
  expect(checkWith({})).not.toThrow();
  expect(checkWith(changes)).toThrow(message);
});
