import { create, fromBinary, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, OperatorSetIdProtoSchema, type ModelProto } from 'onnx-buf';
import { expect, test } from 'vitest';
import { RUNTIME } from '../src/main/models/sources/runtime-versions.ts';
import { folderWith } from './support/folders.ts';
import { dense, makeNode, stockOutputs, X } from './support/graphs.ts';
import { importHere } from './support/import-here.ts';

function stamped(
  irVersion: bigint,
  opsets: Record<string, bigint>,
  edit?: (model: ModelProto) => unknown,
) {
  const model = fromBinary(ModelProtoSchema, dense());
  model.irVersion = irVersion;
  model.opsetImport = Object.entries(opsets).map(([domain, version]) =>
    create(OperatorSetIdProtoSchema, { domain, version }),
  );
  edit?.(model);
  return toBinary(ModelProtoSchema, model);
}

const { irVersion, opsets } = RUNTIME;

test('the versions that import lowers to are the newest that the runtime loads', async () => {
  expect(await stockOutputs(stamped(irVersion, opsets), [X])).toHaveLength(1);
  await expect(stockOutputs(stamped(irVersion + 1n, opsets), [X])).rejects.toThrow(/IR version/);
  for (const [domain, version] of Object.entries(opsets)) {
    const newer = stamped(irVersion, { ...opsets, [domain]: version + 1n });
    await expect(stockOutputs(newer, [X])).rejects.toThrow(/opset/);
  }
});

test.each([
  ['alone', {}],
  [
    'as a stage',
    {
      'stagecoach.json': {
        version: 1,
        stages: { a: { graph: 'a.onnx' } },
        edges: [
          { from: 'input.x', to: 'a.x' },
          { from: 'a.y', to: 'output.y' },
        ],
      },
    },
  ],
])('a graph with newer stamps and nothing new is the same model, %s', async (_, files) => {
  const idOf = async (graph: Uint8Array) =>
    (await importHere(folderWith({ ...files, 'a.onnx': graph }))).id;
  expect(await idOf(stamped(14n, { '': 29n, 'ai.onnx.ml': 6n }))).toBe(
    await idOf(stamped(irVersion, opsets)),
  );
});

const withNode =
  (operator: string, attributes = {}) =>
  (model: ModelProto) =>
    model.graph.node.push(makeNode(operator, ['y'], ['z'], attributes));

test.each([
  [stamped(14n, { '': 29n }, withNode('Log1p')), /Log1p of operator set 29/],
  [stamped(14n, { '': 29n }, withNode('HammingWindow')), /HammingWindow/],
  [stamped(14n, { '': 28n }, withNode('SpaceToDepth', { mode: 1n })), /SpaceToDepth.mode/],
  [stamped(14n, { '': 99n }), /operator set 99/],
  [stamped(14n, opsets, (model) => (model.graph.initializer[0].dataType = 27)), /element type 27/],
])('one that needs something new is refused by its name: %#', async (graph, message) => {
  await expect(importHere(folderWith({ 'a.onnx': graph }))).rejects.toThrow(message);
});
