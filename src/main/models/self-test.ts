import { create, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type NodeProto } from 'onnx-buf';
import { seededTensor } from '../../shared/seeded.ts';
import { DTYPES, type Tensor } from '../../shared/tensor.ts';
import { inlineTensor, makeNode } from './nodes.ts';
import { declare } from './ports.ts';

function graphOf(shape: number[], node: NodeProto[], weights: Tensor[]): Uint8Array {
  const ports = ['x', node.at(-1)?.output[0] ?? 'x'];
  const [input, output] = ports.map((name) => [declare(name, DTYPES.float32.onnx, shape)]);
  const graph = { name: 'self-test', input, output, node, initializer: weights.map(inlineTensor) };
  return toBinary(
    ModelProtoSchema,
    create(ModelProtoSchema, { irVersion: 10n, opsetImport: [{ version: 21n }], graph }),
  );
}

/** Enough to see whether the runtime accepts a plugin. It gives a compiler nothing to do. */
export function emptyGraph(): Uint8Array {
  return graphOf([1, 4], [], []);
}

/** Enough to see whether a provider can open its device. */
export function smallestGraph(): Uint8Array {
  return graphOf([1, 4], [makeNode('Relu', ['x'], ['y'])], []);
}

/** Computes in float16 on a float32 `x` of one value. WebGPU loads it on any adapter, and may fail in its run. */
export function float16Graph(): Uint8Array {
  const nodes = [
    makeNode('Cast', ['x'], ['half'], { to: BigInt(DTYPES.float16.onnx) }),
    makeNode('Add', ['half', 'half'], ['sum']),
    makeNode('Cast', ['sum'], ['y'], { to: BigInt(DTYPES.float32.onnx) }),
  ];
  return graphOf([1], nodes, []);
}

/** A convolution and two matrix products, as in a vision model. */
export function smallGraph(): Uint8Array {
  const nodes = [
    makeNode('Conv', ['x', 'kernel'], ['filtered'], {
      kernel_shape: [3n, 3n],
      pads: [1n, 1n, 1n, 1n],
    }),
    makeNode('MatMul', ['filtered', 'up'], ['wide']),
    makeNode('Relu', ['wide'], ['active']),
    makeNode('MatMul', ['active', 'down'], ['y']),
  ];
  const shapes = { kernel: [16, 16, 3, 3], up: [64, 256], down: [256, 64] };
  const weights = Object.entries(shapes).map(([name, shape]) =>
    seededTensor(name, 'float32', shape, -0.1, 0.1),
  );
  return graphOf([1, 16, 64, 64], nodes, weights);
}
