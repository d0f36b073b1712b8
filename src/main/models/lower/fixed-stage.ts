// Makes the graphs of a decoder of fixed shapes. Each segment is lowered as if it were a stage of its own.
import { setImmediate } from 'node:timers/promises';
import type { DecoderLayout, FixedFeed, Segment } from '../../../shared/decoder/layout.ts';
import { isKv, type StateTensor } from '../../../shared/decoder/state.ts';
import { uniqueBy } from '../../../shared/lists.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import type { Blobs } from '../blobs.ts';
import { composeModel } from '../compose.ts';
import type { LanguageManifest } from '../manifest.ts';
import { decoderLayoutOf, type Part } from '../part.ts';
import { encodeModel } from '../serialization.ts';
import { canStayFused } from './attention.ts';
import { byChannel, choiceFor } from './by-channel.ts';
import { fixDecoder } from './fixed-decoder.ts';
import { boundedProducts, halfCache, halfName, toFloat16 } from './float16.ts';
import type { Needs } from './needs.ts';
import { Rewriting } from './rewriting.ts';
import { keepShortTables, plainRotary, tabulateAngles } from './rotary.ts';
import {
  bindsWeights,
  cacheLengthsOf,
  cacheWriterOf,
  framesOf,
  halvesCache,
  halvesProducts,
  segmentsOf,
} from './segments.ts';
import { unpackTiles } from './unpack-tiles.ts';

interface LoweredSegment {
  readonly graphs: Uint8Array[];
  readonly segment: Segment;
  readonly state: StateTensor[];
  readonly rewrites: string[];
}

/** See `hasFinalForm` for `isFinal`. */
export async function composeFixedStage(
  blobs: Blobs,
  manifest: LanguageManifest,
  part: Part,
  needs: Needs,
  isFinal: boolean,
): Promise<{ graphs: Uint8Array[]; layout: DecoderLayout; rewrites: string[] }> {
  const lowered: LoweredSegment[] = [];
  for (const { isOnCpu, ...range } of segmentsOf(manifest, part, needs)) {
    const own = { ...part, ...range };
    lowered.push(
      await (isOnCpu
        ? cpuSegment(blobs, manifest, own)
        : deviceSegment(blobs, manifest, own, needs, isFinal)),
    );
  }
  const segments = lowered.map(({ segment }) => segment);
  const layout: DecoderLayout = {
    ...decoderLayoutOf(manifest, part),
    in_place: false,
    batches: false,
    feeds: [],
    state: lowered.flatMap(({ state }) => state),
    cache_lengths: cacheLengthsOf(part.context, needs),
    fixed: {
      segments,
      cache_writer: cacheWriterOf(manifest, needs),
      binds_weights: bindsWeights(needs),
    },
  };
  const chunks = segments.flatMap((one) => (one.on_cpu ? [] : one.graphs.map((g) => g.tokens)));
  const rewrites = [
    ...new Set(lowered.flatMap((one) => one.rewrites)),
    `fixed steps of ${[...new Set(chunks)].join(' and ')}`,
  ];
  return { graphs: lowered.flatMap(({ graphs }) => graphs), layout, rewrites };
}

async function cpuSegment(
  blobs: Blobs,
  manifest: LanguageManifest,
  part: Part,
): Promise<LoweredSegment> {
  const { inputs, outputs, feeds } = decoderLayoutOf(manifest, part);
  const model = await unpackTiles(await composeModel(blobs, manifest, part), blobs);
  return {
    graphs: [await encodeModel(model)],
    segment: { inputs, outputs, feeds, on_cpu: true },
    state: [],
    rewrites: [`${part.start === 0 ? 'embedding' : 'head'} on the CPU`],
  };
}

async function deviceSegment(
  blobs: Blobs,
  manifest: LanguageManifest,
  part: Part,
  ofDevice: Needs,
  isFinal: boolean,
): Promise<LoweredSegment> {
  const needs = isFinal ? { ...ofDevice, float16: false } : ofDevice;
  const layout = decoderLayoutOf(manifest, part);
  const { context, state, inputs, outputs } = layout;
  const work = new Rewriting(await composeModel(blobs, manifest, part));
  const choice = choiceFor(needs, true);
  if (choice && !isFinal) await byChannel(work, blobs, choice);
  await work.prepare(blobs, needs, isFinal);
  for (const { name, role } of layout.feeds) {
    if (role === 'attention_mask') {
      await work.apply('short rotary tables', (model) => keepShortTables(model, name, context));
    } else if (role === 'position_ids') {
      await work.apply('rotary tables', (model) => tabulateAngles(model, name, context));
    }
  }
  await work.apply('plain rotary', plainRotary);

  // Recurrent state is small, so it keeps its type where keys and values become float16.
  const caches = state.filter(isKv);
  const halved = halvesCache(manifest, ofDevice)
    ? caches.filter(({ dtype }) => dtype === 'float32')
    : [];
  const isHalved = ({ role, dtype }: FixedFeed): boolean =>
    dtype === 'float32' && (needs.float16 === true || (role === 'placement' && halved.length > 0));
  const writer = cacheWriterOf(manifest, needs);
  const products = halvesProducts(manifest, needs)
    ? boundedProducts(work.model)
    : new Set<string>();
  const mayFuse =
    needs.fusesOneToken &&
    manifest.in_place &&
    !manifest.exceeds_float16 &&
    caches.length > 0 &&
    caches.every((one) => one.dtype === 'float16' || halved.includes(one));
  const frames = framesOf(manifest, part, context, needs).map((frame) => ({
    ...frame,
    in_place: mayFuse && frame.tokens === 1 && canStayFused(work.model, frame.length),
  }));
  const graphs: Uint8Array[] = [];
  const feeds: FixedFeed[] = [];
  for (const { tokens, length, in_place: inPlace } of frames) {
    const frame = { tokens, context: length, writer, inPlace };
    const fixed = fixDecoder(work.model, manifest, layout, frame, needs);
    await setImmediate();
    feeds.push(...fixed.feeds);
    const ports = new Set([
      ...halved.flatMap(({ past, present }) => [past, present]),
      ...fixed.feeds.filter(isHalved).map(({ name }) => name),
    ]);
    const model =
      needs.float16 === true || ports.size + products.size > 0
        ? toFloat16(fixed.model, ports, { onlyAtPorts: !needs.float16, products })
        : fixed.model;
    graphs.push(await encodeModel(model));
  }

  const held = state.map((one) => (isKv(one) && halved.includes(one) ? halfCache(one) : one));
  const segment: Segment = {
    ...{ inputs, outputs, graphs: frames },
    on_cpu: false,
    state: held.map(({ past }) => past),
    feeds: uniqueBy(feeds, ({ name }) => name).map((feed) =>
      isHalved(feed) ? { ...feed, name: halfName(feed.name), dtype: 'float16' } : feed,
    ),
  };
  const attention = writer === 'cpu' ? 'attention on the CPU' : 'plain attention';
  const rewrites = [
    ...work.rewrites,
    ...(caches.length > 0 ? [manifest.in_place ? attention : 'padded cache'] : []),
    ...(frames.some((frame) => frame.in_place) ? ['fused attention for one token'] : []),
    ...(products.size > 0 ? ['float16 products'] : []),
    ...(nodesIn(work.model).some(({ opType }) => opType === 'LinearAttention')
      ? ['plain linear attention']
      : []),
    ...(needs.float16 ? ['float16'] : halved.length > 0 ? ['float16 cache'] : []),
  ];
  return { graphs, segment, state: held, rewrites };
}
