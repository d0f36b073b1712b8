import type { ModelProto } from 'onnx-buf';
import { isFirstAmdNpu } from '../../../shared/amd.ts';
import type { DeviceInfo } from '../../../shared/devices.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import { QUANTIZE_REMEDY } from '../../../shared/qdq.ts';
import { MIB } from '../../../shared/sizes.ts';
import { describeTensor } from '../../../shared/tensor.ts';
import { isDecoder, isEncoder, type Manifest } from '../manifest.ts';
import { declare, elementTypeOf, graphOf, infoOf, portsOfGraph } from '../ports.ts';
import type { Form } from '../weights/by-channel.ts';
import { FUSED_OPERATORS, type FusedOperator } from './operators.ts';

export type Shapes = Record<string, number[]>;

export type Target = Pick<DeviceInfo, 'ep' | 'type' | 'has_float16' | 'takes_plain_form'> &
  Partial<Pick<DeviceInfo, 'id'>>;

/** What a graph must be like for a provider. See docs/rewrites.md. */
export interface Needs {
  readonly fixedShapes: boolean;
  /** The worker can't write to a GPU's memory, so there the graph does. An NPU reads the PC's memory. */
  readonly cacheWriter: 'graph' | 'worker';
  /** Whether attention and the head stay on the CPU, and the device gets the rest of the layers. */
  readonly attendsOnCpu?: boolean;
  readonly lacks: readonly FusedOperator[];
  /** Whether it computes in float16, whatever the graph says. */
  readonly float16?: boolean;
  /** Whether its provider takes a float32 graph, and may then compute in float16 by itself. */
  readonly choosesFloat16?: boolean;
  /** Whether it is not known to have float16 at all. */
  readonly mayLackFloat16?: boolean;
  /** Whether it takes float32 and float16 side by side, and multiplies faster in float16. */
  readonly prefersFloat16?: boolean;
  /** Whether its fused attention is right for one token, where it extends a float16 cache in place. */
  readonly fusesOneToken?: boolean;
  /** Whether it can record a run's commands, and replay them. */
  readonly captures?: boolean;
  /** Whether it has `MoE` and `QMoE`. */
  readonly fusesExperts?: boolean;
  /** Which graphs it takes only in the QDQ form. */
  readonly onlyQdq?: 'decoders' | 'all';
  /** Whether it computes a float32 graph in bfloat16. */
  readonly bfloat16?: boolean;
  /** What a decoder's quantised matrices become, for a compiler that is slow with groups or fails on them. */
  readonly matrixForm?: Form;
  /** Whether attention multiplies by the cache and by the chunk apart, since joining them would copy the cache. */
  readonly readsCacheApart?: boolean;
  readonly failsOnAllowZero?: boolean;
  /** Whether it refuses a row of quantised weights whose last zero point has a byte to itself. */
  readonly pairsZeroPoints?: boolean;
  readonly failsOnNarrowNorms?: boolean;
  /** For a compiler that takes much memory: the most weights that it gets at once. */
  readonly segmentBytes?: number;
}

