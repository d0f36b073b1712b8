// How a decoder is laid out on an accelerator. All of it follows from the manifest, so that the
// ledger's estimate and the graphs can't disagree.
import type { FixedLayout } from '../../../shared/decoder/layout.ts';
import { isKv, PAGE_TOKENS } from '../../../shared/decoder/state.ts';
import { at } from '../../../shared/lists.ts';
import { MIB } from '../../../shared/sizes.ts';
import type { Block, LanguageManifest } from '../manifest.ts';
import type { BlockRange, Part } from '../part.ts';
import { isQuantized } from '../quantized-blocks.ts';
import type { Needs } from './needs.ts';

/** A prompt goes through a fixed graph in chunks of this many tokens. */
export const CHUNK_TOKENS = 64;
/** A compiler holds several copies of a segment's weights, and a GPU a spare copy of its cache. */
const MOST_IN_SEGMENT = { layers: 4, bytes: 256 * MIB };
/** A cache that is shorter than this would save less than its graphs cost. */
const LEAST_CACHE_TOKENS = 512;

/** Blocks that are compiled together. */
export interface SegmentPlan extends BlockRange {
  readonly isOnCpu: boolean;
}

/** Attention that is not fused can't extend a cache in place, so it too gets fixed shapes. */
export function isFixedOn(manifest: LanguageManifest, needs: Needs): boolean {
  return needs.fixedShapes || !manifest.in_place;
}

/** Only fused attention can be left to the CPU. */
export function cacheWriterOf(
  manifest: LanguageManifest,
  needs: Needs,
): FixedLayout['cache_writer'] {
  return needs.attendsOnCpu && manifest.in_place ? 'cpu' : needs.cacheWriter;
}

/** A GPU takes weights as inputs. An NPU's compiler needs them as constants, and shares them itself. */
export function bindsWeights(needs: Needs): boolean {
  return needs.cacheWriter === 'graph';
}

/** As with our CPU kernels, a quantised model's keys and values are float16. */
export function halvesCache(manifest: LanguageManifest, needs: Needs): boolean {
  if (needs.mayLackFloat16 || needs.onlyQdq) return false;
  // Fused attention computes in the type of its cache.
  if (!isFixedOn(manifest, needs) && manifest.exceeds_float16) return false;
  return needs.float16 === true || factsOf(manifest).isQuantized;
}

/** Whether a GPU computes a model's `boundedProducts` in float16. A float32 model stays exact. */
export function halvesProducts(manifest: LanguageManifest, needs: Needs): boolean {
  return (
    needs.prefersFloat16 === true && !manifest.exceeds_float16 && factsOf(manifest).isQuantized
  );
}

/** The lengths through which a slot's cache grows. An NPU gets fewer, since each takes it long to compile. */
export function cacheLengthsOf(context: number, needs: Needs): number[] {
  const shorter = (bindsWeights(needs) ? [8, 4, 2] : [4])
    .map((divisor) => PAGE_TOKENS * Math.ceil(context / divisor / PAGE_TOKENS))
    .filter((length) => length >= LEAST_CACHE_TOKENS);
  return [...shorter, context];
}

/** The tokens and the length of the cache that each of a segment's graphs takes. */
export function framesOf(
  manifest: LanguageManifest,
  { start, end }: BlockRange,
  context: number,
  needs: Needs,
): { tokens: number; length: number }[] {
  const state = manifest.blocks.slice(start, end).flatMap((block) => block.state);
  // A head alone needs only a step's last token.
  const isHead = state.length === 0 && end === manifest.blocks.length;
  const takesOne = manifest.takes_one_token || isHead || context === 1;
  const chunks = takesOne ? [1] : [Math.min(CHUNK_TOKENS, context), 1];
  const seesCache = state.some(isKv) && cacheWriterOf(manifest, needs) !== 'cpu';
  const lengths = seesCache ? cacheLengthsOf(context, needs) : [context];
  return lengths.flatMap((length) => chunks.map((tokens) => ({ tokens, length })));
}

/**
 * The embedding, a few layers at a time, and the head. The embedding stays on the CPU, which reads
 * only the rows of a text's tokens from the table's file, unless it is all that the stage has. So does
 * the head, where attention does.
 */
export function segmentsOf(
  manifest: LanguageManifest,
  { start, end }: Part,
  needs: Needs,
): SegmentPlan[] {
  const { blocks } = manifest;
  const { canCutBefore } = factsOf(manifest);
  const ranges: BlockRange[] = [];
  let [layers, bytes] = [0, 0];
  for (let index = start; index < end; index++) {
    const block = at(blocks, index);
    const last = ranges.at(-1);
    const fits =
      layers > 0 &&
      block.layers > 0 &&
      layers + block.layers <= MOST_IN_SEGMENT.layers &&
      bytes + block.read_bytes <= (needs.segmentBytes ?? MOST_IN_SEGMENT.bytes);
    if (last && (fits || !canCutBefore[index])) last.end += 1;
    else {
      ranges.push({ start: index, end: index + 1 });
      [layers, bytes] = [0, 0];
    }
    layers += block.layers;
    bytes += block.read_bytes;
  }
  const isOnCpu = (range: BlockRange): boolean =>
    ranges.length > 1 &&
    (range.end === 1 || (range.end === blocks.length && needs.attendsOnCpu === true)) &&
    blocks.slice(range.start, range.end).every((one) => one.layers + one.state.length === 0);
  return ranges.map((range) => ({ ...range, isOnCpu: isOnCpu(range) }));
}

interface Facts {
  readonly isQuantized: boolean;
  readonly canCutBefore: readonly boolean[];
}

/** A plan asks for thousands of parts of one model. */
const known = new WeakMap<LanguageManifest, Facts>();

function factsOf(manifest: LanguageManifest): Facts {
  const facts = known.get(manifest) ?? {
    isQuantized: isQuantized(manifest),
    canCutBefore: cutsOf(manifest.blocks),
  };
  known.set(manifest, facts);
  return facts;
}

/** Only tensors with a row for each token can pass between segments. Optimum's blocks pass on shapes too. */
function cutsOf(blocks: readonly Block[]): boolean[] {
  const canCut = blocks.map(() => true);
  const makers = new Map<string, number>();
  blocks.forEach(({ inputs, outputs, activations }, index) => {
    for (const { name } of inputs) canCut.fill(false, (makers.get(name) ?? index) + 1, index + 1);
    for (const { name } of outputs)
      if (!activations.some((one) => one.name === name)) makers.set(name, index);
  });
  return canCut;
}
