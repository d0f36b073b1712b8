import path from 'node:path';
import { create } from '@bufbuild/protobuf';
import { AttributeProto_AttributeType, AttributeProtoSchema } from 'onnx-buf';
import { afterAll, expect, test } from 'vitest';
import { sha256 } from '../src/main/models/blobs.ts';
import { readBlock } from '../src/main/models/compose.ts';
import { attributeNamed } from '../src/main/models/nodes.ts';
import { folderWith } from './support/folders.ts';
import { makeNode, onnx } from './support/graphs.ts';
import { startHost } from './support/host.ts';

const { host, call, close } = await startHost();
afterAll(close);

const CODE = Buffer.from('compiled code');

function context(input: string, output: string, text: string, attributes = {}) {
  const node = makeNode('com.microsoft:EPContext', [input], [output], attributes);
  const type = AttributeProto_AttributeType.STRING;
  node.attribute.push(
    create(AttributeProtoSchema, { name: 'ep_cache_context', type, s: Buffer.from(text) }),
  );
  return node;
}

function source(location: string) {
  const graph = onnx({ x: ['float32', [1]] }, { y: ['float32', [1]] }, [
    makeNode('Relu', ['x'], ['a']),
    context('a', 'b', location, { embed_mode: 0n }),
    context('b', 'c', '', { embed_mode: 0n, main_context: 0n }),
    context('c', 'y', 'embedded code'),
  ]);
  const folder = folderWith({ 'net/net.onnx': graph, 'net/npu.bin': CODE, 'other.bin': CODE });
  return path.join(folder, 'net/net.onnx');
}

test('a precompiled graph is stored uncut, with the file of its code', async () => {
  const { name } = await call('add', { source: source('./npu.bin') });
  const { blocks } = (await host.store.model(name)).manifest;
  const hash = sha256(CODE);
  expect(blocks.map(({ weights }) => weights)).toEqual([[{ hash, bytes: CODE.length }]]);
  expect(await host.store.blobs.read(hash)).toEqual(CODE);
  const { graph } = await readBlock(host.store.blobs, blocks[0]);
  const texts = graph.node
    .slice(1)
    .map((node) => Buffer.from(attributeNamed(node, 'ep_cache_context').s).toString());
  expect(texts).toEqual([hash, '', 'embedded code']);
});

test('that file must lie inside the model', async () => {
  await expect(call('add', { source: source('../other.bin') })).rejects.toMatchObject({
    code: 'path_escapes_model',
  });
});
