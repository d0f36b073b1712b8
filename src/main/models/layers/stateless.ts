// Makes a plain ONNX graph of a described one that keeps no state.
import { create } from '@bufbuild/protobuf';
import { ModelProtoSchema, type ModelProto } from 'onnx-buf';
import { DTYPES, type Dtype } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { makeNode } from '../nodes.ts';
import { declare } from '../ports.ts';
import type { Weight } from '../weights/convert.ts';
import { initializersOf } from './decoder.ts';
import { FUNCTION_OPSET, functionProtoOf, OPSETS } from './functions.ts';
import type { Graph, Value } from './graph.ts';

/** A free size has a name, such as `batch_size`. */
type Shape = readonly (number | string)[];

/** A graph's ports, by their names. Its outputs are float32. */
export interface Ports {
  readonly inputs: Readonly<Record<string, readonly [Dtype, Shape]>>;
  readonly outputs: Readonly<Record<string, readonly [Value, Shape]>>;
}

/** `weights` has all the tensors that the graph reads. */
export async function buildStateless(
  graph: Graph,
  { inputs, outputs }: Ports,
  weights: ReadonlyMap<string, Weight>,
  blobs: Blobs,
): Promise<ModelProto> {
  const { blocks, functions } = graph;
  const portNames = new Map(Object.entries(outputs).map(([port, [{ name }]]) => [name, port]));
  const rename = (name: string): string => portNames.get(name) ?? name;
  const nodes = blocks
    .flatMap((block) => block.nodes)
    .map(([operator, reads, writes, attributes]) =>
      makeNode(operator, reads.map(rename), writes.map(rename), attributes),
    );
  return create(ModelProtoSchema, {
    irVersion: 10n,
    producerName: 'stagecoach',
    opsetImport: functions.size > 0 ? [...OPSETS, FUNCTION_OPSET] : OPSETS,
    functions: [...functions.values()].map(functionProtoOf),
    graph: {
      name: 'encoder',
      node: nodes,
      initializer: await initializersOf(graph, weights, blobs),
      input: Object.entries(inputs).map(([name, [dtype, shape]]) =>
        declare(name, DTYPES[dtype].onnx, [...shape]),
      ),
      output: Object.entries(outputs).map(([name, [, shape]]) =>
        declare(name, DTYPES.float32.onnx, [...shape]),
      ),
    },
  });
}
