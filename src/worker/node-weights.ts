import { fromBinary, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type ModelProto, type ValueInfoProto } from 'onnx-buf';
import { sum } from '../shared/lists.ts';
import { readModelFile } from '../shared/onnx/model-file.ts';
import { externalDataOf, isPrecompiled, nodesIn, tensorsIn } from '../shared/onnx/walk.ts';
import { DTYPES, dtypeOfOnnx, elementCount } from '../shared/tensor.ts';
import type { NodeWeights } from './placement.ts';

/** Below this, a graph has only shapes and constants, which say nothing of where its work is. */
const LEAST_WEIGHT_BYTES = 1024;

/** The `docString` of a graph's input that is one of its weights. */
export const BOUND_WEIGHT = 'stagecoach.weight';

interface Traced {
  /** With a name for every node, as the runtime reports its assignment by names. */
  readonly graph: string | Uint8Array;
  readonly weights: NodeWeights;
  readonly isPrecompiled: boolean;
}

/** `feeds` are the inputs that a decoder's worker makes itself, such as positions. */
export function traceWeights(graph: string | Uint8Array, feeds: readonly string[] = []): Traced {
  const isFile = typeof graph === 'string';
  const model = isFile ? readModelFile(graph) : fromBinary(ModelProtoSchema, graph);
  const unnamed = isFile ? [] : nodesIn(model).filter(({ name }) => name === '');
  unnamed.forEach((node, index) => (node.name = `stagecoach.node${index}`));
  return {
    graph: unnamed.length > 0 ? toBinary(ModelProtoSchema, model) : graph,
    weights: weightsByNode(model, new Set(feeds)),
    isPrecompiled: isPrecompiled(model),
  };
}

/** A weight that is only cast, dequantised or reshaped on its way counts for the node that uses it. */
function weightsByNode(model: ModelProto, fed: Set<string>): NodeWeights {
  const constants = new Map(
    tensorsIn(model).map((tensor) => [
      tensor.name,
      externalDataOf(tensor)?.length ?? tensor.rawData.length + 4 * tensor.floatData.length,
    ]),
  );
  for (const input of model.graph?.input ?? [])
    if (input.docString === BOUND_WEIGHT) constants.set(input.name, declaredBytes(input));
  const weights = new Map<string, number>();
  for (const { name, opType, input, output, attribute } of nodesIn(model)) {
    const inputs = input.filter((tensor) => tensor !== '');
    const own =
      opType === 'Constant' && attribute[0]?.t ? externalDataOf(attribute[0].t)?.length : 0;
    const bytes = sum(inputs.map((tensor) => constants.get(tensor) ?? 0)) + (own ?? 0);
    if (inputs.every((tensor) => constants.has(tensor))) {
      for (const tensor of output) constants.set(tensor, bytes / output.length);
    } else if (inputs.every((tensor) => constants.has(tensor) || fed.has(tensor))) {
      // It doesn't see the text. It looks positions up in a rotary table, say, which is none of the work.
      for (const tensor of output) fed.add(tensor);
    } else {
      // Attention reads only a row of its rotary tables, which can be as large as a layer.
      const counts = bytes >= LEAST_WEIGHT_BYTES && opType !== 'GroupQueryAttention';
      weights.set(name, counts ? bytes : 0);
    }
  }
  return weights;
}

/** The types that we have no name for are the quantised ones, such as int4. */
function declaredBytes({ type }: ValueInfoProto): number {
  const tensor = type?.value.case === 'tensorType' ? type.value.value : undefined;
  const dtype = dtypeOfOnnx(tensor?.elemType ?? 0);
  const sizes = tensor?.shape?.dim.map(({ value }) => Number(value.value)) ?? [];
  return elementCount(sizes) * (dtype ? DTYPES[dtype].bytes : 1 / 2);
}
