import type { ModelProto, NodeProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { dtypeOfOnnx, type Dtype } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { attributeNamed, makeNode, type Attributes } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, replaceNodes, type Edit } from './edit.ts';

interface Site {
  readonly node: NodeProto;
  readonly edit: Edit;
  readonly output: string;
  /** Of the node's first input. */
  readonly dtype: Dtype | undefined;
  readonly constants: ReturnType<typeof constantsOf>;
}

/** Each adds the plain operators for one fused node, or declines. */
const EXPANSIONS = {
  FusedMatMul: transposedProduct,
  MatMulNBits: biasApart,
  SkipSimplifiedLayerNormalization: (site: Site) =>
    sumThenNorm(site, 'SimplifiedLayerNormalization', 3),
  SkipLayerNormalization: (site: Site) => sumThenNorm(site, 'LayerNormalization', 4),
  BiasGelu: biasThenGelu,
  FastGelu: tanhGelu,
};
export type FusedOperator = keyof typeof EXPANSIONS;
export const FUSED_OPERATORS = Object.keys(EXPANSIONS) as FusedOperator[];

export function plainOperators(model: ModelProto, lacking: readonly FusedOperator[]): ModelProto {
  const types = elementTypes(graphOf(model));
  const constants = constantsOf(graphOf(model));
  return replaceNodes(model, (node, edit) => {
    const operator = lacking.find((name) => name === node.opType);
    if (!operator || node.domain !== 'com.microsoft') return false;
    const dtype = dtypeOfOnnx(types.get(at(node.input, 0)) ?? 0);
    return EXPANSIONS[operator]({ node, edit, output: at(node.output, 0), dtype, constants });
  });
}

/** Adds the node that takes over the fused one's name. */
function heir(
  { node, edit }: Site,
  operator: string,
  inputs: string[],
  output: string,
  attributes?: Attributes,
): string {
  return edit.keep({ ...makeNode(operator, inputs, [output], attributes), name: node.name });
}

function transposedProduct(site: Site): boolean {
  const { node, edit, output, constants } = site;
  const [input = '', weight = ''] = node.input;
  const isPlain = node.attribute.every(({ name, i, f }) =>
    name === 'alpha' ? f === 1 : name === 'transB' || i === 0n,
  );
  if (!isPlain || constants.get(weight)?.dims.length !== 2) return false;
  const isTransposed = Boolean(attributeNamed(node, 'transB')?.i);
  const factor = isTransposed ? edit.transpose(weight, `${weight}/transposed`, [1, 0]) : weight;
  heir(site, 'MatMul', [input, factor], output);
  return true;
}

/** Takes out the bias, and the empty names of optional inputs. */
function biasApart({ node, edit, output }: Site): boolean {
  const bias = node.input[5];
  const input = node.input.slice(0, 5);
  while (input.at(-1) === '') input.pop();
  if (input.length === node.input.length) return false;
  const product = edit.keep({ ...node, input, output: [bias ? `${output}/unbiased` : output] });
  if (bias) edit.node('Add', [product, bias], output);
  return true;
}

function sumThenNorm(site: Site, norm: string, biasIndex: number): boolean {
  const { node, edit, output } = site;
  const [input = '', skip = '', ...weights] = node.input.slice(0, biasIndex);
  const bias = node.input[biasIndex];
  const [, mean, deviation, named = ''] = node.output;
  if (mean || deviation) return false;
  const total = named || `${output}/sum`;
  const sum = edit.node('Add', [input, skip], bias ? `${total}/unbiased` : total);
  if (bias) edit.node('Add', [sum, bias], total);
  const epsilon = attributeNamed(node, 'epsilon')?.f ?? 1e-12;
  heir(site, norm, [total, ...weights.filter(Boolean)], output, { axis: -1n, epsilon });
  return true;
}

function biasThenGelu(site: Site): boolean {
  const { node, edit, output } = site;
  edit.node('com.microsoft:Gelu', [heir(site, 'Add', node.input, `${output}/biased`)], output);
  return true;
}

/** x · sigmoid(2u), which equals the usual x · (1 + tanh u) / 2. */
function tanhGelu(site: Site): boolean {
  const { node, edit, output, dtype } = site;
  if (!dtype) return false;
  const x = node.input[1] ? heir(site, 'Add', node.input, `${output}/biased`) : at(node.input, 0);
  const step = (operator: string, name: string, ...inputs: string[]): string =>
    edit.node(operator, inputs, `${output}/${name}`);
  const slope = 2 * Math.sqrt(2 / Math.PI);
  const square = step('Mul', 'square', x, x);
  const bend = step('Mul', 'bend', square, edit.constant(dtype, 0.044715 * slope));
  const factor = step('Add', 'factor', bend, edit.constant(dtype, slope));
  edit.node('Mul', [x, step('Sigmoid', 'gate', step('Mul', 'inner', x, factor))], output);
  return true;
}
