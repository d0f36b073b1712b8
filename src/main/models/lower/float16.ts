import type { ModelProto, NodeProto, ValueInfoProto } from 'onnx-buf';
import { MASKED_IN_FLOAT16 } from '../../../shared/decoder/fixed-feeds.ts';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import { HIDDEN_STATE } from '../../../shared/decoder/step.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { Flow, writesOf } from '../cut/flow.ts';
import { attributeNamed, makeNode } from '../nodes.ts';
import { declare, graphOf, infoOf } from '../ports.ts';
import { constantsOf, Edit, numbersIn, replaceNodes, scalarIn, withEdit } from './edit.ts';

/** A constant of this size or more is an exporter's stand-in for infinity. */
const STANDS_FOR_INFINITY = 1e9;

const FLOAT = DTYPES.float32.onnx;
const HALF = DTYPES.float16.onnx;

/** Norms, powers, reductions and all that is not named here stay in float32. */
const HALVED = new Set(
  `Add Concat Expand FusedMatMul Gather Gemm GroupQueryAttention Identity IsNaN MatMul MatMulNBits Mul
   Neg Reshape Shape Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze Where`.split(
    /\s+/,
  ),
);

export function halfName(name: string): string {
  return `${name}/half`;
}

/** Keys or values as a graph has them once their ports are float16. */
export function halfCache(tensor: KvTensor): KvTensor {
  const names = { past: halfName(tensor.past), present: halfName(tensor.present) };
  return { ...tensor, ...names, dtype: 'float16' };
}

/** The first output of a norm has a size that no text can raise, and attention's is a mean of projections of that. */
const BOUNDING = /^((Skip)?(Simplified)?LayerNormalization|RMSNormalization|GroupQueryAttention)$/;

/**
 * The outputs of the quantised products that no text can take beyond float16. An MLP's last product is not
 * among them: its input is a product of two projections, and a few tokens make that thousands of times as
 * large as the others do. Nor is the head, whose logits float16 would round to a sixty-fourth.
 */
export function boundedProducts(model: ModelProto): Set<string> {
  const { node: nodes } = graphOf(model);
  const bounded = new Set(
    nodes.flatMap(({ opType, output }) => (BOUNDING.test(opType) ? output.slice(0, 1) : [])),
  );
  bounded.delete(HIDDEN_STATE);
  return new Set(
    nodes.flatMap(({ opType, input: [x = ''], output }) =>
      opType === 'MatMulNBits' && bounded.has(x) ? output : [],
    ),
  );
}

/**
 * Computes in float16. The float32 `ports` become float16 under their `halfName`; other inputs and
 * outputs stay as they are. Weights stay in their files, behind casts that the runtime folds.
 * With `onlyAtPorts`, the only nodes that change are those that read or write the `ports`, or make the `products`.
 */
export function toFloat16(
  model: ModelProto,
  ports: ReadonlySet<string>,
  { onlyAtPorts = false, products = new Set<string>() } = {},
): ModelProto {
  const graph = graphOf(model);
  const types = elementTypes(graph);
  const isFloat = (name: string): boolean => types.get(name) === FLOAT;
  // What follows from shapes and constants alone is folded at load, at its full precision.
  const varying = new Flow(graph).descendants(
    graph.input.map(({ name }) => name),
    ({ opType }) => opType !== 'Shape',
  );
  const isHalved = ({ opType, input, output }: NodeProto): boolean =>
    HALVED.has(opType) &&
    (!onlyAtPorts ||
      products.has(output[0] ?? '') ||
      [...input, ...output].some((name) => ports.has(name))) &&
    input.some((name) => varying.has(name)) &&
    input.some(isFloat) &&
    [...input, ...output].every((name) => name === '' || types.has(name));

  const edit = new Edit();
  const halves = new Set<string>();
  const offerAsFloat = (name: string): void => {
    halves.add(name);
    const cast = makeNode('Cast', [halfName(name)], [name], { to: BigInt(FLOAT) });
    edit.keep({ ...cast, name: `stagecoach/${name}/float` });
  };
  const asHalf = (name: string): string => {
    if (!isFloat(name)) return name;
    if (halves.has(name)) return halfName(name);
    return edit.node('Cast', [name], halfName(name), { to: BigInt(HALF) });
  };
  const isRetyped = ({ name }: ValueInfoProto): boolean => ports.has(name) && isFloat(name);
  for (const { name } of graph.input.filter(isRetyped)) offerAsFloat(name);
  for (const node of graph.node) {
    if (!isHalved(node)) {
      edit.keep(node);
      continue;
    }
    const output = node.output.map((name) => (isFloat(name) ? halfName(name) : name));
    edit.keep({ ...node, input: node.input.map(asHalf), output });
    writesOf(node).filter(isFloat).forEach(offerAsFloat);
  }
  for (const { name } of graph.output.filter(isRetyped)) asHalf(name);

  const retype = (value: ValueInfoProto): ValueInfoProto =>
    isRetyped(value) ? declare(halfName(value.name), HALF, infoOf(value).shape) : value;
  return withEdit(model, edit, {
    input: graph.input.map(retype),
    output: graph.output.map(retype),
  });
}

