import type { GraphProto, TensorProto } from 'onnx-buf';
import { externalDataOf } from '../../../shared/onnx/walk.ts';
import { floatFromHalf, numbersOf } from '../../../shared/tensor-values.ts';
import { dtypeOfOnnx } from '../../../shared/tensor.ts';
import { attributeNamed } from '../nodes.ts';

/** A graph's initializers and `Constant` nodes, by the names that other nodes read them under. */
export function constantsOf(graph: GraphProto): Map<string, TensorProto> {
  const constants = new Map(graph.initializer.map((tensor) => [tensor.name, tensor]));
  for (const node of graph.node) {
    const tensor = node.opType === 'Constant' && attributeNamed(node, 'value')?.t;
    if (tensor) constants.set(node.output[0] ?? '', tensor);
  }
  return constants;
}

/** A constant's elements, if the graph itself holds them. */
export function numbersIn(tensor: TensorProto | undefined): number[] | undefined {
  const dtype = tensor && dtypeOfOnnx(tensor.dataType);
  if (!tensor || !dtype || externalDataOf(tensor)) return undefined;
  const { name, rawData: data, floatData, doubleData, int32Data, int64Data } = tensor;
  if (data.length > 0) return numbersOf({ name, dtype, shape: [], data });
  if (dtype === 'float16') return int32Data.map(floatFromHalf);
  return [...floatData, ...doubleData, ...int32Data, ...int64Data.map(Number)];
}

/** The value of a constant of one element. */
export function scalarIn(tensor: TensorProto | undefined): number | undefined {
  return tensor?.dims.every((size) => size === 1n) ? numbersIn(tensor)?.[0] : undefined;
}
