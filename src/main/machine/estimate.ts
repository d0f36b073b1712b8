// How much memory a worker will need for a part of a model, from what the part's blocks declare.
// The constants were measured on the CPU provider. `npm run bench -- --only memory` checks them.
import { mostPagesOf, PAGE_TOKENS, PREFILL_CHUNK_TOKENS } from '../../shared/decoder/state.ts';
import type { DeviceInfo } from '../../shared/devices.ts';
import { totalOf, type MemoryItems } from '../../shared/memory.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import {
  isAdapter,
  isDecoder,
  pipelineOf,
  type GraphManifest,
  type LanguageManifest,
  type Manifest,
} from '../models/manifest.ts';
import { compiledTargetIn, type Part } from '../models/part.ts';
import { totalsOf, type Totals } from './block-totals.ts';
import { ramBytesOf, withCompileBytes, type Charge } from './charge.ts';
import { deviceNeedsOf, weightBytesOf, type DeviceNeeds } from './device-estimate.ts';
import { addedMatrixBytes } from './matrix-estimate.ts';

/** Node, the runtime and the protocol take 90 MiB at first, and V8's young generation then grows. */
const RUNTIME_BYTES = 128 * MIB;
/** With a small graph, WebGPU's worker held 290 MiB more than the CPU's, on software Vulkan. */
const DRIVER_BYTES = 320 * MIB;
/** For each node of a graph: its kernel and its description. */
const NODE_BYTES = 2.5 * KIB;
/** V8 lets this many bytes of dead frames and logits pile up before it collects them. */
const GARBAGE_BYTES = 64 * MIB;

/** The system maps some pages beyond those that are read. */
const READ_AHEAD_BYTES = 4 * MIB;
/** Gemma 4 has the largest rotary tables, with 384 MiB. A peer could make any weights look like them. */
const MOST_UNREAD_BYTES = 512 * MIB;

/** A running layer holds activations of this many times the hidden size, its wider MLP included. */
const LIVE_HIDDEN_STATES = 28;
/** Plain attention's scores grow with each chunk, and the runtime's arena keeps the outgrown buffers. */
const PLAIN_SCORE_COPIES = 7;
/** Keys and values that a graph copies pass through that arena too, and each step leaves a dead copy. */
const PASSING_CACHE_COPIES = 3;
/** While static state is computed: the encoder's output, and a layer's projections before they are laid out by heads. */
const STATIC_LAYER_COPIES = 4;

/** The sizes that a graph leaves free can't be known before it runs, so it gets at least this. */
const MIN_GRAPH_WORKING_BYTES = 64 * MIB;
const LIVE_GRAPH_TENSORS = 14;
const PASSING_GRAPH_TENSORS = 4;
/**
 * The tensors' sizes are guessed from strides, and can be far too large: Kokoro's would take 7 GiB, and
 * take less than its weights. So a graph gets at most its weights' size or this, until a run shows more.
 */
const MOST_GUESSED_BYTES = 256 * MIB;
/** Few texts are longer. A worker that gets a longer one asks the ledger for more. */
const USUAL_TEXT_TOKENS = 512;

/** The context in which the gate runs a decoder on the CPU. */
export const GATE_TOKENS = 64;

/** What an estimate must know of the worker that will run a part. */
export interface WorkerKind extends Pick<
  DeviceInfo,
  'type' | 'ep' | 'has_float16' | 'takes_plain_form'
> {
  /** The ledger's account for the device's own memory. Null if the device uses the PC's RAM. */
  readonly pool: string | null;
  /** Whether it is another program than ours (`--worker`). */
  readonly isOutside: boolean;
  /** Whether it runs quantised blocks with our kernels. */
  readonly hasKernels: boolean;
  /** Whether an accelerator's reservation starts with one text's keys and values, and grows from there. */
  readonly growsCache?: boolean;
}

export const CPU_WORKER: WorkerKind = {
  type: 'cpu',
  ep: 'cpu',
  pool: null,
  isOutside: false,
  hasKernels: false,
};

/** The most memory that our worker needs for a part on the CPU, with all its slots full. */
export function estimateBytes(manifest: Manifest, part: Part, hasKernels = false): number {
  return totalOf(estimateCharge(manifest, part, { ...CPU_WORKER, hasKernels }).items);
}

