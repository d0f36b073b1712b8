// Turns the calls of layers/experts.ts into our `Experts`, which also does the norm before it and the
// residual after it. A peer may have written a call, so each of its tensors must have exactly the size
// that its attributes say.
import type { ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { KERNEL_DOMAIN } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { Flow } from '../cut/flow.ts';
import { EXPERTS, MOST_EXPERTS, PROJECTIONS } from '../layers/experts.ts';
import { calledOperator } from '../layers/functions.ts';
import {
  attributeNamed,
  integerAttribute,
  makeNode,
  textAttribute,
  type Attributes,
} from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, replaceNodes } from './edit.ts';
import { addKernel, FLOAT, holds, is, type Activations } from './kernel-edit.ts';
import { ACTIVATIONS, productOf, type Product } from './kernel-linears.ts';

type Constants = ReadonlyMap<string, TensorProto>;

/** A sound call, as our operator takes it. */
interface Call {
  readonly x: string;
  readonly width: number;
  /** The logits, the scales and the three matrices. */
  readonly inputs: readonly string[];
  readonly attributes: Attributes;
  readonly isQuantized: boolean;
}

export function hasQuantizedExperts(model: ModelProto): boolean {
  const constants = constantsOf(graphOf(model));
  return graphOf(model).node.some((node) => callOf(node, constants)?.isQuantized);
}

export function isSoundCall(node: NodeProto, constants: Constants): boolean {
  return callOf(node, constants) !== undefined;
}

/** For a graph whose norms are ours already. Nothing is fused across `activations`. */
export function fuseExperts(model: ModelProto, activations: Activations): ModelProto {
  const constants = constantsOf(graphOf(model));
  const flow = new Flow(graphOf(model));
  const normBefore = ({ x, width }: Call): NodeProto | undefined => {
    const norm = activations.has(x) ? undefined : flow.producerOf(x);
    const fits = holds(constants.get(norm?.input[1] ?? ''), FLOAT, width);
    return is(norm, `${KERNEL_DOMAIN}:RmsNorm`) && fits ? norm : undefined;
  };
  /** The call that a sum adds to the very tensor whose norm that call reads. */
  const callUnder = (sum: NodeProto): Call | undefined =>
    sum.input
      .map((name, index) => {
        const isOpen = flow.readersOf(name).length === 1 && !activations.has(name);
        const call = isOpen ? callOf(flow.producerOf(name), constants) : undefined;
        return call && normBefore(call)?.input[0] === sum.input[1 - index] ? call : undefined;
      })
      .find(Boolean);

  return replaceNodes(model, (node, edit) => {
    const isSum = is(node, 'Add') && node.input.length === 2;
    const call = isSum ? callUnder(node) : callOf(node, constants);
    if (!call) return false;
    const norm = normBefore(call);
    const [x = call.x, weight = ''] = norm?.input ?? [];
    const epsilon = (norm && attributeNamed(norm, 'epsilon')?.f) ?? 0;
    const inputs = [x, weight, isSum ? x : '', ...call.inputs];
    addKernel(edit, EXPERTS, inputs, [at(node.output, 0), FLOAT], { ...call.attributes, epsilon });
    return true;
  });
}

function callOf(node: NodeProto | undefined, constants: Constants): Call | undefined {
  if (!node || calledOperator(node) !== EXPERTS || node.output.length !== 1) return undefined;
  const size = (name: string): number => integerAttribute(node, name);
  const [count, chosen] = [size('count'), size('chosen')];
  const [x = '', logits = '', ...rest] = node.input;
  const [gate, up, down] = PROJECTIONS.map((name) =>
    stackOf(node, name, rest.splice(0, size(`${name}_pieces`)), constants),
  );
  const activation = new Map(Object.entries(ACTIVATIONS)).get(
    textAttribute(node, 'activation') ?? '',
  );
  if (!gate || !up || !down || activation === undefined) return undefined;

  const stacks = [gate, up, down];
  const biases = size('has_bias') ? rest.splice(0, stacks.length) : undefined;
  const scales = size('has_scales') ? (rest.shift() ?? '') : undefined;
  const has = (name = '', each: number): boolean => holds(constants.get(name), FLOAT, count * each);
  const { K, N } = up.format;
  const fits =
    node.input.every(Boolean) &&
    rest.length === 0 &&
    chosen >= 1 &&
    chosen <= Math.min(count, MOST_EXPERTS.chosen) &&
    count <= MOST_EXPERTS.count &&
    [gate.format.K, down.format.N].every((own) => own === K) &&
    [gate.format.N, down.format.K].every((own) => own === N) &&
    (!biases || stacks.every(({ format }, index) => has(biases[index], format.N))) &&
    (scales === undefined || has(scales, 1));
  if (!fits) return undefined;

  const formats = stacks.flatMap(({ format }, index) =>
    Object.entries(format).map(
      ([key, value]) => [`${at(PROJECTIONS, index)}_${key}`, BigInt(value)] as const,
    ),
  );
  const matrices = stacks.flatMap(({ pieces }, index) => [...pieces, biases?.[index] ?? '']);
  return {
    x,
    width: K,
    inputs: [logits, scales ?? '', ...matrices],
    attributes: {
      ...Object.fromEntries(formats),
      count: BigInt(count),
      chosen: BigInt(chosen),
      renormalizes: BigInt(size('renormalizes') !== 0),
      activation,
      alpha: attributeNamed(node, 'alpha')?.f ?? 0,
      limit: attributeNamed(node, 'limit')?.f ?? 0,
    },
    isQuantized: stacks.some(({ pieces: [levels] }) => levels),
  };
}

/** Checks a projection as the product with one expert's matrix, which is what the function's body runs. */
function stackOf(
  call: NodeProto,
  name: string,
  pieces: readonly string[],
  constants: Constants,
): Product | undefined {
  const count = attributeNamed(call, 'count')?.i;
  const ofOne = new Map<string, TensorProto>();
  for (const piece of pieces) {
    const stacked = constants.get(piece);
    if (!stacked || stacked.dims[0] !== count) return undefined;
    ofOne.set(piece, { ...stacked, dims: stacked.dims.slice(1) });
  }
  const attribute = call.attribute
    .filter((one) => one.name.startsWith(`${name}_`))
    .map((one) => ({ ...one, name: one.name.slice(name.length + 1) }))
    .filter((one) => !['operator', 'pieces'].includes(one.name));
  const operator = textAttribute(call, `${name}_operator`) ?? '';
  return productOf({ ...makeNode(operator, ['x', ...pieces], ['y']), attribute }, ofOne);
}