/**
 * Makes one operator of each RMS norm that PyTorch spelt out. In float16 the square of 256 overflows,
 * and hidden states get a hundred times as large. The fused operator sums in float32.
 */
export function fuseNorms(model: ModelProto): ModelProto {
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const constants = constantsOf(graph);
  const types = elementTypes(graph);
  const source = flow.producerOf.bind(flow);
  const scalar = (name: string | undefined): number | undefined =>
    scalarIn(constants.get(name ?? ''));

  /** The epsilon, if `root` is the root of the mean of the squares of `input`, plus that. */
  const epsilonOf = (root: string | undefined, input: string): number | undefined => {
    const sum = source(source(root, 'Sqrt')?.input[0], 'Add');
    const mean = source(sum?.input[0], 'ReduceMean');
    const square = source(mean?.input[0], 'Pow');
    if (!mean || square?.input[0] !== input || scalar(square.input[1]) !== 2) return undefined;
    const axes =
      attributeNamed(mean, 'axes')?.ints ?? numbersIn(constants.get(mean.input[1] ?? ''));
    const isLastAxis = axes?.join() === '-1' && attributeNamed(mean, 'keepdims')?.i !== 0n;
    return isLastAxis ? scalar(sum?.input[1]) : undefined;
  };
  const normOf = (name: string): { input: string; epsilon: number } | undefined => {
    const node = flow.producerOf(source(name, 'Cast')?.input[0] ?? name);
    const [input = '', other] = node?.input ?? [];
    const division = source(other, 'Div');
    const inverted =
      scalar(division?.input[0]) === 1 ? division?.input[1] : source(other, 'Reciprocal')?.input[0];
    const root = { Div: other, Mul: inverted }[node?.opType ?? ''];
    const epsilon = epsilonOf(root, input);
    // With the mean taken off it is a layer norm, which the providers recognise themselves.
    return epsilon === undefined || source(input, 'Sub') ? undefined : { input, epsilon };
  };

  return replaceNodes(model, (node, edit) => {
    const weight = node.input.find((name) => (constants.get(name)?.dims[0] ?? 0n) > 1n);
    if (node.opType !== 'Mul' || !weight || constants.get(weight)?.dims.length !== 1) return false;
    const norm = normOf(node.input.find((name) => name !== weight) ?? '');
    const type = types.get(weight) ?? 0;
    if (!norm) return false;
    const input =
      types.get(norm.input) === type
        ? norm.input
        : edit.node('Cast', [norm.input], `${at(node.output, 0)}/input`, { to: BigInt(type) });
    const attributes = { axis: -1n, epsilon: norm.epsilon };
    const fused = makeNode(
      'SimplifiedLayerNormalization',
      [input, weight],
      node.output,
      attributes,
    );
    edit.keep({ ...fused, name: node.name });
    return true;
  });
}

/** In float16 a mask's "minus a lot" becomes infinite, and then its product with 0 is no number. */
export function finiteMasks(model: ModelProto): ModelProto {
  const huge = new Set<string>();
  for (const [name, tensor] of constantsOf(graphOf(model))) {
    const isScalar = tensor.dataType === DTYPES.float32.onnx && tensor.dims.length === 0;
    if (isScalar && (scalarIn(tensor) ?? 0) <= -STANDS_FOR_INFINITY) huge.add(name);
  }
  return replaceNodes(model, (node, edit) => {
    if (!node.input.some((name) => huge.has(name))) return false;
    const input = node.input.map((name) =>
      huge.has(name) ? edit.constant('float32', MASKED_IN_FLOAT16) : name,
    );
    edit.keep({ ...node, input });
    return true;
  });
}
