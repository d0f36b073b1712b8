// Turns matrix products into our `Linear`, which also does the norm before it, and the bias, the gate
// and the residual after it. Between two nodes, nothing reads weights, so fewer nodes decode faster.
import type { ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { Flow } from '../cut/flow.ts';
import { attributeNamed, integerAttribute, splitSkipNorm } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, Edit, replaceNodes } from './edit.ts';
import {
  addKernel,
  FLOAT,
  HALF,
  hasOnly,
  holds,
  is,
  MOST,
  widened,
  type Activations,
} from './kernel-edit.ts';
import { addLookup, formatOfProduct, type TiledFormat } from './kernel-tiles.ts';

const BITS = [2, 4, 8];
const GROUP_SIZES = [16, 32, 64, 128, 256];
/** As `Activation` in native/kernels.h. */
export const ACTIVATIONS = { silu: 0n, gelu: 1n, clamped: 2n };

type Constants = ReadonlyMap<string, TensorProto>;

/** The names of a matrix's tensors. A float32 matrix takes the place of the scales. */
interface Matrix {
  readonly levels: string;
  readonly scales: string;
  readonly zeroPoints: string;
  readonly floatZeroPoints: string;
  readonly bias: string;
}
const NO_MATRIX: Matrix = { levels: '', scales: '', zeroPoints: '', floatZeroPoints: '', bias: '' };

interface Norm {
  readonly input: string;
  readonly weight: string;
  readonly width: number;
  readonly epsilon: number;
}

interface Linear {
  readonly input: string;
  /** The element type of its input, its output and its scales. */
  readonly type: number;
  readonly format: Readonly<Record<'K' | 'N' | 'bits' | 'block_size', number>> | TiledFormat;
  readonly weights: Matrix;
  readonly gate?: Matrix;
  readonly activation?: bigint;
  readonly residual?: string;
}

/** A product's sizes and format, and its matrix's inputs up to the bias. */
export interface Product extends Pick<Linear, 'format'> {
  readonly pieces: readonly string[];
}

/** Undefined unless our kernels can read the node's matrix just as it lies in its files. */
export function productOf(node: NodeProto, constants: Constants): Product | undefined {
  const linear =
    quantizedLinear(node, constants) ??
    (is(node, 'MatMul') ? undefined : floatLinear(node, constants, new Edit()));
  if (linear?.type !== FLOAT || linear.weights.bias) return undefined;
  const { levels, scales, zeroPoints, floatZeroPoints } = linear.weights;
  return { format: linear.format, pieces: [levels, scales, zeroPoints, floatZeroPoints] };
}

export function hasQuantizedProduct(model: ModelProto): boolean {
  const constants = constantsOf(graphOf(model));
  return graphOf(model).node.some((node) => quantizedLinear(node, constants));
}

/**
 * In a decoder, norms and float32 products become ours
 * too: the runtime rounds those otherwise for one row than for several. Nothing is fused across `activations`.
 */
