import type { GraphProto, ModelProto, ValueInfoProto } from 'onnx-buf';
import { dtypeOfOnnx, type TensorInfo } from '../../shared/tensor.ts';

export { declare } from '../../shared/onnx/declare.ts';

export function graphOf(model: ModelProto): GraphProto {
  if (!model.graph) throw new Error('The ONNX model has no graph');
  return model.graph;
}

export function elementTypeOf({ type }: ValueInfoProto): number | undefined {
  const elementType = type?.value.case === 'tensorType' ? type.value.value.elemType : 0;
  return elementType === 0 ? undefined : elementType;
}

export function infoOf(value: ValueInfoProto): TensorInfo {
  const type = value.type?.value;
  const dimensions = type?.case === 'tensorType' ? type.value.shape?.dim : undefined;
  const shape = dimensions?.map(({ value: size }) => {
    // Exporters write -1, or the largest int64, for a size that is free.
    if (size.case === 'dimValue')
      return size.value < 0n || size.value > Number.MAX_SAFE_INTEGER ? null : Number(size.value);
    return size.case === 'dimParam' && size.value !== '' ? size.value : null;
  });
  return {
    name: value.name,
    dtype: dtypeOfOnnx(elementTypeOf(value) ?? 0) ?? null,
    shape: shape ?? null,
  };
}

/** A graph's inputs and outputs. Before IR 4, every weight had to be listed as an input too. */
export function portsOfGraph(model: ModelProto): { inputs: TensorInfo[]; outputs: TensorInfo[] } {
  const graph = graphOf(model);
  const stored = new Set(graph.initializer.map(({ name }) => name));
  const inputs = graph.input
    .filter(({ name }) => model.irVersion >= 4n || !stored.has(name))
    .map((input) => ({ ...infoOf(input), ...(stored.has(input.name) && { optional: true }) }));
  return { inputs, outputs: graph.output.map(infoOf) };
}
