import { create } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { expect, test } from 'vitest';
import type { Block } from '../src/main/models/manifest.ts';
import { checkPeerGraph } from '../src/main/models/peer-graph.ts';
import { externalTensor, graph, makeNode, WEIGHT } from './support/graphs.ts';

const OWN = 'a'.repeat(64);
const block = { weights: [{ hash: OWN, bytes: WEIGHT.data.length }] } as Block;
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