/** The most memory that a worker needs for a part, with all its slots full unless it `growsCache`. */
export function estimateCharge(manifest: Manifest, part: Part, worker = CPU_WORKER): Charge {
  if (isAdapter(manifest)) throw new RangeError('An adapter has no worker of its own');
  const isCpu = worker.ep === 'cpu';
  const totals = totalsOf(manifest, part, worker.hasKernels);
  const isOurDecoder = isDecoder(manifest) && !worker.isOutside && !pipelineOf(manifest);
  const onDevice =
    isOurDecoder && !isCpu ? deviceNeedsOf(manifest, part, totals, worker) : undefined;
  const { cacheBytes, workingBytes, transportBytes } = isDecoder(manifest)
    ? decoderRun(manifest, part, totals, worker, onDevice)
    : graphRun(manifest, totals);
  const runBytes = workingBytes + totals.unpackingBytes;
  const unreadBytes = isCpu ? unreadBytesOf(manifest, part, totals) : 0;
  const addedBytes =
    isOurDecoder && onDevice
      ? onDevice.tableBytes + onDevice.expertBytes + addedMatrixBytes(manifest, part, worker)
      : 0;
  const weightBytes = weightBytesOf(totals) - unreadBytes + addedBytes;
  // Loading ends before a run touches any of these, so only what it needs beyond them counts.
  const untouchedBytes =
    totals.mappedBytes -
    unreadBytes +
    cacheBytes +
    totals.recurrentBytes +
    runBytes +
    transportBytes;
  const loadingBytes = Math.ceil(Math.max(totals.loadingBytes - untouchedBytes, 0));
  // Recurrent state is always in RAM, whereas `cache_bytes` is charged to a device's own memory.
  const outsidePoolBytes = worker.pool === null ? 0 : totals.recurrentBytes;
  const runtimeBytes = RUNTIME_BYTES + NODE_BYTES * totals.nodes + runBytes + outsidePoolBytes;
  // Compiled code is read whole, and then copied to its device.
  const compileCopies =
    !isCpu && compiledTargetIn(manifest, part) ? 1 : compileFactor(worker, onDevice !== undefined);
  const items: MemoryItems = {
    weights_bytes: weightBytes,
    cache_bytes: cacheBytes + totals.recurrentBytes - outsidePoolBytes,
    runtime_bytes: Math.ceil(runtimeBytes) + (isCpu ? 0 : DRIVER_BYTES),
    compile_bytes: loadingBytes + compileCopies * (onDevice?.compiledBytes ?? weightBytes),
    transport_bytes: Math.ceil(transportBytes),
  };
  const charge = { device: worker.type, pool: worker.pool, items };
  if (!onDevice) return charge;
  // Before the device's worker starts, the gate runs the part on the CPU, in the same reservation.
  const reference = { ...part, context: Math.min(part.context, GATE_TOKENS), slots: 1 };
  const lackingBytes = estimateBytes(manifest, reference) - ramBytesOf(charge);
  return withCompileBytes(charge, items.compile_bytes + Math.max(lackingBytes, 0));
}

/** The rows of rotary tables past the context. A worker on the CPU maps them, and never reads them. */
export function unreadBytesOf(
  manifest: Manifest,
  part: Part,
  { rotaryBytes } = totalsOf(manifest, part, false),
): number {
  if (!isDecoder(manifest)) return 0;
  const bytes = Math.floor(rotaryBytes * (1 - part.context / manifest.context_limit));
  return Math.min(Math.max(bytes - READ_AHEAD_BYTES, 0), MOST_UNREAD_BYTES);
}

/**
 * How many copies of the weights a device's compiler holds. AMD's took 3.5 GiB for 268 MB. Qualcomm's,
 * which its simulator has too, took 9 to 10 for layers of Qwen3-1.7B in 4 and in 8 bits. Intel's never
 * reads a decoder's matrices, and took less than their size.
 */
function compileFactor({ ep, type }: WorkerKind, isOurDecoder: boolean): number {
  if (ep === 'openvino' && isOurDecoder) return 1;
  if (ep === 'qnn' && type !== 'gpu') return 10;
  if (type !== 'npu') return ep === 'cpu' ? 0 : 1;
  return ep === 'vitisai' ? 12 : 4;
}

