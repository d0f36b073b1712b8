import type { ModelProto, NodeProto, ValueInfoProto } from 'onnx-buf';
import { DTYPES } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { Flow, writesOf } from '../cut/flow.ts';
import { makeNode } from '../nodes.ts';
import { declare, graphOf, infoOf } from '../ports.ts';
import { Edit, withEdit } from './edit.ts';

const FLOAT = DTYPES.float32.onnx;
const HALF = DTYPES.float16.onnx;

/** Norms, powers, reductions and all that is not named here stay in float32. */
const HALVED = new Set(
  `Add Concat Expand FusedMatMul Gather Gemm Identity IsNaN MatMul MatMulNBits Mul Neg Reshape Shape
   Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze Where`.split(/\s+/),
);

export function halfName(name: string): string {
  return `${name}/half`;
}

/**
 * Computes in float16. The float32 `ports` become float16 under their `halfName`; other inputs and
 * outputs stay as they are. Weights stay in their files, behind casts that the runtime folds.
 */
export function toFloat16(model: ModelProto, ports: ReadonlySet<string>): ModelProto {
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
