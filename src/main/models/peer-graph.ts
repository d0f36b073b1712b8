import type { ModelProto, TensorProto } from 'onnx-buf';
import { StagecoachError } from '../../shared/errors.ts';
import { externalDataOf, nodesIn, tensorsIn } from '../../shared/onnx/walk.ts';
import type { Block } from './manifest.ts';

/** ONNX's own operator sets. Each operator in them is a function of its inputs alone. */
const STANDARD_DOMAINS = ['', 'ai.onnx', 'ai.onnx.ml'];

/** What exporters use of `com.microsoft`. Never `EPContext`, which carries compiled code. */
const MICROSOFT_OPERATORS = new Set(
  `Attention BiasGelu DequantizeLinear DynamicQuantizeMatMul EmbedLayerNormalization FastGelu
   FusedConv FusedGemm FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention MatMulBnb4
   MatMulIntegerToFloat MatMulNBits MultiHeadAttention QAttention QGemm QLinearAdd
   QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearMul QLinearSigmoid
   QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization
   SkipSimplifiedLayerNormalization`.split(/\s+/),
);

export function refuseGraph(reason: string): StagecoachError {
  return new StagecoachError(
    'graph_refused',
    `A peer's graph was refused: ${reason}.`,
    'Run this model on its own host, or export it with standard operators.',
  );
}

/** Throws unless a peer's block uses only listed operators, and reads only its own weights. */
export function checkPeerGraph(model: ModelProto, block: Block): void {
  if (model.trainingInfo.length > 0) throw refuseGraph('it holds training graphs');
  const functions = new Set(model.functions.map(({ domain, name }) => `${domain}:${name}`));
  for (const { domain, opType } of nodesIn(model)) {
    // The runtime prefers its own operator to a function of the same name.
    const isRuntimeDomain = /^(com\.(microsoft|ms)|org\.pytorch|ai\.onnx\.)/.test(domain);
    const isAllowed =
      STANDARD_DOMAINS.includes(domain) ||
      (domain === 'com.microsoft' && MICROSOFT_OPERATORS.has(opType)) ||
      (!isRuntimeDomain && functions.has(`${domain}:${opType}`));
    if (!isAllowed || opType === 'EPContext') {
      throw refuseGraph(`the operator ${domain}:${opType} is not on this host's list`);
    }
  }
  const sizes = new Map(block.weights.map(({ hash, bytes }) => [hash, bytes]));
  for (const tensor of tensorsIn(model)) {
    if (!readsOwnWeights(tensor, sizes)) {
      throw refuseGraph(`the tensor "${tensor.name}" reads a file that is not among its weights`);
    }
  }
}

function readsOwnWeights(tensor: TensorProto, sizes: ReadonlyMap<string, number>): boolean {
  const external = externalDataOf(tensor);
  if (!external) return tensor.externalData.length === 0;
  const { location, offset, length } = external;
  // Exactly what import writes, so that no reading of repeated or further keys can differ.
  const isPlain = tensor.externalData.length === 3 && offset === 0 && length !== undefined;
  return isPlain && length === sizes.get(location);
}
