import type { ModelProto, TensorProto } from 'onnx-buf';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { externalDataOf, nodesIn, tensorsIn } from '../../shared/onnx/walk.ts';
import { formatSize, GIB } from '../../shared/sizes.ts';
import { MAX_TEXT_BYTES } from '../home/text-files.ts';
import { examplesOf, textFilesOf, totalBytes, type Block, type Manifest } from './manifest.ts';
import { checkWiring } from './wiring.ts';

/** ONNX's own operator sets. Each operator in them is a function of its inputs alone. */
const STANDARD_DOMAINS = ['', 'ai.onnx', 'ai.onnx.ml'];

/** What exporters use of `com.microsoft`. Never `EPContext`, which carries compiled code. */
const MICROSOFT_OPERATORS = new Set(
  `CausalConvWithState LinearAttention
   Attention BiasGelu DequantizeLinear DynamicQuantizeMatMul EmbedLayerNormalization FastGelu
   FusedConv FusedGemm FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention MatMulBnb4
   MatMulIntegerToFloat MatMulNBits MultiHeadAttention QAttention QGemm QLinearAdd
   QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearMul QLinearSigmoid
   QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization
   SkipSimplifiedLayerNormalization`.split(/\s+/),
);

function refuseGraph(reason: string): StagecoachError {
  return new StagecoachError(
    'graph_refused',
    `A peer's graph was refused: ${reason}.`,
    'Run this model on its own host, or export it with standard operators.',
  );
}

/** 200 layers is more than any published model has. The time of a plan grows with their square. */
const MAX_BLOCKS = { language: 202, graph: 512, stage_graph: 512 };
const MAX_GRAPH_BYTES = GIB;

/** Throws unless a peer's model is cut as import cuts one, which plans rely on. */
export function checkPeerManifest(manifest: Manifest): Manifest {
  const { kind, blocks } = manifest;
  if (blocks.length > MAX_BLOCKS[kind])
    throw refuseGraph(`it has ${blocks.length} blocks, and the limit is ${MAX_BLOCKS[kind]}`);
  const isEnd = (index: number): boolean => index === 0 || index === blocks.length - 1;
  const isLayered =
    blocks.length > 2 &&
    blocks.every(({ layers, state }, index) =>
      isEnd(index) ? layers + state.length === 0 : layers === 1,
    );
  if (kind === 'language' && blocks.length > 1 && !isLayered)
    throw refuseGraph('its blocks are not an embedding, layers and a head');
  checkSizes(manifest);
  if (manifest.kind === 'stage_graph') checkStages(manifest);
  return manifest;
}

/** Of the files that are read whole. */
function checkSizes(manifest: Manifest): void {
  const whole = manifest.kind === 'graph' ? (manifest.whole?.graph.bytes ?? 0) : 0;
  const cut = totalBytes(manifest.blocks.map(({ graph }) => graph));
  if (Math.max(whole, cut, totalBytes(examplesOf(manifest))) > MAX_GRAPH_BYTES)
    throw refuseGraph(`it has over ${formatSize(MAX_GRAPH_BYTES)} besides its weights`);
  if (textFilesOf(manifest).some(({ bytes }) => bytes > MAX_TEXT_BYTES))
    throw refuseGraph(`its tokenizer has over ${formatSize(MAX_TEXT_BYTES)}`);
}

function checkStages({ blocks, stages, edges }: Extract<Manifest, { kind: 'stage_graph' }>): void {
  if (stages.length !== blocks.length)
    throw refuseGraph(`it has ${stages.length} stages for ${blocks.length} blocks`);
  checkWiring(
    stages.map(({ name }, index) => ({ ...at(blocks, index), name })),
    edges,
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
