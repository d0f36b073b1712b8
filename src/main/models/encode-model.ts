import { setImmediate } from 'node:timers/promises';
import { create, toBinary } from '@bufbuild/protobuf';
import { BinaryWriter, WireType } from '@bufbuild/protobuf/wire';
import { GraphProtoSchema, ModelProtoSchema, type ModelProto } from 'onnx-buf';
import { graphOf } from './ports.ts';

/** Encoding this many takes a few milliseconds; an export by PyTorch has 250 nodes in each layer. */
const ITEMS_PER_TURN = 200;

/** A model's bytes, made in pieces so that the event loop goes on turning. */
export async function encodeModel(model: ModelProto): Promise<Uint8Array> {
  const graph = graphOf(model);
  const writer = new BinaryWriter().raw(toBinary(ModelProtoSchema, { ...model, graph: undefined }));
  writer.tag(ModelProtoSchema.field.graph.number, WireType.LengthDelimited).fork();
  writer.raw(toBinary(GraphProtoSchema, { ...graph, node: [], initializer: [], valueInfo: [] }));
  for (const list of ['node', 'initializer', 'valueInfo'] as const) {
    for (let start = 0; start < graph[list].length; start += ITEMS_PER_TURN) {
      const piece = { [list]: graph[list].slice(start, start + ITEMS_PER_TURN) };
      writer.raw(toBinary(GraphProtoSchema, create(GraphProtoSchema, piece)));
      await setImmediate();
    }
  }
  return writer.join().finish();
}
