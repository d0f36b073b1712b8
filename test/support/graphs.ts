import { create, toBinary } from '@bufbuild/protobuf';
import { GraphProtoSchema, ModelProtoSchema, type NodeProto, type TensorProto } from 'onnx-buf';
import * as stock from 'onnxruntime-node';
import { inlineTensor, makeNode } from '../../src/main/models/nodes.ts';
import { declare } from '../../src/main/models/ports.ts';
import { externalFields } from '../../src/shared/onnx/walk.ts';
import { tensorOf, valuesOf } from '../../src/shared/tensor-values.ts';
import { bytesOf, DTYPES, type Dtype, type Tensor } from '../../src/shared/tensor.ts';
import { folderWith } from './folders.ts';
import { seededRandom } from './tiny-checkpoint.ts';

export { makeNode };

type Ports = Record<string, [Dtype, (number | string)[] | null]>;

export function graph(
  inputs: Ports,
  outputs: Ports,
  node: NodeProto[],
  initializer: TensorProto[] = [],
) {
  const declared = (ports: Ports) =>
    Object.entries(ports).map(([name, [dtype, shape]]) => declare(name, DTYPES[dtype].onnx, shape));
  return create(GraphProtoSchema, {
    name: 'test',
    input: declared(inputs),
    output: declared(outputs),
    node,
    initializer,
  });
}

export function onnx(...parameters: Parameters<typeof graph>) {
  const opsetImport = [{ version: 18n }, { domain: 'com.microsoft', version: 1n }];
  return toBinary(
    ModelProtoSchema,
    create(ModelProtoSchema, { irVersion: 9n, opsetImport, graph: graph(...parameters) }),
  );
}

export function randomTensor(name: string, shape: number[], seed = 1): Tensor {
  const random = seededRandom(seed);
  const length = shape.reduce((a, b) => a * b, 1);
  return tensorOf(
    name,
    'float32',
    shape,
    Float32Array.from({ length }, () => random() - 0.5),
  );
}

export function externalTensor(tensor: Tensor, location: string, offset = 0): TensorProto {
  return {
    ...inlineTensor(tensor),
    rawData: undefined as never,
    ...externalFields(location, offset, tensor.data.length),
  };
}

export const WEIGHT = randomTensor('w', [64, 64], 2);
export const X = randomTensor('x', [2, 64], 3);

/** y = relu(x · w), with a weight that is large enough to be stored apart. */
export function dense(weight = inlineTensor(WEIGHT)) {
  const nodes = [makeNode('MatMul', ['x', 'w'], ['product']), makeNode('Relu', ['product'], ['y'])];
  return onnx({ x: ['float32', ['rows', 64]] }, { y: ['float32', ['rows', 64]] }, nodes, [weight]);
}

/** y = |x| after `n` rounds of a loop, so that a run takes as long as a test wants. */
export function slowGraph() {
  const body = graph(
    { round: ['int64', []], going: ['bool', []], state: ['float32', [1]] },
    { still_going: ['bool', []], next: ['float32', [1]] },
    [makeNode('Identity', ['going'], ['still_going']), makeNode('Abs', ['state'], ['next'])],
  );
  return onnx({ n: ['int64', []], x: ['float32', [1]] }, { y: ['float32', [1]] }, [
    makeNode('Loop', ['n', '', 'x'], ['y'], { body }),
  ]);
}

export const slowInputs = (rounds: number) => [
  tensorOf('n', 'int64', [], [rounds]),
  tensorOf('x', 'float32', [1], [-3]),
];

/** The binding takes float16 as its bits. */
const rawValues = ({ dtype, data }: Tensor) =>
  valuesOf({ dtype: dtype === 'float16' ? 'uint16' : dtype, data });

/** The independent answer: the outputs of onnxruntime-node's own binding. */
export async function stockOutputs(
  model: string | Uint8Array,
  inputs: readonly Tensor[],
): Promise<Tensor[]> {
  const session = await stock.InferenceSession.create(model as string, { logSeverityLevel: 3 });
  const feeds = inputs.map((tensor) => [
    tensor.name,
    new stock.Tensor(tensor.dtype as 'float32', rawValues(tensor) as Float32Array, tensor.shape),
  ]);
  const outputs = await session.run(Object.fromEntries(feeds));
  await session.release();
  return session.outputNames.map((name) => {
    const { type, dims, data } = outputs[name];
    return { name, dtype: type as Dtype, shape: dims, data: bytesOf(data as Float32Array) };
  });
}

/** Tensors in a form that `toEqual` compares and prints well. */
export function plain(tensors: readonly Tensor[]) {
  return tensors.map((tensor) => ({
    name: tensor.name,
    dtype: tensor.dtype,
    shape: tensor.shape,
    values: [...valuesOf(tensor)],
  }));
}

/** A stage graph of `dense` that prefers the NPU, so that no timing decides where it ends. */
export function npuFirst() {
  const edges = [
    { from: 'input.x', to: 'only.x' },
    { from: 'only.y', to: 'output.y' },
  ];
  const stages = { only: { graph: 'm.onnx', devices: ['npu', 'cpu'] } };
  return folderWith({
    'm.onnx': dense(),
    'stagecoach.json': { version: 1, name: 'm', stages, edges },
  });
}
