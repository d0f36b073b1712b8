import type { GraphProto, ModelProto, NodeProto } from 'onnx-buf';
import type { FeedInfo } from '../../../shared/decoder/layout.ts';
import { tensorOf } from '../../../shared/tensor-values.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { calledOperator } from '../layers/functions.ts';
import { TILED_PRODUCT } from '../layers/tiled.ts';
import { inlineTensor, makeNode } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import type { DecoderPorts } from './decoder-ports.ts';
import { Flow } from './flow.ts';

/** The index, counted from the end, of the first token whose logits are wanted. */
export const LOGITS_FROM: FeedInfo = {
  name: 'stagecoach.logits_from',
  role: 'logits_from',
  dtype: 'int64',
  rank: 1,
};

const PROJECTIONS = /^(Fused|DynamicQuantize)?MatMul(NBits|Bnb4|Integer|IntegerToFloat)?$/;
const ELEMENTWISE = ['Add', 'Cast', 'Div', 'Identity', 'Mul', 'Tanh'];

/** The matrix product that a tensor comes from, through nothing but elementwise operators. */
export function findProjection(
  flow: Flow,
  varying: ReadonlySet<string>,
  name: string,
): NodeProto | undefined {
  const stack = [name];
  const seen = new Set<NodeProto>();
  for (let next = stack.pop(); next !== undefined; next = stack.pop()) {
    const node = flow.producerOf(next);
    if (!node || !varying.has(next) || seen.has(node)) continue;
    seen.add(node);
    if (PROJECTIONS.test(node.opType) || calledOperator(node) === TILED_PRODUCT) return node;
    if (ELEMENTWISE.includes(node.opType))
      for (const input of node.input.toReversed()) stack.push(input);
  }
  return undefined;
}

/**
 * Makes the head project only the last tokens: over a prompt, the others' logits would take more
 * time and memory than many layers. Undefined if the graph has no plain projection before `logits`.
 */
export function keepLastLogits(
  model: ModelProto,
  { logits, tokenInput }: DecoderPorts,
): ModelProto | undefined {
  if (logits.shape?.length !== 3 || !logits.dtype) return undefined;
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const varying = flow.descendants([tokenInput.name]);
  const projection = findProjection(flow, varying, logits.name);
  const [hidden, ...otherInputs] = projection?.input ?? [];
  if (!projection || hidden === undefined || !varying.has(hidden)) return undefined;

  const kept = `${hidden}/last`;
  const constants = [
    tensorOf(`${kept}/end`, 'int64', [1], [2n ** 63n - 1n]),
    tensorOf(`${kept}/axis`, 'int64', [1], [1]),
  ];
  const slice = makeNode(
    'Slice',
    [hidden, LOGITS_FROM.name, ...constants.map(({ name }) => name)],
    [kept],
  );
  const shortened = flow.descendants(projection.output);
  const fewer = declare(logits.name, DTYPES[logits.dtype].onnx, logits.shape.with(1, null));
  const changes: Partial<GraphProto> = {
    node: graph.node.flatMap((node) =>
      node === projection ? [slice, { ...node, input: [kept, ...otherInputs] }] : node,
    ),
    initializer: [...graph.initializer, ...constants.map(inlineTensor)],
    valueInfo: graph.valueInfo.filter(({ name }) => !shortened.has(name)),
    input: [...graph.input, declare(LOGITS_FROM.name, DTYPES.int64.onnx, [1])],
    output: graph.output.map((value) => (value.name === logits.name ? fewer : value)),
  };
  return { ...model, graph: { ...graph, ...changes } };
}
