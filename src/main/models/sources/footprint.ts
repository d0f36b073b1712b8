import type { ModelProto, NodeProto } from 'onnx-buf';
import { sum } from '../../../shared/lists.ts';
import { externalDataOf, nodesIn, tensorsIn } from '../../../shared/onnx/walk.ts';
import { byteCount, DTYPES, elementCount } from '../../../shared/tensor.ts';
import { tensorSizes } from '../cut/tensor-sizes.ts';
import { EXPERTS, PROJECTIONS } from '../layers/experts.ts';
import { calledOperator } from '../layers/functions.ts';
import { TILED_PRODUCT } from '../layers/tiled.ts';
import { totalBytes, type BlobRef, type Block, type Footprint } from '../manifest.ts';
import { integerAttribute } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { tiledTypeOf, unpackedBits, unpackedPieces } from '../weights/tiles.ts';

/** These read a weight where it lies in its file. */
const READS_IN_PLACE = /^(Gather|Slice|GroupQueryAttention|RotaryEmbedding|EmbedLayerNorm|Shape)/;
/** These rearrange a weight into a buffer of their own, and the runtime then unmaps the file. */
const PACKS = /MatMul|Gemm|Attention/;
/** The runtime copies a convolution's filters twice, and the heap keeps most of the first copy. */
const CONVOLUTION_COPIES = 1.75;
/** How many of an expert's matrices the runtime's arena may hold as float32. */
const UNPACKED_COPIES = 4;

interface Weight {
  readonly hash: string;
  readonly bytes: number;
  readonly elements: number;
  readonly isHalf: boolean;
}

/** The bytes that a node's use of a weight takes: all the time, while loading, and during a run. */
interface Cost {
  readonly held: number;
  readonly loading: number;
  readonly running?: number;
}

/** The memory that the CPU provider needs for a stored graph. The factors were measured on x64 with AVX2. */
export function footprintOf(model: ModelProto, blobs: readonly BlobRef[]): Footprint {
  const weights = new Map(
    tensorsIn(model).flatMap((tensor): [string, Weight][] => {
      const { location: hash, length: bytes = 0 } = externalDataOf(tensor) ?? {};
      const elements = elementCount(tensor.dims.map(Number));
      const isHalf = tensor.dataType === DTYPES.float16.onnx;
      return hash === undefined ? [] : [[tensor.name, { hash, bytes, elements, isHalf }]];
    }),
  );
  const nodes = nodesIn(model);
  const uses = nodes.flatMap((node) =>
    node.input.flatMap((name, position) => {
      const weight = weights.get(name);
      return weight ? { hash: weight.hash, cost: costOf(node, position, weight) } : [];
    }),
  );
  const costs = uses.flatMap(({ cost }) => cost ?? []);
  const used = new Set(uses.map(({ hash }) => hash));
  const inPlace = new Set(uses.filter(({ cost }) => !cost).map(({ hash }) => hash));
  const tensors = [...tensorSizes(graphOf(model)).values()];
  const isForKernels = nodes.some(
    (node) => calledOperator(node) === TILED_PRODUCT || hasRoundedExperts(node),
  );
  const loops = nodes.filter(callsExperts).map((node) => expertLoopBytes(node, weights));
  return {
    nodes: nodes.length,
    packed_bytes: Math.ceil(sum(costs.map(({ held }) => held))),
    mapped: blobs.flatMap(({ hash }, index) => (inPlace.has(hash) || !used.has(hash) ? index : [])),
    loading_bytes: largest(costs.map(({ loading }) => loading)),
    unpacking_bytes: largest([...costs.map(({ running = 0 }) => running), ...loops]),
    tensor_bytes: 4 * largest(tensors.filter((size) => size < 2 ** 40)),
    ...(isForKernels && { for_kernels: true }),
  };
}

/** What one token reads: all weights but the tables that it looks rows up in, and the experts that it passes over. */
export function readSizesOf(
  model: ModelProto,
  blobs: readonly BlobRef[],
): Pick<Block, 'read_bytes' | 'experts'> {
  const bytesReadBy = (nodes: readonly NodeProto[]): number => {
    const names = new Set(nodes.flatMap(({ input }) => input));
    const read = tensorsIn(model).filter(({ name }) => names.has(name));
    const hashes = new Set(read.map((tensor) => externalDataOf(tensor)?.location));
    return totalBytes(blobs.filter(({ hash }) => hashes.has(hash)));
  };
  const computing = nodesIn(model).filter(({ opType }) => !READS_IN_PLACE.test(opType));
  const calls = computing.filter(callsExperts);
  const [count = 0, chosen = 0] = ['count', 'chosen'].map(
    (name) => calls[0] && integerAttribute(calls[0], name),
  );
  const allBytes = bytesReadBy(computing);
  if (chosen < 1 || chosen > count) return { read_bytes: allBytes };
  const bytes = bytesReadBy(calls);
  const passedBytes = Math.floor((bytes / count) * (count - chosen));
  return { read_bytes: allBytes - passedBytes, experts: { bytes, count, chosen } };
}

