import type { GraphProto } from 'onnx-buf';
import { SKIP_NORMS } from '../nodes.ts';
import { Flow } from './flow.ts';

/**
 * Whether a decoder adds the results of RMS norms to its residual stream. Nothing then keeps those norms'
 * weights small, and Gemma 3's stream is reported to reach 800,000, twelve times float16's largest value.
 * That depends on the text, so a trial of a device can't rule it out.
 */
export function mayExceedFloat16(graph: GraphProto): boolean {
  const flow = new Flow(graph);
  const isNormed = (name: string): boolean =>
    flow.producerOf(name, 'SimplifiedLayerNormalization') !== undefined;
  const stored = new Set(graph.initializer.map(({ name }) => name));
  return graph.node.some(({ opType, input }) => {
    const summands = opType === 'Add' || Object.hasOwn(SKIP_NORMS, opType) ? input.slice(0, 2) : [];
    return summands.some(isNormed) && !summands.some((name) => stored.has(name));
  });
}