export function fuseLinears(
  original: ModelProto,
  isDecoder: boolean,
  activations: Activations,
): ModelProto {
  const constants = constantsOf(graphOf(original));
  const types = elementTypes(graphOf(original));
  const model = isDecoder ? withoutSkipNorms(original, types) : original;
  const flow = new Flow(graphOf(model));
  /** By their outputs. Each is added as it is found, and dropped if a larger one has taken it in. */
  const linears = new Map<string, Linear>();
  const norms = new Map<string, Norm>();
  /** The widths of the tensors that are normed, which the residual stream is. */
  const widths = new Map<string, number>();

  /** A linear that can take in a node that reads its output. */
  const open = (name: string, readers = 1): Linear | undefined => {
    const linear = flow.readersOf(name).length === readers ? linears.get(name) : undefined;
    return linear?.type === FLOAT && !linear.residual && !activations.has(name)
      ? linear
      : undefined;
  };
  const withSummand = (name: string, other: string): Linear | undefined => {
    const linear = open(name);
    if (!linear || name === other) return undefined;
    const { weights, gate, format } = linear;
    if (widths.get(other) === format.N && !constants.has(other))
      return { ...linear, residual: other };
    const isBias = constants.get(other)?.dims.join() === `${format.N}` && !gate && !weights.bias;
    return isBias ? { ...linear, weights: { ...weights, bias: other } } : undefined;
  };
  const withGate = (name: string, other: string): Linear | undefined => {
    const [ofSilu, ofGelu] = [inputOfSilu(flow, other), inputOfGelu(flow, other)];
    const [up, gate] = [open(name), ofGelu ? open(ofGelu) : open(ofSilu ?? '', 2)];
    if (!up || !gate || up.gate || gate.gate || up.input !== gate.input) return undefined;
    const isAlike = JSON.stringify(up.format) === JSON.stringify(gate.format);
    const activation = ofGelu ? ACTIVATIONS.gelu : ACTIVATIONS.silu;
    return isAlike ? { ...up, gate: gate.weights, activation } : undefined;
  };
  const linearOf = (node: NodeProto, edit: Edit): Linear | undefined => {
    const [first = '', second = ''] = node.input;
    const fuse = is(node, 'Add') ? withSummand : is(node, 'Mul') ? withGate : undefined;
    if (fuse) return fuse(first, second) ?? fuse(second, first);
    return (
      quantizedLinear(node, constants) ??
      (isDecoder ? floatLinear(node, constants, edit) : undefined)
    );
  };

  return replaceNodes(model, (node, edit) => {
    const [output = ''] = node.output;
    const norm = isDecoder ? normOf(node, constants) : undefined;
    if (norm && (types.get(norm.input) ?? types.get(output)) === FLOAT) {
      if (!activations.has(output)) norms.set(output, norm);
      widths.set(norm.input, norm.width);
      const { input, weight, epsilon } = norm;
      addKernel(edit, 'RmsNorm', [input, weight], [output, FLOAT], { epsilon });
      return true;
    }
    const linear = linearOf(node, edit);
    if (!linear) return addLookup(edit, node, constants);
    linears.set(output, linear);
    addLinear(edit, linear, norms.get(linear.input), output);
    return true;
  });
}

function addLinear(edit: Edit, linear: Linear, before: Norm | undefined, output: string): void {
  const { input, type, format, weights, gate = NO_MATRIX, activation = 0n, residual = '' } = linear;
  const norm = before?.width === format.K ? before : undefined;
  const wide = (name: string): string => widened(edit, name, type);
  const inputs = [weights, gate].flatMap(
    ({ levels, scales, zeroPoints, floatZeroPoints, bias }) => [
      ...[levels, wide(scales), zeroPoints],
      ...[wide(floatZeroPoints), wide(bias)],
    ],
  );
  const sizes = Object.entries(format).map(([name, size]) => [name, BigInt(size)] as const);
  addKernel(
    edit,
    'Linear',
    [norm?.input ?? wide(input), norm?.weight ?? '', residual, ...inputs],
    [output, type],
    { ...Object.fromEntries(sizes), activation, epsilon: norm?.epsilon ?? 0 },
  );
}

function quantizedLinear(node: NodeProto, constants: Constants): Linear | undefined {
  const format = formatOfProduct(node, constants);
  if (!format) return groupedLinear(node, constants);
  const [input = '', levels = ''] = node.input;
  return { input, type: FLOAT, format, weights: { ...NO_MATRIX, levels } };
}

/** Undefined unless the node is a `MatMulNBits` whose tensors have the sizes that it states. */
export function groupedLinear(node: NodeProto, constants: Constants): Linear | undefined {
  const read = ['K', 'N', 'bits', 'block_size', 'accuracy_level'];
  if (!is(node, 'com.microsoft:MatMulNBits') || !hasOnly(node, read, { weight_prepacked: [0n] }))
    return undefined;
  const [input = '', levels = '', scales = '', zeros = '', order, bias = ''] = node.input;
  const size = (name: string): number => integerAttribute(node, name);
  const [K, N, groupSize] = [size('K'), size('N'), size('block_size')];
  const bits = attributeNamed(node, 'bits') ? size('bits') : 4;
  const groups = Math.ceil(K / groupSize);
  const type = constants.get(scales)?.dataType === HALF ? HALF : FLOAT;
  const has = (name: string, elementType: number, perColumn: number): boolean =>
    holds(constants.get(name), elementType, N * perColumn);
  const isPacked = has(zeros, DTYPES.uint8.onnx, Math.ceil((groups * bits) / 8));
  const fits =
    [K, N].every((count) => count > 0 && count <= MOST.size) &&
    BITS.includes(bits) &&
    GROUP_SIZES.includes(groupSize) &&
    has(levels, DTYPES.uint8.onnx, (groups * groupSize * bits) / 8) &&
    has(scales, type, groups) &&
    (!zeros || isPacked || has(zeros, type, groups)) &&
    (!bias || has(bias, type, 1));
  // With an order of its own (GPTQ's act-order), a group's weights don't lie side by side.
  if (!fits || order || !input || node.output.length !== 1) return undefined;
  const [zeroPoints, floatZeroPoints] = isPacked ? [zeros, ''] : ['', zeros];
  const weights = { levels, scales, zeroPoints, floatZeroPoints, bias };
  return { input, type, format: { K, N, bits, block_size: groupSize }, weights };
}