/** The memory that a stage needs only once it runs. */
interface Run {
  /** For keys and values. */
  readonly cacheBytes: number;
  readonly workingBytes: number;
  readonly transportBytes: number;
}

function decoderRun(
  manifest: LanguageManifest,
  { context, slots, end }: Part,
  totals: Totals,
  worker: WorkerKind,
  onDevice: DeviceNeeds | undefined,
): Run {
  const slidesWindows = worker.ep === 'cpu' && !worker.isOutside;
  const { hidden_size: hiddenSize, in_place: inPlace } = manifest;
  const pipeline = pipelineOf(manifest);
  const held = totals.hasPages ? PAGE_TOKENS * mostPagesOf(context) : (pipeline?.length ?? context);
  // A sliding cache's graphs read a copy of a slot.
  const buffers = slots + Number(pipeline?.cache === 'sliding');
  const windowCapacity = slidesWindows && inPlace ? Math.min(totals.windowCapacity, held) : held;
  const slotBytes = totals.wholeTokenBytes * held + totals.windowedTokenBytes * windowCapacity;
  const tokens = manifest.takes_one_token ? 1 : Math.min(PREFILL_CHUNK_TOKENS, context);
  const chunkBytes = 4 * tokens * hiddenSize;
  const positions = totals.wholeTokenBytes > 0 ? context : windowCapacity;
  // A stage without keys has no scores, since its head size is infinite.
  const scoreBytes = 4 * tokens * Math.ceil(hiddenSize / totals.headSize) * positions;
  // Fused attention works through the scores in tiles, but only in float32.
  // Without our kernels, a picture whose tokens see each other has its scores computed whole.
  const seesAhead = manifest.pictures?.bidirectional !== undefined && !totals.hasPages;
  const fusedScoreCopies = totals.hasNarrowKeys || seesAhead ? 2 : 0;
  const rowBytes = end === manifest.blocks.length ? 4 * manifest.vocabulary_size : 0;
  const trimsLogits = rowBytes > 0 && manifest.feeds.some(({ role }) => role.startsWith('logits'));
  // The runtime's logits, and our copy of them.
  const logitBytes = 2 * rowBytes * Math.max(slots, trimsLogits ? 1 : tokens);
  const passingBytes = inPlace || onDevice ? 0 : slotBytes;
  const layerStaticBytes = totals.staticBytes / Math.max(totals.layers, 1);
  const kvBytes = onDevice
    ? onDevice.slotBytes * (worker.growsCache ? 1 : slots) + onDevice.spareBytes
    : slotBytes * buffers + PASSING_CACHE_COPIES * passingBytes;
  return {
    cacheBytes: kvBytes + totals.staticBytes * slots,
    workingBytes:
      (totals.layers > 0 ? LIVE_HIDDEN_STATES : 4) * chunkBytes +
      (onDevice?.workingBytes ?? (inPlace ? fusedScoreCopies : PLAIN_SCORE_COPIES) * scoreBytes) +
      STATIC_LAYER_COPIES * layerStaticBytes +
      logitBytes,
    // Small buffers die young, long before there are enough of them to reach V8's limit.
    transportBytes: Math.min(
      GARBAGE_BYTES,
      32 * chunkBytes + 256 * rowBytes + 8 * (passingBytes + layerStaticBytes),
    ),
  };
}

/** `unitBytes` is the largest tensor that the graph computes for one token or one picture. */
function graphRun(manifest: GraphManifest, { tensorBytes: unitBytes, storedBytes }: Totals): Run {
  const limit = 'embedding' in manifest ? manifest.embedding?.max_tokens : undefined;
  const ids = manifest.inputs.find(({ name }) => name === 'input_ids');
  const takesText = ids !== undefined && typeof ids.shape?.[1] !== 'number';
  const tensorBytes = Math.min(
    unitBytes * (takesText ? Math.min(limit ?? Infinity, USUAL_TEXT_TOKENS) : 1),
    Math.max(MOST_GUESSED_BYTES, storedBytes) / (LIVE_GRAPH_TENSORS + PASSING_GRAPH_TENSORS),
  );
  return {
    cacheBytes: 0,
    workingBytes: Math.max(MIN_GRAPH_WORKING_BYTES, LIVE_GRAPH_TENSORS * tensorBytes),
    transportBytes: PASSING_GRAPH_TENSORS * tensorBytes,
  };
}
