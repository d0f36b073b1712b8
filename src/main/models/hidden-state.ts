import type { ModelProto } from 'onnx-buf';
import { HIDDEN_STATE } from '../../shared/decoder/step.ts';
import { DTYPES } from '../../shared/tensor.ts';
import { elementTypes } from './cut/element-types.ts';
import { Flow } from './cut/flow.ts';
import { findProjection } from './cut/last-logits.ts';
import { declare, graphOf } from './ports.ts';

const FLOATS: readonly number[] = [DTYPES.float32.onnx, DTYPES.float16.onnx];

/**
 * Makes what the head projects to logits an output too. It is renamed, so the graph gains no node.
 * A head that projects quantised activations stays as it is: an output would keep them from fusing.
 */
export function withHiddenState(head: ModelProto, logits: string): ModelProto {
  const graph = graphOf(head);
  const flow = new Flow(graph);
  const varying = flow.descendants(graph.input.map(({ name }) => name));
  const hidden = findProjection(flow, varying, logits)?.input[0] ?? '';
  const maker = flow.producerOf(hidden)?.opType;
  const type = elementTypes(graph).get(hidden) ?? 0;
  const isPort = graph.output.some(({ name }) => name === hidden);
  if (!maker || maker === 'DequantizeLinear' || isPort || !FLOATS.includes(type)) return head;
  const rename = (name: string): string => (name === hidden ? HIDDEN_STATE : name);
  return {
    ...head,
    graph: {
      ...graph,
      node: graph.node.map((node) => ({
        ...node,
        input: node.input.map(rename),
        output: node.output.map(rename),
      })),
      valueInfo: graph.valueInfo.filter(({ name }) => name !== hidden),
      output: [...graph.output, declare(HIDDEN_STATE, type, null)],
    },
  };
}