/** A product with a float32 matrix. Import writes a checkpoint's with `transB`, in our kernel's order. */
function floatLinear(node: NodeProto, constants: Constants, edit: Edit): Linear | undefined {
  const isInOrder =
    is(node, 'com.microsoft:FusedMatMul') &&
    hasOnly(node, ['transB']) &&
    integerAttribute(node, 'transB') === 1;
  const [input = '', matrix = ''] = node.input;
  const { dataType, dims = [] } = constants.get(matrix) ?? {};
  const [N = 0, K = 0] = (isInOrder ? dims : dims.toReversed()).map(Number);
  const fits = dims.length === 2 && [K, N].every((count) => count > 0 && count <= MOST.size);
  if (!(isInOrder || is(node, 'MatMul')) || !fits || dataType !== FLOAT) return undefined;
  // The runtime transposes it once, as it loads. Its own kernel would make a copy too.
  const scales = isInOrder
    ? matrix
    : edit.transpose(matrix, `${KERNEL_PREFIX}${matrix}/transposed`, [1, 0]);
  const format = { K, N, bits: 32, block_size: 0 };
  return { input, type: FLOAT, format, weights: { ...NO_MATRIX, scales } };
}

function normOf(node: NodeProto, constants: Constants): Norm | undefined {
  if (!is(node, 'SimplifiedLayerNormalization')) return undefined;
  const [input = '', weight = ''] = node.input;
  const { dataType, dims = [] } = constants.get(weight) ?? {};
  const isPlain = hasOnly(node, ['epsilon'], { axis: [-1n], stash_type: [1n] });
  if (!isPlain || node.output.slice(1).some(Boolean) || dataType !== FLOAT) return undefined;
  const width = dims.length === 1 ? Number(at(dims, 0)) : 0;
  const epsilon = attributeNamed(node, 'epsilon')?.f ?? 1e-5;
  return width > 1 ? { input, weight, width, epsilon } : undefined;
}

/** The sum then goes into the product before it, and the norm into those after it. */
function withoutSkipNorms(model: ModelProto, types: Map<string, number>): ModelProto {
  return replaceNodes(model, (node, edit) => {
    const [normed = '', ...statistics] = node.output.slice(0, 3);
    const isSkipNorm = is(node, 'com.microsoft:SkipSimplifiedLayerNormalization');
    if (!isSkipNorm || statistics.some(Boolean) || types.get(normed) !== FLOAT) return false;
    const { sums, norm } = splitSkipNorm(node);
    for (const part of [...sums, norm]) edit.keep(part);
    return true;
  });
}

/** The `x` of a tensor that is `x * sigmoid(x)`. */
function inputOfSilu(flow: Flow, name: string): string | undefined {
  const product = flow.producerOf(name);
  if (!product || !is(product, 'Mul')) return undefined;
  return product.input.find((x, index) => {
    const sigmoid = flow.producerOf(product.input[1 - index]);
    return is(sigmoid, 'Sigmoid') && sigmoid?.input[0] === x;
  });
}

/** The input of a GELU with tanh, which has no bias of its own. */
function inputOfGelu(flow: Flow, name: string): string | undefined {
  const node = flow.producerOf(name);
  return is(node, 'com.microsoft:FastGelu') && !node?.input[1] ? node?.input[0] : undefined;
}
