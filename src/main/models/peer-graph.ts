import { createHash } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import type { ModelProto, TensorProto } from 'onnx-buf';
import { isKv, isRecurrent, isStatic, kvBytes } from '../../shared/decoder/state.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { at, sum } from '../../shared/lists.ts';
import { externalDataOf, nodesIn, tensorsIn } from '../../shared/onnx/walk.ts';
import { formatSize, GIB, MIB } from '../../shared/sizes.ts';
import { byteCount, type Dtype } from '../../shared/tensor.ts';
import { MAX_TEXT_BYTES } from '../home/text-files.ts';
import { MAX_ADAPTER_BLOCK_BYTES, MAX_UPDATE_LIST_BYTES } from './adapter.ts';
import { MAX_LAYERS } from './cut/decoder-ports.ts';
import { withWindows } from './lower/windows.ts';
import {
  encodeManifest,
  examplesOf,
  textFilesOf,
  totalBytes,
  type Block,
  type Encoder,
  type Manifest,
} from './manifest.ts';
import { checkWiring } from './wiring.ts';

/** ONNX's own operator sets. Each operator in them is a function of its inputs alone. */
const STANDARD_DOMAINS = ['', 'ai.onnx', 'ai.onnx.ml'];

/** What exporters use of `com.microsoft`. Never `EPContext`, which carries compiled code. */
const MICROSOFT_OPERATORS = new Set(
  `CausalConvWithState GatedRMSNorm LinearAttention LinearAttentionGate MRotaryEmbedding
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
const MAX_BLOCKS = { language: 202, adapter: 202, graph: 512, stage_graph: 512 };
const MAX_GRAPH_BYTES = GIB;
/** For one layer. Each is far above what the largest published models need. */
const MAX_STATE_TENSORS_OF_A_LAYER = 8;
const MAX_TOKEN_BYTES = 4 * MIB;
const MAX_RECURRENT_BYTES = 256 * MIB;
const MAX_STATIC_BYTES = 64 * MIB;

/** Throws unless a peer's model is cut the way that our import cuts models. Plans rely on that. */
export function checkPeerManifest(manifest: Manifest): Manifest {
  const { kind, blocks } = manifest;
  // Its other graphs lie among its weights, where no check would see them.
  if (blocks.some(({ pipeline }) => pipeline)) throw refuseGraph('it is a published pipeline');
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
  blocks.forEach(checkDeclarations);
  if (kind === 'adapter') blocks.forEach(checkAdapterBlock);
  if (manifest.kind === 'stage_graph') checkStages(manifest);
  if (manifest.kind === 'language' && manifest.encoder) checkEncoder(manifest.encoder);
  return manifest;
}

/** What is measured and compiled for a model goes by its id, so an encoder must not claim another's. */
function checkEncoder({ file, manifest }: Encoder): void {
  if (createHash('sha256').update(encodeManifest(manifest)).digest('hex') !== file.hash)
    throw refuseGraph('its encoder is not the one that it names');
  checkPeerManifest(manifest);
}

/** Reservations, plans and buffers are sized by what a block declares, before its graph is read. */
function checkDeclarations(block: Block): void {
  const { layers, state, activations, inputs, outputs } = block;
  if (layers > MAX_LAYERS || state.length > layers * MAX_STATE_TENSORS_OF_A_LAYER)
    throw refuseGraph(`a block has ${state.length} state tensors in ${layers} layers`);
  const isAmong = (ports: Block['inputs'], names: readonly string[]): boolean => {
    const known = new Set(ports.map(({ name }) => name));
    return names.every((name) => known.delete(name));
  };
  const written = [...state.map(({ present }) => present), ...activations.map(({ name }) => name)];
  if (
    !isAmong(
      inputs,
      state.map(({ past }) => past),
    ) ||
    !isAmong(outputs, written)
  )
    throw refuseGraph("a block's state or activations are not among its inputs and outputs");
  const bytesOf = (tensors: readonly { dtype: Dtype; shape: number[] }[]): number =>
    sum(tensors.map(({ dtype, shape }) => byteCount(dtype, shape)));
  if (Math.max(bytesOf(activations), kvBytes(state, 1) / (layers || 1)) > MAX_TOKEN_BYTES)
    throw refuseGraph(`a layer keeps or passes on over ${formatSize(MAX_TOKEN_BYTES)} for a token`);
  if (bytesOf(state.filter(isRecurrent)) > layers * MAX_RECURRENT_BYTES)
    throw refuseGraph(`a layer has over ${formatSize(MAX_RECURRENT_BYTES)} of recurrent state`);
  const statics = state.filter(isStatic);
  const sources = statics.map(({ dtype, source }) => ({ dtype, shape: source }));
  if (Math.max(bytesOf(statics), bytesOf(sources)) > layers * MAX_STATIC_BYTES)
    throw refuseGraph(`a layer has over ${formatSize(MAX_STATIC_BYTES)} of static state`);
  if (Math.max(block.read_bytes, block.experts?.bytes ?? 0) > totalBytes(block.weights))
    throw refuseGraph('a block reads more bytes than its weights have');
}

/** Both of its files are read into memory whole. */
function checkAdapterBlock({ graph, weights, layers }: Block): void {
  const isSmall =
    graph.bytes <= MAX_UPDATE_LIST_BYTES && totalBytes(weights) <= MAX_ADAPTER_BLOCK_BYTES;
  if (!isSmall || weights.length > 1 || layers > 0)
    throw refuseGraph(
      `a layer of its adapter is not one file of up to ${formatSize(MAX_ADAPTER_BLOCK_BYTES)}`,
    );
}

/** Limits the files that are read into memory whole. */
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
    stages.flatMap(({ name, for_each: each }, index) =>
      each ? [] : { ...at(blocks, index), name },
    ),
    edges,
  );
}

/** Throws unless a peer's block uses only listed operators, and reads only its own weights. */
export function checkPeerGraph(model: ModelProto, block: Block): void {
  if (block.compiled_for ?? block.pipeline) throw refuseGraph('it may hold compiled code');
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
  checkWindows(model, block);
  const sizes = new Map(block.weights.map(({ hash, bytes }) => [hash, bytes]));
  for (const tensor of tensorsIn(model)) {
    if (!readsOwnWeights(tensor, sizes)) {
      throw refuseGraph(`the tensor "${tensor.name}" reads a file that is not among its weights`);
    }
  }
}

/** With a shorter window than the graph's, a stage would drop keys that attention still reads. */
function checkWindows(model: ModelProto, { state }: Block): void {
  const declared = state.filter(isKv).filter(({ window }) => window);
  if (declared.length === 0) return;
  const found = withWindows(
    model,
    declared.map((tensor) => ({ ...tensor, window: undefined })),
  );
  if (!isDeepStrictEqual(found, declared))
    throw refuseGraph('it declares a window that its attention does not have');
}

function readsOwnWeights(tensor: TensorProto, sizes: ReadonlyMap<string, number>): boolean {
  const external = externalDataOf(tensor);
  if (!external) return tensor.externalData.length === 0;
  const { location, offset, length } = external;
  // Exactly what import writes, so that no reading of repeated or further keys can differ.
  const isPlain = tensor.externalData.length === 3 && offset === 0 && length !== undefined;
  return isPlain && length === sizes.get(location);
}
