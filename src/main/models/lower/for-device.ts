// The entry to this folder: `composeFor` turns a stage's stored blocks into the graphs that one device
// accepts. `needs.ts` says what each provider requires, and the other files hold the passes, each a pure
// function from a model to a model. docs/rewrites.md gives the reason for every pass.
import type { ModelProto, NodeProto } from 'onnx-buf';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import {
  isKv,
  windowCapacityOf,
  type KvTensor,
  type StateTensor,
} from '../../../shared/decoder/state.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { composeGraph, composeModel } from '../compose.ts';
import { EXPERTS } from '../layers/experts.ts';
import { calledOperator } from '../layers/functions.ts';
import { isDecoder, pipelineOf, type LanguageManifest, type Manifest } from '../manifest.ts';
import { attributeNamed } from '../nodes.ts';
import { blocksOf, layoutOf, type Part } from '../part.ts';
import type { Pictures } from '../pictures.ts';
import { decodeModel, encodeModel } from '../serialization.ts';
import { byChannel, choiceFor } from './by-channel.ts';
import { forCapture } from './capture.ts';
import { composeFixedStage } from './fixed-stage.ts';
import { boundedProducts, halfCache, toFloat16 } from './float16.ts';
import { withKernels, type Lowered } from './kernels.ts';
import {
  fixShapes,
  hasFinalForm,
  needsCpu,
  needsOf,
  needsQdq,
  shapesOf,
  type Needs,
  type Shapes,
  type Target,
} from './needs.ts';
import { exactActivations } from './operators.ts';
import { withBidirectionalPictures, withPictureInputs } from './pictures.ts';
import { Rewriting } from './rewriting.ts';
import { cacheLengthsOf, halvesCache, halvesProducts, isFixedOn } from './segments.ts';
import { unpackTiles } from './unpack-tiles.ts';
import { slideWindows } from './windows.ts';

export interface Composed {
  readonly graphs: Uint8Array[];
  readonly layout: DecoderLayout | undefined;
  /** What was changed, in short phrases. */
  readonly rewrites: string[];
  /** The input shapes that the graphs were fixed to. Null if they take any, as a decoder's do. */
  readonly shapes: Shapes | null;
}

export function needsFixedShapes(device: Target): boolean {
  return device.ep !== 'cpu' && needsOf(device).fixedShapes;
}

/** A stage's graphs as `device` takes them. `shapes` fixes the inputs of a graph that is no decoder. */
export async function composeFor(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
  device: Target,
  shapes?: Shapes,
): Promise<Composed> {
  if (device.ep === 'cpu') return composeForCpu(blobs, manifest, part);
  const layout = layoutOf(manifest, part);
  const work = new Rewriting(await composeModel(blobs, manifest, part));
  const needs = needsOf(device);
  const hasExperts = nodesIn(work.model).some((node) => calledOperator(node) === EXPERTS);
  if (hasExperts && !needs.fusesExperts) throw needsCpu();
  const isFinal = hasFinalForm(work.model);
  const takesOnlyQdq = needs.onlyQdq === 'all' || (needs.onlyQdq === 'decoders' && layout);
  if (takesOnlyQdq && !isFinal) throw needsQdq(manifest);
  if (isDecoder(manifest) && layout && isFixedOn(manifest, needs)) {
    const fixed = await composeFixedStage(blobs, manifest, part, needs, isFinal);
    return { ...fixed, shapes: null };
  }
  const choice = choiceFor(needs, false);
  if (choice && !isFinal) await byChannel(work, blobs, choice);
  await work.prepare(blobs, needs, isFinal);
  const { rewrites } = work;
  if (isDecoder(manifest) && layout) return fusedDecoder(work, manifest, layout, needs);
  if (needs.fixedShapes && shapes) {
    await work.apply('fixed shapes', (model) => fixShapes(model, shapes));
  }
  const fixedTo = needs.fixedShapes ? shapesOf(work.model) : null;
  return { graphs: [await encodeModel(work.model)], layout, rewrites, shapes: fixedTo };
}

/** A decoder that keeps its fused attention and its free shapes, with its cache in the device's memory. */
async function fusedDecoder(
  work: Rewriting,
  manifest: LanguageManifest,
  layout: DecoderLayout,
  needs: Needs,
): Promise<Composed> {
  const isCapped = (node: NodeProto): boolean => Boolean(attributeNamed(node, 'softcap')?.f);
  if (nodesIn(work.model).some(isCapped)) {
    throw new StagecoachError(
      'execution_provider_declined_graph',
      "This model caps its attention's scores, which WebGPU would ignore.",
      'Use --device auto, which then takes another device.',
    );
  }
  const isHalved = (tensor: StateTensor): tensor is KvTensor =>
    isKv(tensor) && tensor.dtype === 'float32' && halvesCache(manifest, needs);
  const ports = new Set(layout.state.filter(isHalved).flatMap((one) => [one.past, one.present]));
  const products = halvesProducts(manifest, needs)
    ? boundedProducts(work.model)
    : new Set<string>();
  if (products.size > 0) work.rewrites.push('float16 products');
  if (ports.size > 0) work.rewrites.push('float16 cache');
  if (ports.size + products.size > 0)
    work.model = toFloat16(work.model, ports, { onlyAtPorts: true, products });
  const onDevice: DecoderLayout = {
    ...layout,
    state: layout.state.map((tensor) => (isHalved(tensor) ? halfCache(tensor) : tensor)),
    batches: false,
    cache_on_device: true,
    cache_lengths: cacheLengthsOf(layout.context, needs),
  };
  const captured = needs.captures ? forCapture(work.model, onDevice) : undefined;
  if (captured) work.rewrites.push('graph capture');
  const graphs = [await encodeModel(captured?.model ?? work.model)];
  return { graphs, layout: captured?.layout ?? onDevice, rewrites: work.rewrites, shapes: null };
}