export function needsOf(device: Target): Needs {
  const { ep, type, has_float16: hasFloat16, takes_plain_form: isPlain } = device;
  // Of a plugin we assume only that it takes standard operators on fixed shapes.
  const plugin: Needs = { fixedShapes: true, cacheWriter: 'worker', lacks: FUSED_OPERATORS };
  switch (ep) {
    // Its kernels take any shape, a decoder's fused attention included. An encoder's takes no mask.
    case 'webgpu':
      return {
        fixedShapes: false,
        cacheWriter: 'graph',
        lacks: ['FusedMatMul', 'MultiHeadAttention'],
        mayLackFloat16: !hasFloat16 || isPlain,
        prefersFloat16: hasFloat16 && !isPlain,
        captures: !isPlain,
        fusesExperts: true,
      };
    // A new shape slows it for good, its fused attention ignores the past in a step of several
    // tokens, and its MatMulNBits throws on a bias.
    case 'dml':
      return {
        fixedShapes: true,
        cacheWriter: 'graph',
        lacks: [
          'MatMulNBits',
          'CausalConvWithState',
          'GatedRMSNorm',
          'LinearAttentionGate',
          'MultiHeadAttention',
        ],
        failsOnAllowZero: true,
        prefersFloat16: !isPlain,
        fusesOneToken: !isPlain,
      };
    // On a PC without the NPU, its CPU device is the NPU's simulator.
    case 'qnn':
      if (type === 'gpu') return { ...plugin, pairsZeroPoints: true };
      return {
        ...plugin,
        float16: true,
        attendsOnCpu: true,
        pairsZeroPoints: true,
        failsOnNarrowNorms: true,
        segmentBytes: 128 * MIB,
      };
    case 'openvino':
      if (type !== 'npu') return { ...plugin, choosesFloat16: type === 'gpu' };
      return {
        ...plugin,
        float16: true,
        readsCacheApart: true,
        matrixForm: isPlain ? 'float16' : 'int8',
        lacks: FUSED_OPERATORS.filter((name) => name !== 'FusedMatMul'),
      };
    case 'vitisai':
      if (isFirstAmdNpu(device)) return { ...plugin, onlyQdq: 'all' };
      return { ...plugin, onlyQdq: 'decoders', bfloat16: true };
    default:
      return { ...plugin, cacheWriter: type === 'gpu' ? 'graph' : 'worker' };
  }
}

/** The shape of each input that a request must bring, or null if one of them stays free. */
export function shapesOf(model: ModelProto): Shapes | null {
  const required = portsOfGraph(model).inputs.filter(({ optional }) => !optional);
  const fixed = required.flatMap(({ name, shape }) =>
    shape?.every((size) => typeof size === 'number') ? [[name, shape] as const] : [],
  );
  return fixed.length === required.length ? Object.fromEntries(fixed) : null;
}

/** Declares the inputs' shapes. The runtime infers the rest from them. */
export function fixShapes(model: ModelProto, shapes: Shapes): ModelProto {
  const graph = graphOf(model);
  const given = new Map(Object.entries(shapes));
  const input = graph.input.map((value) => {
    const shape = given.get(value.name);
    const elementType = elementTypeOf(value);
    if (!shape || !elementType) return value;
    const info = infoOf(value);
    const declared = info.shape ?? shape;
    const fits = declared.every((size, axis) => typeof size !== 'number' || size === shape[axis]);
    if (fits && declared.length === shape.length) return declare(value.name, elementType, shape);
    throw new StagecoachError(
      'invalid_request',
      `The input "${value.name}" is ${describeTensor(info)}, so it can't have the shape [${shape.join(', ')}].`,
      'Give it a shape that the graph takes.',
    );
  });
  return { ...model, graph: { ...graph, input } };
}

/** Whether activations are quantised by pairs of nodes, or the graph is compiled already. */
export function hasFinalForm(model: ModelProto): boolean {
  const nodes = nodesIn(model);
  const quantised = new Set(
    nodes.flatMap(({ opType, output }) => (opType === 'QuantizeLinear' ? output : [])),
  );
  return nodes.some(
    ({ opType, input }) =>
      opType === 'EPContext' || (opType === 'DequantizeLinear' && quantised.has(input[0] ?? '')),
  );
}

export function needsQdq(manifest: Manifest): StagecoachError {
  const otherDevice = 'Let it run on the CPU or the GPU.';
  if (isDecoder(manifest)) {
    const message =
      "AMD's NPU takes a language model only if it was prepared with AMD's own tools.";
    return new StagecoachError('weight_format_unsupported', message, otherDevice);
  }
  return new StagecoachError(
    'weight_format_unsupported',
    'This NPU takes only convolutional networks that are quantised, in the QDQ form.',
    isEncoder(manifest) ? otherDevice : QUANTIZE_REMEDY,
  );
}

/** Which experts run, and on how many tokens, changes at every step. A compiled graph can't follow that. */
export function needsCpu(): StagecoachError {
  return new StagecoachError(
    'execution_provider_declined_graph',
    'Layers with experts run only on the CPU and on WebGPU.',
    'Set the device to "auto" (--device), and unpin the stage.',
  );
}
