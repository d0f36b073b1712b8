import { z } from 'zod';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { ENCODED } from '../../shared/decoder/state.ts';
import { sum, uniqueBy } from '../../shared/lists.ts';
import type { CompiledFor } from '../../shared/precompiled.ts';
import { describeLanguagePart, WHOLE_GRAPH } from '../../shared/status.ts';
import { byteCount, type TensorInfo } from '../../shared/tensor.ts';
import {
  blobsOfBlocks,
  isEncoder,
  isGraph,
  layerCount,
  pipelineOf,
  type ActivationsInfo,
  type BlobRef,
  type Block,
  type LanguageManifest,
  type Manifest,
  type NamedStage,
} from './manifest.ts';

export const MOST_SLOTS = 64;

/** What one stage holds of a model: the blocks from `start` up to `end`, and slots for sequences. */
export const partSchema = z.object({
  start: z.int().nonnegative(),
  end: z.int().positive(),
  /** Both are 0 unless the model is a language model. */
  context: z.int().nonnegative(),
  slots: z.int().min(0).max(MOST_SLOTS),
  /** The id of the device to reserve on, where a plan spreads a host's share over several. */
  device: z.string().max(200).optional(),
});
export type Part = z.infer<typeof partSchema>;
export type BlockRange = Pick<Part, 'start' | 'end'>;

export function blocksOf(manifest: Manifest, { start, end }: BlockRange): Block[] {
  const isAll = start === 0 && end === manifest.blocks.length;
  return isAll && manifest.kind === 'graph' && manifest.whole
    ? [manifest.whole]
    : manifest.blocks.slice(start, end);
}

/** A stage graph's stages, or else all of a model. */
export function stageRangesOf(manifest: Manifest): BlockRange[] {
  return manifest.kind === 'stage_graph'
    ? manifest.stages.map((_, start) => ({ start, end: start + 1 }))
    : [{ start: 0, end: manifest.blocks.length }];
}

/** The half-open range of a language model's layers in a part, or null if it has none. */
export function layersOf(manifest: Manifest, range: BlockRange): [number, number] | null {
  const before = layerCount(manifest.blocks.slice(0, range.start));
  const held = layerCount(blocksOf(manifest, range));
  return held === 0 ? null : [before, before + held];
}

/** What the model's author said of a part, if anything. */
export function namedStageOf(manifest: Manifest, range: BlockRange): NamedStage | undefined {
  if (manifest.kind === 'stage_graph') return manifest.stages[range.start];
  const isAll = range.end - range.start === manifest.blocks.length;
  return manifest.kind === 'graph' && isAll
    ? {
        name: isEncoder(manifest) ? 'encoder' : WHOLE_GRAPH,
        example_inputs: manifest.example_inputs,
      }
    : undefined;
}

/** The device that a part is bound to, if it has compiled code that says so. */
export function compiledTargetIn(manifest: Manifest, range: BlockRange): CompiledFor | undefined {
  return blocksOf(manifest, range).find((block) => block.compiled_for)?.compiled_for;
}

/** All that a host must store to run a part. */
export function filesOfPart(manifest: Manifest, range: BlockRange): BlobRef[] {
  const { example_inputs: inputs, example_outputs: outputs } = namedStageOf(manifest, range) ?? {};
  return [...blobsOfBlocks(blocksOf(manifest, range)), ...[inputs ?? [], outputs ?? []].flat()];
}

/** A part's name for people. */
export function describePart(manifest: Manifest, range: BlockRange): string {
  if (manifest.kind === 'language') {
    return describeLanguagePart({
      hasEmbedding: range.start === 0,
      layers: layersOf(manifest, range),
      hasHead: range.end === manifest.blocks.length,
    });
  }
  return namedStageOf(manifest, range)?.name ?? `blocks ${range.start}–${range.end - 1}`;
}

/** The tensors that enter a part, and those that later blocks or the caller take from it. */
export function portsOf(
  manifest: Manifest,
  range: BlockRange,
): { inputs: TensorInfo[]; outputs: TensorInfo[] } {
  const blocks = blocksOf(manifest, range);
  const [only] = blocks;
  if (only && blocks.length === 1) return only;
  const names = (ports: readonly TensorInfo[]): string[] => ports.map(({ name }) => name);
  const outputs = blocks.flatMap((block) => block.outputs);
  const produced = new Set(names(outputs));
  const wanted = new Set([
    ...manifest.blocks.slice(range.end).flatMap((block) => names(block.inputs)),
    ...blocks.flatMap(({ state }) => state.map(({ present }) => present)),
    ...(manifest.kind === 'language' ? [manifest.logits] : []),
    ...(isGraph(manifest) ? names(manifest.outputs) : []),
  ]);
  const inputs = blocks.flatMap((block) => block.inputs).filter(({ name }) => !produced.has(name));
  return {
    inputs: uniqueBy(inputs, ({ name }) => name),
    outputs: outputs.filter(({ name }) => wanted.has(name)),
  };
}

/** What one token's activations are at the cut before a block. Nothing crosses before the first. */
export function activationsAt(manifest: Manifest, cut: number): ActivationsInfo[] {
  const later = manifest.blocks.slice(cut).flatMap(({ inputs }) => inputs);
  const read = new Set(later.map(({ name }) => name));
  return manifest.blocks
    .slice(0, cut)
    .flatMap(({ activations }) => activations)
    .filter(({ name }) => read.has(name));
}

/** How many bytes of one token cross the cut before a block. */
export function bytesAcross(manifest: Manifest, cut: number): number {
  return sum(activationsAt(manifest, cut).map(({ dtype, shape }) => byteCount(dtype, shape)));
}

/** How a worker drives a part of a language model. Undefined for any other model. */
export function layoutOf(manifest: Manifest, part: Part): DecoderLayout | undefined {
  return manifest.kind === 'language' ? decoderLayoutOf(manifest, part) : undefined;
}

export function decoderLayoutOf(manifest: LanguageManifest, part: Part): DecoderLayout {
  const ports = portsOf(manifest, part);
  const inputs = ports.inputs.map(({ name }) => name);
  const outputs = ports.outputs.map(({ name }) => name);
  const state = blocksOf(manifest, part).flatMap((block) => block.state);
  const feeds = manifest.feeds.filter(({ name }) => inputs.includes(name));
  const pipeline = pipelineOf(manifest);
  const staysInWorker = new Set([
    ...state.flatMap(({ past, present }) => [past, present]),
    ...feeds.map(({ name }) => name),
    manifest.logits,
    ENCODED,
  ]);
  return {
    context: part.context,
    slots: part.slots,
    inputs: inputs.filter((name) => !staysInWorker.has(name)),
    outputs: outputs.filter((name) => !staysInWorker.has(name)),
    feeds,
    state,
    in_place: manifest.in_place,
    batches: manifest.batches,
    logits: outputs.includes(manifest.logits) ? manifest.logits : null,
    ...(pipeline && { pipeline }),
  };
}
