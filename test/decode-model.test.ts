import { create, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { expect, test } from 'vitest';
import { makeNode } from '../src/main/models/nodes.ts';
import { declare } from '../src/main/models/ports.ts';
import { decodeModel } from '../src/main/models/serialization.ts';

const indices = [...Array(1001).keys()];
const model = create(ModelProtoSchema, {
  irVersion: 9n,
  opsetImport: [{ version: 18n }],
  functions: [{ name: 'own' }],
  graph: {
    name: 'long',
    input: [declare('h0', 1, [1])],
    node: indices.map((index) => makeNode('Relu', [`h${index}`], [`h${index + 1}`])),
    initializer: [{ name: 'w', dataType: 1, floatData: [1] }],
    valueInfo: [declare('h1', 1, [1])],
  },
});
const bytes = toBinary(ModelProtoSchema, model);

test('a model is read as in one piece, while the event loop turns', async () => {
  let hasTurned = false;
  setImmediate(() => (hasTurned = true));
  const read = await decodeModel(bytes);
  expect(hasTurned).toBe(true);
  expect(Buffer.from(toBinary(ModelProtoSchema, read)).equals(bytes)).toBe(true);
  await expect(decodeModel(bytes.subarray(0, 5000))).rejects.toThrow();
});
