// Passes that replace single operators which a provider lacks, or which it computes wrongly.
import type { ModelProto, NodeProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { dtypeOfOnnx, DTYPES, type Dtype } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import {
  attributeNamed,
  integerAttribute,
  makeNode,
  splitSkipNorm,
  textAttribute,
  type Attributes,
} from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, numbersIn, replaceNodes, TO_THE_END, type Edit } from './edit.ts';

interface Site {
  readonly node: NodeProto;
  readonly edit: Edit;
  readonly output: string;
  /** Of the node's first input. */
  readonly dtype: Dtype | undefined;
  readonly constants: ReturnType<typeof constantsOf>;
}

/** Each function adds the plain operators for one fused node. It returns false to leave the node as it is. */
const EXPANSIONS = {
  FusedMatMul: transposedProduct,
  MatMulNBits: biasApart,
  SkipSimplifiedLayerNormalization: sumThenNorm,
  SkipLayerNormalization: sumThenNorm,
  BiasGelu: biasThenGelu,
  FastGelu: tanhGelu,
  CausalConvWithState: plainConvolution,
  GatedRMSNorm: normThenGate,
  LinearAttentionGate: plainGates,
  MultiHeadAttention: plainFullAttention,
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

/** Adds a node under the fused node's name, by which the report of placement finds its weights. */
function namedLikeFused(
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
  namedLikeFused(site, 'MatMul', [input, factor], output);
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

function sumThenNorm({ node, edit }: Site): boolean {
  const [, mean, deviation] = node.output;
  if (mean || deviation) return false;
  const { sums, norm } = splitSkipNorm(node);
  for (const sum of sums) edit.node('Add', sum.input, sum.name);
  edit.keep({ ...norm, name: node.name });
  return true;
}

function biasThenGelu(site: Site): boolean {
  const { node, edit, output } = site;
  edit.node(
    'com.microsoft:Gelu',
    [namedLikeFused(site, 'Add', node.input, `${output}/biased`)],
    output,
  );
  return true;
}

/** x · sigmoid(2u), which equals the usual x · (1 + tanh u) / 2. */
function tanhGelu(site: Site): boolean {
  const { node, edit, output, dtype } = site;
  if (!dtype) return false;
  const x = node.input[1]
    ? namedLikeFused(site, 'Add', node.input, `${output}/biased`)
    : at(node.input, 0);
  const step = (operator: string, name: string, ...inputs: string[]): string =>
    edit.node(operator, inputs, `${output}/${name}`);
  const slope = 2 * Math.sqrt(2 / Math.PI);
  const square = step('Mul', 'square', x, x);
  const bend = step('Mul', 'bend', square, edit.constant(dtype, 0.044715 * slope));
  const factor = step('Add', 'factor', bend, edit.constant(dtype, slope));
  edit.node('Mul', [x, step('Sigmoid', 'gate', step('Mul', 'inner', x, factor))], output);
  return true;
}

function withoutAttribute(
  model: ModelProto,
  name: string,
  applies: (node: NodeProto) => boolean,
): ModelProto {
  return replaceNodes(model, (node, edit) => {
    if (!attributeNamed(node, name)?.i || !applies(node)) return false;
    edit.keep({ ...node, attribute: node.attribute.filter((other) => other.name !== name) });
    return true;
  });
}

/** At `accuracy_level` 4 a provider may round activations to int8, each in its own way. */
export function exactActivations(model: ModelProto): ModelProto {
  return withoutAttribute(model, 'accuracy_level', ({ opType }) => opType === 'MatMulNBits');
}

/**
 * With `allowzero`, which PyTorch's exporter sets, DirectML takes a size of -1 literally.
 * The attribute matters only to a shape that holds a 0.
 */
export function withoutAllowZero(model: ModelProto): ModelProto {
  const constants = constantsOf(graphOf(model));
  return withoutAttribute(
    model,
    'allowzero',
    ({ opType, input }) =>
      opType === 'Reshape' && !numbersIn(constants.get(input[1] ?? ''))?.includes(0),
  );
}

/**
 * Lengthens the input of each `MatMulNBits` with zeros, to whole groups. With `inPairs`, a row's
 * 4-bit zero points also fill whole bytes, at the price of one more group of weights.
 */
export function wholeGroups(model: ModelProto, inPairs = false): ModelProto {
  const types = elementTypes(graphOf(model));
  const constants = constantsOf(graphOf(model));
  return replaceNodes(model, (node, edit) => {
    if (node.opType !== 'MatMulNBits') return false;
    const [input = '', levels = '', scales = '', ...rest] = node.input;
    const [zeroPoints = '', groupOrder] = rest;
    const [columns, groupSize] = [
      integerAttribute(node, 'K'),
      integerAttribute(node, 'block_size'),
    ];
    const groups = Math.ceil(columns / groupSize);
    const rankOf = (name: string): number | undefined => constants.get(name)?.dims.length;
    const sharesBytes =
      integerAttribute(node, 'bits') === 4 && dtypeOfOnnx(types.get(zeroPoints) ?? 0) === 'uint8';
    const canGrow = rankOf(levels) === 3 && rankOf(scales) === 2;
    const addsGroup = inPairs && sharesBytes && canGrow && groups > 1 && groups % 2 === 1;
    const missing = (groups + Number(addsGroup)) * groupSize - columns;
    const dtype = dtypeOfOnnx(types.get(input) ?? 0);
    if (!dtype || groupOrder || !(missing > 0 && missing <= columns)) return false;

    // Pad would need the input's rank, which a graph need not declare.
    const longer = `${input}/plus ${missing}`;
    const some = edit.slice(input, `${longer}/some`, -1, [0, missing]);
    const zeros = edit.node('Mul', [some, edit.constant(dtype, 0)], `${longer}/zeros`);
    edit.node('Concat', [input, zeros], longer, { axis: -1n });
    const grown = (name: string, pads: number[]): string =>
      addsGroup ? edit.node('Pad', [name, edit.constant('int64', pads)], `${name}/paired`) : name;
    edit.keep({
      ...node,
      input: [longer, grown(levels, [0, 0, 0, 0, 1, 0]), grown(scales, [0, 0, 0, 1]), ...rest],
      attribute: node.attribute.map((attribute) =>
        attribute.name === 'K' ? { ...attribute, i: BigInt(columns + missing) } : attribute,
      ),
    });
    return true;
  });
}

/** Qualcomm's NPU gets an RMS norm over at most this many values wrong, if its input has four axes. */
const NARROW_NORM = 32n;

/** Gives each such norm its input as a matrix. */
export function flatNorms(model: ModelProto): ModelProto {
  const constants = constantsOf(graphOf(model));
  return replaceNodes(model, (node, edit) => {
    const [input = '', weight = ''] = node.input;
    const [width, ...further] = constants.get(weight)?.dims ?? [];
    const isNorm = ['SimplifiedLayerNormalization', 'RMSNormalization'].includes(node.opType);
    const isOfRows = (attributeNamed(node, 'axis')?.i ?? -1n) === -1n && further.length === 0;
    if (!isNorm || !isOfRows || !width || width > NARROW_NORM || node.output.length > 1)
      return false;
    const output = at(node.output, 0);
    const rows = edit.reshape(input, `${output}/rows`, [-1, Number(width)]);
    const normed = edit.keep({ ...node, input: [rows, weight], output: [`${output}/flat`] });
    edit.node('Reshape', [normed, edit.node('Shape', [input], `${output}/sizes`)], output);
    return true;
  });
}

/** What the fused operator adds to the score of a key that is masked, unless it says otherwise. */
const MASKED_SCORE = -10_000;

/** Attention in the form that `attendToAll` writes. An exporter's may have other ranks, so it stays. */
function plainFullAttention(site: Site): boolean {
  const { node, edit, output, dtype } = site;
  const [query = '', key = '', value = '', biases, mask, bias, ...state] = node.input;
  const scale = attributeNamed(node, 'scale')?.f;
  const isOurs = output === `${query}/attention` && node.output.length === 1;
  if (!isOurs || !dtype || !scale || biases || state.length > 0) return false;
  const step = (operator: string, name: string, ...inputs: string[]): string =>
    edit.node(operator, inputs, `${output}/${name}`);
  const byHead = (input: string, name: string, order: number[]): string => {
    const shape = [0, 0, integerAttribute(node, 'num_heads'), -1];
    const heads = edit.reshape(input, `${output}/${name}/heads`, shape);
    return edit.transpose(heads, `${output}/${name}`, order);
  };
  // Scaling before the product keeps the scores within float16's range.
  const scaled = step('Mul', 'scaled', query, edit.constant(dtype, scale));
  const queries = byHead(scaled, 'queries', [0, 2, 1, 3]);
  let scores = step('MatMul', 'scores', queries, byHead(key, 'keys', [0, 2, 3, 1]));
  if (bias) scores = step('Add', 'biased', scores, bias);
  if (mask) {
    const kept = edit.node('Cast', [mask], `${mask}/kept`, { to: BigInt(DTYPES[dtype].onnx) });
    const hidden = edit.node('Sub', [edit.constant(dtype, 1), kept], `${mask}/hidden`);
    const added = edit.node('Mul', [hidden, edit.constant(dtype, MASKED_SCORE)], `${mask}/added`);
    scores = step('Add', 'masked', scores, edit.reshape(added, `${mask}/rows`, [0, 1, 1, -1]));
  }
  const shares = edit.node('Softmax', [scores], `${output}/shares`, { axis: -1n });
  const mixed = step('MatMul', 'mixed', shares, byHead(value, 'values', [0, 2, 1, 3]));
  edit.reshape(edit.transpose(mixed, `${output}/by_token`, [0, 2, 1, 3]), output, [0, 0, -1]);
  return true;
}

/** A short convolution over the state and the new tokens. The last of those become the next state. */
function plainConvolution(site: Site): boolean {
  const { node, edit, output, constants } = site;
  const [input = '', weight = '', bias = '', past = ''] = node.input;
  const [channels = 0n, , width = 0n, ...further] = constants.get(weight)?.dims ?? [];
  const isUsual = node.attribute.every(({ name, i }) =>
    name === 'ndim' || name === 'dilation' ? i === 1n : i === 0n,
  );
  if (!isUsual || !past || width < 2n || further.length > 0) return false;
  const longer = edit.node('Concat', [past, input], `${output}/with_past`, { axis: 2n });
  edit.slice(longer, at(node.output, 1), 2, [1 - Number(width), TO_THE_END]);
  const hasSilu = (textAttribute(node, 'activation') ?? 'none') !== 'none';
  const inputs = [longer, weight, bias].filter(Boolean);
  const attributes = { group: channels, kernel_shape: [width] };
  const mixed = namedLikeFused(
    site,
    'Conv',
    inputs,
    hasSilu ? `${output}/mixed` : output,
    attributes,
  );
  if (hasSilu) edit.node('Mul', [mixed, edit.node('Sigmoid', [mixed], `${mixed}/sigmoid`)], output);
  return true;
}

/** An RMS norm of each head, times the gate's SiLU or sigmoid. */
function normThenGate(site: Site): boolean {
  const { node, edit, output, constants } = site;
  const [input = '', weight = '', gate = ''] = node.input;
  const size = constants.get(weight)?.dims[0];
  if (!size) return false;
  const heads = edit.reshape(input, `${output}/heads`, [-1, Number(size)]);
  const attributes = { axis: -1n, epsilon: attributeNamed(node, 'epsilon')?.f ?? 1e-5 };
  const normed = namedLikeFused(
    site,
    'SimplifiedLayerNormalization',
    [heads, weight],
    `${output}/normed`,
    attributes,
  );
  const joined = edit.node(
    'Reshape',
    [normed, edit.node('Shape', [gate], `${output}/shape`)],
    `${output}/joined`,
  );
  const sigmoid = edit.node('Sigmoid', [gate], `${output}/sigmoid`);
  const isSilu = textAttribute(node, 'activation') !== 'sigmoid';
  edit.node(
    'Mul',
    [joined, isSilu ? edit.node('Mul', [gate, sigmoid], `${output}/silu`) : sigmoid],
    output,
  );
  return true;
}

/** The decay and the update rate of linear attention. The decay is computed in float32. */
function plainGates({ node, edit, output, dtype }: Site): boolean {
  const [input = '', bias = '', scale = '', rate = ''] = node.input;
  if (!dtype) return false;
  const wide = edit.node('Cast', [input], `${output}/wide`, { to: BigInt(DTYPES.float32.onnx) });
  const soft = edit.node(
    'Softplus',
    [edit.node('Add', [wide, bias], `${output}/biased`)],
    `${output}/soft`,
  );
  const decay = edit.node('Mul', [soft, scale], `${output}/scaled`);
  edit.node('Cast', [decay], output, { to: BigInt(DTYPES[dtype].onnx) });
  if (node.output[1]) edit.node('Sigmoid', [rate], node.output[1]);
  return true;
}
