import type { GraphProto, NodeProto } from 'onnx-buf';
import { elementCount } from '../../../shared/tensor.ts';
import { attributeNamed } from '../nodes.ts';
import { infoOf } from '../ports.ts';
import { writesOf } from './flow.ts';

/**
 * A rough size for each tensor, to compare cuts by: its elements, with free dimensions as 1. Most
 * exporters declare no inner shapes. A projection's weights then tell, and other operators are
 * taken to keep the size of their largest input.
 */
export function tensorSizes(graph: GraphProto): Map<string, number> {
  const sizes = new Map<string, number>();
  for (const { name, shape } of [...graph.valueInfo, ...graph.input, ...graph.output].map(infoOf)) {
    if (shape)
      sizes.set(name, elementCount(shape.map((size) => (typeof size === 'number' ? size : 1))));
  }
  const weights = new Map(graph.initializer.map(({ name, dims }) => [name, dims]));
  const outputWidth = (node: NodeProto): bigint | undefined => {
    const [first, second] = node.input.map((name) => weights.get(name));
    if (node.opType === 'Shape' || node.opType === 'Size') return 1n;
    if (node.opType === 'Gather') return first?.at(-1);
    if (node.opType === 'Gemm') return second?.at(attributeNamed(node, 'transB')?.i ? 0 : 1);
    return node.opType.includes('MatMul')
      ? (attributeNamed(node, 'N')?.i ?? second?.at(-1))
      : undefined;
  };
  for (const node of graph.node) {
    const inherited = node.input.reduce(
      (largest, name) => Math.max(largest, sizes.get(name) ?? 1),
      1,
    );
    for (const name of writesOf(node)) {
      if (!sizes.has(name)) sizes.set(name, Number(outputWidth(node) ?? inherited));
    }
  }
  return sizes;
}
