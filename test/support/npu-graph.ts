import { inlineTensor } from '../../src/main/models/nodes.ts';
import { folderWith } from './folders.ts';
import { makeNode, onnx, WEIGHT } from './graphs.ts';

/** A stage graph, "classify", of whose backbone the virtual NPU takes three nodes and leaves an Erf. */
export function partlyOnNpu() {
  const graph = (
    nodes: ReturnType<typeof makeNode>[],
    weights: ReturnType<typeof inlineTensor>[],
  ) => onnx({ x: ['float32', [1, 64]] }, { y: ['float32', [1, 64]] }, nodes, weights);
  const backbone = [
    makeNode('MatMul', ['x', 'w'], ['product']),
    makeNode('Mul', ['product', 'x'], ['gated']),
    makeNode('Relu', ['gated'], ['positive']),
    makeNode('Erf', ['positive'], ['y']),
  ];
  return folderWith({
    'backbone.onnx': graph(backbone, [inlineTensor(WEIGHT)]),
    'head.onnx': graph([makeNode('Softmax', ['x'], ['y'])], []),
    'stagecoach.json': {
      version: 1,
      name: 'classify',
      stages: {
        backbone: { graph: 'backbone.onnx', devices: ['npu', 'cpu'] },
        head: { graph: 'head.onnx', devices: ['npu', 'cpu'] },
      },
      edges: [
        { from: 'input.x', to: 'backbone.x' },
        { from: 'backbone.y', to: 'head.x' },
        { from: 'head.y', to: 'output.y' },
      ],
    },
  });
}