function callsExperts(node: NodeProto): boolean {
  return calledOperator(node) === EXPERTS;
}

/** A float32 matrix has neither of these attributes. */
function hasRoundedExperts(node: NodeProto): boolean {
  return callsExperts(node) && node.attribute.some(({ name }) => /_(bits|format)$/.test(name));
}

/** The runtime copies one expert at a time, and unpacks its matrices to float32 in a few steps. */
function expertLoopBytes(call: NodeProto, weights: ReadonlyMap<string, Weight>): number {
  const stackBytes = sum(call.input.map((name) => weights.get(name)?.bytes ?? 0));
  const matrixBytes = 4 * integerAttribute(call, 'up_N') * integerAttribute(call, 'up_K');
  const count = Math.max(integerAttribute(call, 'count'), 1);
  return Math.ceil(stackBytes / count) + UNPACKED_COPIES * matrixBytes;
}

/**
 * What a block's experts take on WebGPU: 8 bits and a float for 64 weights, or float32 if they are floats.
 * A manifest doesn't count their weights, so this works back from `expertLoopBytes`.
 */
export function fusedExpertBytes({ experts, footprint }: Block): number {
  if (!experts) return 0;
  const { bytes, count } = experts;
  const matrixBytes = ((footprint?.unpacking_bytes ?? 0) - bytes / count) / UNPACKED_COPIES;
  const weights = (PROJECTIONS.length * count * matrixBytes) / 4;
  return Math.ceil(Math.max(bytes, weights * (bytes > 1.5 * weights ? 4 : 1 + 4 / 64)));
}

function largest(values: readonly number[]): number {
  return values.reduce((most, value) => Math.max(most, value), 0);
}

/** Undefined if the node needs no copy. */
function costOf(node: NodeProto, position: number, weight: Weight): Cost | undefined {
  const { opType } = node;
  if (READS_IN_PLACE.test(opType) || callsExperts(node)) return undefined;
  if (opType === 'MatMulNBits') return blockQuantizedCost(node, position, weight);
  if (calledOperator(node) === TILED_PRODUCT) return unpackedCost(node);
  // It is either fused into an integer operator, which packs it, or widened at every run.
  if (opType === 'DequantizeLinear') {
    return { held: weight.bytes, loading: 2 * weight.bytes, running: 4 * weight.elements };
  }
  // The CPU computes float16 in float32, and widens such weights as it loads.
  const bytes = weight.isHalf ? 2 * weight.bytes : weight.bytes;
  if (opType.includes('Conv')) return { held: CONVOLUTION_COPIES * bytes, loading: 2 * bytes };
  // Any other operator may be folded into a constant, which the next one then packs.
  return { held: bytes, loading: PACKS.test(opType) ? bytes : 2 * bytes };
}

function blockQuantizedCost(node: NodeProto, position: number, weight: Weight): Cost {
  const bits = integerAttribute(node, 'bits') || 4;
  const computesInInt8 = integerAttribute(node, 'accuracy_level') === 4;
  const { bytes, elements, isHalf } = weight;
  if (position !== 2) {
    const hasKernel = computesInInt8 || bits === 4;
    return { held: bytes, loading: bytes, running: hasKernel ? 0 : (32 * bytes) / bits };
  }
  // The scales stay mapped. Int8 kernels add a copy of them, and one sum for each block (two with 8 bits).
  const copies = (computesInInt8 ? (bits === 8 ? 3 : 2) : 0) + (isHalf ? 2 : 0);
  return { held: bytes + 4 * elements * copies, loading: 0 };
}

/** The runtime gets tiles unpacked, as a `MatMulNBits` with int8 activations or as floats. */
function unpackedCost(node: NodeProto): Cost | undefined {
  const type = tiledTypeOf(integerAttribute(node, 'format'));
  if (!type) return undefined;
  const pieces = unpackedPieces(type, integerAttribute(node, 'N'), integerAttribute(node, 'K'));
  const [scales = 0, levels = 0, others = 0] = pieces.map((one) => byteCount(one.dtype, one.shape));
  if (levels === 0) return { held: scales, loading: scales };
  // With their copies as above.
  const scaleCopies = unpackedBits(type) === 8 ? 4 : 3;
  return { held: levels + scaleCopies * scales + others, loading: levels };
}