async function composeForRuntime(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
): Promise<ModelProto> {
  return unpackTiles(await composeModel(blobs, manifest, part), blobs);
}

/** A stage's graph with no change but unpacked tiles, for an outside worker or a precompiled graph. */
export async function composeAsStored(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
): Promise<Composed> {
  const mayHaveTiles = blocksOf(manifest, part).some(({ footprint }) => footprint?.for_kernels);
  const graphs = [
    await (mayHaveTiles
      ? encodeModel(await composeForRuntime(blobs, manifest, part))
      : composeGraph(blobs, manifest, part)),
  ];
  return { graphs, layout: layoutOf(manifest, part), rewrites: [], shapes: null };
}

/** A published pipeline's graphs, which every device gets as they are. Undefined for any other model. */
export async function composePipeline(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
  rewrite?: (model: ModelProto) => ModelProto,
): Promise<Composed | undefined> {
  const pipeline = pipelineOf(manifest);
  if (!pipeline) return undefined;
  const graphs: Uint8Array[] = [];
  for (const { graph } of pipeline.parts) {
    const stored = await blobs.read(graph.hash);
    graphs.push(rewrite ? await encodeModel(rewrite(await decodeModel(stored))) : stored);
  }
  return { graphs, layout: layoutOf(manifest, part), rewrites: [], shapes: null };
}

async function composeForCpu(blobs: Blobs, manifest: Manifest, part: Part): Promise<Composed> {
  const layout = layoutOf(manifest, part);
  const pictures = picturesOf(manifest);
  if (!windowCapacityIn(layout) && !pictures) return composeAsStored(blobs, manifest, part);
  const model = await composeForRuntime(blobs, manifest, part);
  return encodeForCpu(takingPictures({ model, layout }, pictures), pictures);
}

function picturesOf(manifest: Manifest): Pictures | undefined {
  return isDecoder(manifest) ? manifest.pictures : undefined;
}

function takingPictures({ model, layout }: Lowered, pictures: Pictures | undefined): Lowered {
  return layout && pictures ? withPictureInputs({ model, layout }, pictures) : { model, layout };
}

/** A stage's graph with our own CPU kernels. Undefined unless it has quantised matrices that they serve. */
export async function composeForKernels(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
): Promise<Composed | undefined> {
  const stored = {
    model: await composeModel(blobs, manifest, part),
    layout: layoutOf(manifest, part),
  };
  const pictures = picturesOf(manifest);
  const { model, layout } = takingPictures(stored, pictures);
  const crossing = manifest.blocks.flatMap(({ activations }) => activations);
  const floats = crossing.filter(({ dtype }) => dtype === 'float32' || dtype === 'float16');
  const types = new Map(floats.map(({ name, dtype }) => [name, DTYPES[dtype].onnx]));
  const lowered = withKernels(model, layout, types);
  return lowered && encodeForCpu(lowered, pictures);
}

function windowCapacityIn(layout: DecoderLayout | undefined): number | undefined {
  return layout?.in_place ? windowCapacityOf(layout.state, layout.context) : undefined;
}

async function encodeForCpu(
  { model, layout }: Lowered,
  pictures: Pictures | undefined,
): Promise<Composed> {
  const capacity = windowCapacityIn(layout);
  const windowed = layout && {
    model: capacity ? slideWindows(model, layout.state) : model,
    layout: { ...layout, window_capacity: capacity },
  };
  const decoder = windowed && pictures ? withBidirectionalPictures(windowed, pictures) : windowed;
  const graph = await encodeModel(decoder?.model ?? model);
  return { graphs: [graph], layout: decoder?.layout, rewrites: [], shapes: null };
}

/** The CPU's graph to compare a device with: without int8 activations, which would add noise. */
export async function composeReference(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
): Promise<Composed> {
  const pipeline = await composePipeline(blobs, manifest, part, exactActivations);
  if (pipeline) return pipeline;
  const model = exactActivations(await composeForRuntime(blobs, manifest, part));
  const graphs = [await encodeModel(model)];
  return { graphs, layout: layoutOf(manifest, part), rewrites: [], shapes: null };
}
