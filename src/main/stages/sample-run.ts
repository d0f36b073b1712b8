import { z } from 'zod';
import { encodedOf, isKv } from '../../shared/decoder/state.ts';
import type { Step } from '../../shared/decoder/step.ts';
import { JSON_LIMITS } from '../../shared/json-limits.ts';
import { at } from '../../shared/lists.ts';
import { unpack } from '../../shared/packing.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { seededTensor } from '../../shared/seeded.ts';
import { MIB } from '../../shared/sizes.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { byteCount, tensorSchema, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import { GATE_TOKENS } from '../machine/estimate.ts';
import type { Blobs } from '../models/blobs.ts';
import {
  isDecoder,
  type BlobRef,
  type LanguageManifest,
  type Manifest,
  type NamedStage,
} from '../models/manifest.ts';
import { layoutOf, namedStageOf, portsOf, type Part } from '../models/part.ts';
import { chunkTokensOf, perTokenTensorsOf } from './stage.ts';

/**
 * A prompt's first chunk, its second, and decode steps. DirectML's attention was wrong only in a second chunk,
 * and WebGPU's only from 32 tokens on.
 */
const STEP_LENGTHS = [33, 9, 1, 1, 1, 1, 1, 1];
/** Of those, these many also run on each longer cache: a chunk, a chunk for which the cache grows, and a token. */
const STEPS_WITH_ROOM = 3;
export const SAMPLE_TOKENS = GATE_TOKENS;
/** Made-up inputs lie in the host's memory, outside any reservation, and a peer may have chosen their shapes. */
const MAX_MADE_UP_BYTES = 256 * MIB;

/** What the gate runs on a stage, to compare a device's outputs with the CPU's and to time the device. */
export interface SampleRun {
  /** A graph's inputs; undefined for a decoder. */
  readonly inputs?: readonly Tensor[];
  /** The outputs that the graph's author gave for those. */
  readonly givenOutputs?: readonly Tensor[];
  /** With `room`, a decoder gives only its first outputs, and computes them in a cache of that length. */
  run(calls: StageCalls, signal: AbortSignal, room?: number): Promise<readonly Tensor[]>;
}

export function sampleRunWith(
  inputs: readonly Tensor[],
  givenOutputs?: readonly Tensor[],
): SampleRun {
  return { inputs, givenOutputs, run: (calls, signal) => calls.run(inputs, signal) };
}

/** Uses the stage's example inputs, or else those of the first request, or else made-up ones. */
export async function sampleRunFor(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
  firstInputs: readonly Tensor[] | undefined,
): Promise<SampleRun | undefined> {
  if (isDecoder(manifest)) return decoderSampleRun(manifest, part);
  const rules = namedStageOf(manifest, part);
  const example = await readTensors(blobs, rules?.example_inputs);
  if (example) return sampleRunWith(example, await readTensors(blobs, rules?.example_outputs));
  const ports = portsOf(manifest, part).inputs.filter(({ optional }) => !optional);
  const made = ports.map((info) => madeUp(info, MAX_MADE_UP_BYTES / ports.length, rules?.shapes));
  const canMake = made.every((tensor) => tensor !== undefined);
  // The manifest's shapes are the ones to compile for, whatever the first request has.
  const fitsManifest =
    !rules?.shapes ||
    !canMake ||
    made.every(({ name, shape }) =>
      firstInputs?.some((input) => input.name === name && input.shape.join() === shape.join()),
    );
  if (firstInputs && fitsManifest) return sampleRunWith(firstInputs);
  return canMake ? sampleRunWith(made) : undefined;
}

/** `shapes` maps an input's name to its whole shape, or a free dimension's name to its size. */
function madeUp(
  { name, dtype, shape: declared }: TensorInfo,
  maxBytes: number,
  shapes: NamedStage['shapes'] = {},
): Tensor | undefined {
  const whole = shapes[name];
  const shape = Array.isArray(whole)
    ? whole
    : declared?.map((size, axis) => {
        const given = typeof size === 'string' ? shapes[size] : size;
        return typeof given === 'number' ? given : axis === 0 ? 1 : undefined;
      });
  if (!dtype || !shape?.every((size) => size !== undefined)) return undefined;
  if (byteCount(dtype, shape) > maxBytes) return undefined;
  // Ones are valid as ids, masks and counts alike.
  const [least, most] = dtype.startsWith('float') ? [0, 1] : dtype === 'uint8' ? [0, 256] : [1, 1];
  return seededTensor(name, dtype, shape, least, most);
}

/** Gives a sequence's step of some made-up tokens at a position. */
export function madeUpSteps(
  manifest: LanguageManifest,
  part: Part,
  sequence: string,
): (position: number, length: number) => Step {
  const perToken = perTokenTensorsOf(manifest, part);
  const source = encodedOf(layoutOf(manifest, part)?.state ?? []);
  const encoded = source ? [seededTensor(source.name, source.dtype, source.shape, -1, 1)] : [];
  const inputs = layoutOf(manifest, part)?.inputs ?? [];
  return (position, length) => {
    const tensors = inputs.map((name) => {
      const declared = perToken.get(name);
      if (!declared) return madeUpSize(manifest, name, position, length);
      const isTokens = name === manifest.token_input.name;
      const [least, most] = isTokens ? [0, Math.min(manifest.vocabulary_size, 10_000)] : [-1, 1];
      const shape = [1, length, ...declared.shape];
      return { ...seededTensor(`${name}@${position}`, declared.dtype, shape, least, most), name };
    });
    if (position === 0) tensors.push(...encoded);
    return { sequence, position, length, logits: true, tensors };
  };
}

function decoderSampleRun(manifest: LanguageManifest, part: Part): SampleRun {
  const sequence = 'sample';
  const stepAt = madeUpSteps(manifest, part, sequence);
  return {
    async run(calls, signal, room) {
      const outputs: Tensor[] = [];
      let position = 0;
      await calls.claim(sequence);
      for (const wanted of STEP_LENGTHS.slice(0, room && STEPS_WITH_ROOM)) {
        if (position >= part.context) break;
        const length = Math.min(
          wanted,
          chunkTokensOf(manifest),
          Math.ceil((part.context - position) / 2),
        );
        const step = { ...stepAt(position, length), room: position > 0 ? room : undefined };
        for (const tensor of at(await calls.step([step], 0, signal), 0).tensors)
          outputs.push({ ...tensor, name: `${tensor.name} at token ${position}` });
        position += length;
      }
      await calls.release(sequence);
      return outputs;
    },
  };
}

/**
 * A size that an earlier block measures and passes on. Exporters measure a layer's keys, or what the
 * embedding makes. If this is the wrong shape, the CPU's run fails too, and no accelerator passes.
 */
function madeUpSize(
  { blocks, hidden_size: width }: LanguageManifest,
  name: string,
  position: number,
  length: number,
): Tensor {
  const maker = blocks.find(({ outputs }) => outputs.some((output) => output.name === name));
  const keys = maker?.state.find(isKv);
  const sizes = keys ? [1, keys.heads, position, keys.size] : [1, length, width];
  return tensorOf(name, 'int64', [sizes.length], sizes);
}

async function readTensors(blobs: Blobs, blob: BlobRef | undefined): Promise<Tensor[] | undefined> {
  if (!blob) return undefined;
  const tensors = unpack(await blobs.read(blob.hash), JSON_LIMITS.message.values);
  return z.array(tensorSchema).parse(tensors);
}
