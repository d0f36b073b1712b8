// Decides which nodes of a prepared graph compute on integers, and which tensors must be measured for that.
import type { GraphProto, NodeProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { Flow, writesOf } from '../cut/flow.ts';
import { elementTypeOf } from '../ports.ts';
import { floatWeightsOf } from './weights.ts';

const named = (text: string): Set<string> => new Set(text.split(/\s+/));

/** Their output has only values of their first input, and so keeps its grid. */
export const MOVES = named(`DepthToSpace Expand Flatten Gather GatherElements GlobalMaxPool Identity
  MaxPool Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze`);
export const PRODUCTS = named('Conv ConvTranspose Gemm MatMul');
/** Their second input is a weight, and their third a bias. */
export const WEIGHTED = new Set([...PRODUCTS, 'InstanceNormalization', 'LayerNormalization']);
const OF_ONE = named(`Abs AveragePool Clip Elu Erf Exp Gelu GlobalAveragePool HardSigmoid HardSwish
  LeakyRelu LogSoftmax Neg Pad ReduceMax ReduceMean ReduceSum Relu Resize Sigmoid Softmax Sqrt Tanh`);
const OF_ALL = named('Add Concat Div Max Min Mul PRelu Sub Sum');

/** The places of the inputs that get a grid, less a bias. Empty for an operator that stays float32. */
export function operandsOf({ opType, input }: NodeProto): number[] {
  if (WEIGHTED.has(opType)) return [0, 1];
  if (opType === 'Where') return [1, 2];
  if (OF_ALL.has(opType)) return [...input.keys()];
  return MOVES.has(opType) || OF_ONE.has(opType) ? [0] : [];
}

/** Attention's scores, the mask that an `Add` or a `Where` puts on them, and the result, which a softmax reads. */
export interface Masking {
  readonly node: NodeProto;
  readonly scores: string;
  readonly mask: string;
}

export interface Plan {
  readonly nodes: ReadonlySet<NodeProto>;
  readonly maskings: readonly Masking[];
  /** The nodes that make the masks. They stay float32. */
  readonly maskNodes: ReadonlySet<NodeProto>;
  /** The operands and the results of `nodes`, less the weights. */
  readonly measured: readonly string[];
}

const readsValues = ({ opType }: NodeProto): boolean => opType !== 'Shape' && opType !== 'Size';

export function planOf(graph: GraphProto): Plan {
  const flow = new Flow(graph);
  const types = elementTypes(graph);
  const weights = floatWeightsOf(graph);
  const isFloat = (name: string): boolean => types.get(name) === DTYPES.float32.onnx;
  const writtenBy = (isOne: (node: NodeProto) => boolean): string[] =>
    graph.node.filter(isOne).flatMap(writesOf);
  const inputsOf = (...dtypes: (keyof typeof DTYPES)[]): string[] =>
    graph.input
      .filter((input) => dtypes.some((dtype) => DTYPES[dtype].onnx === elementTypeOf(input)))
      .map(({ name }) => name);

  const computed = flow.descendants(
    writtenBy(({ opType }) => PRODUCTS.has(opType)),
    readsValues,
  );
  const maskings = graph.node.flatMap((node) => maskingBefore(node, flow, computed) ?? []);
  const masks = new Set(maskings.map(({ mask }) => mask));
  const maskNodes = new Set(
    flow.ancestors([...masks], (node) => (readsValues(node) ? flow.readsOf(node) : [])),
  );
  const lookups = writtenBy(({ opType, input }) => MOVES.has(opType) && weights.has(at(input, 0)));
  const data = flow.descendants(
    [...inputsOf('float32', 'float16', 'uint8', 'int8'), ...lookups, ...computed],
    readsValues,
  );
  // A number that follows from integers alone, such as a count of tokens, may be one that no example had.
  const counted = flow.descendants(inputsOf('int64', 'int32', 'bool'), readsValues);
  const hasRange = (name: string): boolean =>
    isFloat(name) && (data.has(name) || masks.has(name) || !counted.has(name));

  const nodes = graph.node.filter((node) => {
    const operands = operandsOf(node).map((place) => node.input[place] ?? '');
    const [, , bias] = WEIGHTED.has(node.opType) ? node.input : [];
    return (
      operands.length > 0 &&
      operands.every(hasRange) &&
      writesOf(node).every((name) => isFloat(name) && data.has(name)) &&
      (!bias || weights.has(bias)) &&
      !maskNodes.has(node)
    );
  });
  const touched = nodes.flatMap((node) => [
    ...operandsOf(node).map((place) => at(node.input, place)),
    ...writesOf(node),
  ]);
  const planned = new Set(nodes);
  return {
    nodes: planned,
    maskings: maskings.filter(({ node }) => planned.has(node)),
    maskNodes,
    measured: [...new Set(touched)].filter((name) => !weights.has(name)),
  };
}

function maskingBefore(
  softmax: NodeProto,
  flow: Flow,
  computed: ReadonlySet<string>,
): Masking | undefined {
  if (softmax.opType !== 'Softmax') return undefined;
  let node = flow.producerOf(softmax.input[0]);
  while (node && ['Reshape', 'Identity'].includes(node.opType))
    node = flow.producerOf(node.input[0]);
  if (node?.opType !== 'Add' && node?.opType !== 'Where') return undefined;
  const operands = node.input.slice(-2);
  const scores = operands.find((name) => computed.has(name));
  const mask = operands.find((name) => !computed.has(name));
  return scores !== undefined && mask !== undefined ? { node, scores, mask } : undefined;
}
