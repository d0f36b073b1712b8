import { z } from 'zod';
import { JSON_LIMITS } from '../../shared/json-limits.ts';
import { at } from '../../shared/lists.ts';
import { unpack } from '../../shared/packing.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { seededTensor } from '../../shared/seeded.ts';
import { MIB } from '../../shared/sizes.ts';
import { byteCount, tensorSchema, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import type { Blobs } from '../models/blobs.ts';
import type { BlobRef, LanguageManifest, Manifest, NamedStage } from '../models/manifest.ts';
import { layoutOf, namedStageOf, portsOf, type Part } from '../models/part.ts';

/** A prefill, a second chunk and decode steps: DirectML's attention is wrong only in the second. */
const STEP_LENGTHS = [24, 9, 1, 1, 1, 1, 1, 1];
export const EXERCISE_TOKENS = 64;
/** The host makes them, outside any reservation, in shapes that a peer may have declared. */
const MAX_MADE_UP_BYTES = 256 * MIB;

/** What a stage is put through, to compare a device's outputs with the CPU's and to time it. */
export interface Exercise {
  /** A graph's inputs; undefined for a decoder. */
  readonly inputs?: readonly Tensor[];
  /** The outputs that the graph's author gave for those. */
  readonly givenOutputs?: readonly Tensor[];
  run(calls: StageCalls, signal: AbortSignal): Promise<readonly Tensor[]>;
}

export function exerciseWith(
  inputs: readonly Tensor[],
  givenOutputs?: readonly Tensor[],
): Exercise {
  return { inputs, givenOutputs, run: (calls, signal) => calls.run(inputs, signal) };
}

/** With the stage's example, or else its first inputs, or else made-up ones. */
export async function exerciseFor(
  blobs: Blobs,
  manifest: Manifest,
  part: Part,
  firstInputs: readonly Tensor[] | undefined,
): Promise<Exercise | undefined> {
  if (manifest.kind === 'language') return decoderExercise(manifest, part);
  const rules = namedStageOf(manifest, part);
  const example = await readTensors(blobs, rules?.example_inputs);
  if (example) return exerciseWith(example, await readTensors(blobs, rules?.example_outputs));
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
  if (firstInputs && fitsManifest) return exerciseWith(firstInputs);
  return canMake ? exerciseWith(made) : undefined;
}

/** `shapes` gives an input's whole shape by its name, or a free dimension's size by that one's. */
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

function decoderExercise(manifest: LanguageManifest, part: Part): Exercise {
  const carried = layoutOf(manifest, part)?.inputs ?? [];
  const ports = portsOf(manifest, part).inputs.filter(({ name }) => carried.includes(name));
  const tensorsAt = (position: number, length: number): Tensor[] =>
    ports.map(({ name, dtype }) => {
      const [seed, { token_input: tokens }] = [`${name}@${position}`, manifest];
      const tensor =
        name === tokens.name
          ? seededTensor(
              seed,
              tokens.dtype,
              [1, length],
              0,
              Math.min(manifest.vocabulary_size, 10_000),
            )
          : seededTensor(seed, dtype ?? 'float32', [1, length, manifest.hidden_size], -1, 1);
      return { ...tensor, name };
    });
  return {
    async run(calls, signal) {
      const sequence = 'exercise';
      const outputs: Tensor[] = [];
      let position = 0;
      await calls.claim(sequence);
      for (const wanted of STEP_LENGTHS) {
        const length = manifest.takes_one_token
          ? 1
          : Math.min(wanted, Math.ceil((part.context - position) / 2));
        if (position >= part.context) break;
        const step = {
          sequence,
          position,
          length,
          logits: true,
          tensors: tensorsAt(position, length),
        };
        const { tensors } = at(await calls.step([step], 0, signal), 0);
        outputs.push(
          ...tensors.map((tensor) => ({ ...tensor, name: `${tensor.name} at token ${position}` })),
        );
        position += length;
      }
      await calls.release(sequence);
      return outputs;
    },
  };
}

async function readTensors(blobs: Blobs, blob: BlobRef | undefined): Promise<Tensor[] | undefined> {
  if (!blob) return undefined;
  const tensors = unpack(await blobs.read(blob.hash), JSON_LIMITS.message.values);
  return z.array(tensorSchema).parse(tensors);
}
