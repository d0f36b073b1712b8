import { setImmediate } from 'node:timers/promises';
import { create, mergeFromBinary, toBinary } from '@bufbuild/protobuf';
import { BinaryReader, BinaryWriter, WireType } from '@bufbuild/protobuf/wire';
import { GraphProtoSchema, ModelProtoSchema, type GraphProto, type ModelProto } from 'onnx-buf';
import { census, type Allowance } from '../../shared/onnx/census.ts';
import { unreadableModel } from '../../shared/onnx/model-file.ts';
import { graphOf } from './ports.ts';

/** Encoding this many takes a few milliseconds; an export by PyTorch has 250 nodes in each layer. */
const ITEMS_PER_TURN = 200;

const SLICE_ITEMS = 500;
const GRAPH_FIELD = ModelProtoSchema.field.graph.number;
const KNOWN_ONLY = { readUnknownFields: false };

/**
 * Reads a model a slice in each turn of the event loop: a large graph read at once would stall the
 * host for over 100 ms. Fields that ONNX's schema doesn't have are dropped.
 */
export async function decodeModel(bytes: Uint8Array, allowance?: Allowance): Promise<ModelProto> {
  try {
    const walk = census(ModelProtoSchema, bytes, allowance);
    while (!walk.next().done) await setImmediate();
    return await decodeInSlices(bytes);
  } catch (error) {
    throw unreadableModel("A block's graph", error);
  }
}

async function decodeInSlices(bytes: Uint8Array): Promise<ModelProto> {
  const model = create(ModelProtoSchema);
  const reader = new BinaryReader(bytes);
  for (let count = 1; reader.pos < reader.len; count++) {
    if (count % SLICE_ITEMS === 0) await setImmediate();
    const start = reader.pos;
    const [field, type] = reader.tag();
    if (field === GRAPH_FIELD && type === WireType.LengthDelimited) {
      await mergeGraph((model.graph ??= create(GraphProtoSchema)), reader.bytes());
    } else {
      reader.skip(type, field);
      mergeFromBinary(ModelProtoSchema, model, bytes.subarray(start, reader.pos), KNOWN_ONLY);
    }
  }
  if (!model.graph) throw new Error('it holds no graph');
  return model;
}

async function mergeGraph(graph: GraphProto, bytes: Uint8Array): Promise<void> {
  for (const reader = new BinaryReader(bytes); reader.pos < reader.len;) {
    const start = reader.pos;
    if (start > 0) await setImmediate();
    for (let count = 0; count < SLICE_ITEMS && reader.pos < reader.len; count++) {
      const [field, type] = reader.tag();
      reader.skip(type, field);
    }
    mergeFromBinary(GraphProtoSchema, graph, bytes.subarray(start, reader.pos), KNOWN_ONLY);
  }
}

/** A model's bytes, made in pieces so that the event loop goes on turning. */
export async function encodeModel(model: ModelProto): Promise<Uint8Array> {
  const graph = graphOf(model);
  const writer = new BinaryWriter().raw(toBinary(ModelProtoSchema, { ...model, graph: undefined }));
  writer.tag(GRAPH_FIELD, WireType.LengthDelimited).fork();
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
