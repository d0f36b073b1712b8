// The entry to this folder: `composeFor` turns a stage's stored blocks into the graphs that one device
// accepts. `needs.ts` says what each provider requires, and the other files hold the passes, each a pure
// function from a model to a model. docs/rewrites.md gives the reason for every pass.
import { setImmediate } from 'node:timers/promises';
import type { ModelProto } from 'onnx-buf';
import type { DecoderLayout, FixedFeed } from '../../../shared/decoder/layout.ts';
import { isKv, windowCapacityOf } from '../../../shared/decoder/state.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import { DTYPES, type Dtype } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { composeGraph, composeModel } from '../compose.ts';
import { EXPERTS } from '../layers/experts.ts';
import { calledOperator } from '../layers/functions.ts';
import { isDecoder, type LanguageManifest, type Manifest } from '../manifest.ts';
import { blocksOf, layoutOf, type Part } from '../part.ts';
import type { Pictures } from '../pictures.ts';
import { encodeModel } from '../serialization.ts';
import { fixDecoder } from './fixed-decoder.ts';
import { finiteMasks, fuseNorms, halfName, toFloat16 } from './float16.ts';
import { withKernels, type Lowered } from './kernels.ts';
import {
  chunksOf,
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
import { exactActivations, plainOperators, wholeGroups, withoutAllowZero } from './operators.ts';
import { withBidirectionalPictures, withPictureInputs } from './pictures.ts';
import { keepShortTables, plainRotary, tabulateAngles } from './rotary.ts';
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

/** A model on its way through the passes. After each pass, the host gets a turn for its other work. */
class Rewriting {
  readonly rewrites: string[] = [];

  constructor(public model: ModelProto) {}

  async apply(
    phrase: string,
    pass: (model: ModelProto) => ModelProto | Promise<ModelProto>,
  ): Promise<void> {
    const before = this.model;
    this.model = await pass(before);
    if (this.model !== before) this.rewrites.push(phrase);
    await setImmediate();
  }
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
  if (nodesIn(work.model).some((node) => calledOperator(node) === EXPERTS)) throw needsCpu();
  const needs = await prepare(work, blobs, needsOf(device), layout !== undefined);
  const { rewrites } = work;
  if (manifest.kind === 'language' && layout) {
    if (needs.fixedShapes || !manifest.in_place) return fixedDecoder(work, needs, manifest, layout);
    const graphs = [await encodeModel(work.model)];
    const onDevice = { ...layout, batches: false, cache_on_device: true };
    return { graphs, layout: onDevice, rewrites, shapes: null };
  }
  if (needs.fixedShapes && shapes) {
    await work.apply('fixed shapes', (model) => fixShapes(model, shapes));
  }
  const fixedTo = needs.fixedShapes ? shapesOf(work.model) : null;
  return { graphs: [await encodeModel(work.model)], layout, rewrites, shapes: fixedTo };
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

/** Applies the passes that are for any graph, decoder or not. Returns the needs that still apply. */
async function prepare(
  work: Rewriting,
  blobs: Blobs,
  needs: Needs,
  takesSteps: boolean,
): Promise<Needs> {
  if (needs.failsOnAllowZero) await work.apply('Reshape without allowzero', withoutAllowZero);
  if (hasFinalForm(work.model)) return { ...needs, float16: false };
  if (needs.onlyQdq) throw needsQdq(takesSteps);
  await work.apply('unpacked tiles', (model) => unpackTiles(model, blobs, { withLookups: true }));
  await work.apply('no int8 activations', exactActivations);
  await work.apply('whole groups', (model) => wholeGroups(model, needs.pairsZeroPoints));
  await work.apply('plain operators', (model) => plainOperators(model, needs.lacks));
  if (needs.float16) {
    await work.apply('fused norms', fuseNorms);
    await work.apply('finite masks', finiteMasks);
  }
  return needs;
}

async function fixedDecoder(
  work: Rewriting,
  needs: Needs,
  manifest: LanguageManifest,
  layout: DecoderLayout,
): Promise<Composed> {
  const { context, state } = layout;
  // Recurrent state is small, so it keeps its type where keys and values become float16.
  const caches = state.filter(isKv);
  const { cacheWriter: writer, float16 } = needs;
  for (const { name, role } of layout.feeds) {
    if (role === 'attention_mask') {
      await work.apply('short rotary tables', (model) => keepShortTables(model, name, context));
    } else if (role === 'position_ids') {
      await work.apply('rotary tables', (model) => tabulateAngles(model, name, context));
    }
  }
  await work.apply('plain rotary', plainRotary);

  const chunks = chunksOf(manifest, layout);
  const graphs: Uint8Array[] = [];
  let feeds: FixedFeed[] = [];
  for (const tokens of chunks) {
    const fixed = fixDecoder(work.model, manifest, layout, { tokens, context, writer }, needs);
    await setImmediate();
    feeds = fixed.feeds;
    const staysInWorker = new Set([
      ...caches.flatMap(({ past, present }) => [past, present]),
      ...feeds.map(({ name }) => name),
    ]);
    graphs.push(await encodeModel(float16 ? toFloat16(fixed.model, staysInWorker) : fixed.model));
  }

  const isHalved = ({ dtype }: { dtype: Dtype }): boolean =>
    float16 === true && dtype === 'float32';
  const fixedLayout: DecoderLayout = {
    ...layout,
    in_place: false,
    batches: false,
    feeds: [],
    state: state.map((tensor) =>
      isKv(tensor) && isHalved(tensor)
        ? {
            ...tensor,
            past: halfName(tensor.past),
            present: halfName(tensor.present),
            dtype: 'float16',
          }
        : tensor,
    ),
    fixed: {
      chunks,
      cache_writer: writer,
      feeds: feeds.map((feed) =>
        isHalved(feed) ? { ...feed, name: halfName(feed.name), dtype: 'float16' } : feed,
      ),
    },
  };
  const rewrites = [
    ...work.rewrites,
    `fixed steps of ${chunks.join(' and ')}`,
    ...(caches.length > 0 ? [manifest.in_place ? 'plain attention' : 'padded cache'] : []),
    ...(nodesIn(work.model).some(({ opType }) => opType === 'LinearAttention')
      ? ['plain linear attention']
      : []),
    ...(float16 ? ['float16'] : []),
  ];
  return { graphs, layout: fixedLayout, rewrites, shapes: null };
}

/** The CPU's graph to compare a device with: without int8 activations, which would add noise. */
export async function composeReference(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
): Promise<Composed> {
  const model = exactActivations(await composeForRuntime(blobs, manifest, part));
  const graphs = [await encodeModel(model)];
  return { graphs, layout: layoutOf(manifest, part), rewrites: [], shapes: null };
}
