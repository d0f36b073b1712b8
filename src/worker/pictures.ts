// The inputs through which a stage's graph takes pictures.
import { PICTURE_INPUTS, type PictureLayout, type RotaryAxes } from '../shared/decoder/pictures.ts';
import type { Step } from '../shared/decoder/step.ts';
import { at, sum } from '../shared/lists.ts';
import { tensorOf } from '../shared/tensor-values.ts';
import { bytesOf, findTensor, type Tensor } from '../shared/tensor.ts';

const { fround } = Math;
const NO_EMBEDDINGS = tensorOf(PICTURE_INPUTS.embeddings, 'float32', [1, 1, 1], [0]);

/** With `packs`, the steps follow each other in one row of the batch. A picture's step has a run to itself. */
export function pictureInputs(
  { embeds, rotary, bidirectional }: PictureLayout,
  steps: readonly Step[],
  packs: boolean,
): Tensor[] {
  const { picture, position, length, tensors } = at(steps, 0);
  const shape = packs ? [1, sum(steps.map((step) => step.length))] : [steps.length, length];
  const inputs = rotary ? furtherTurns(rotary, steps, shape) : [];
  if (embeds || bidirectional)
    inputs.push(tensorOf(PICTURE_INPUTS.isPicture, 'int32', [1], [picture ? 1 : 0]));
  if (embeds) inputs.push(picture ? findTensor(tensors, PICTURE_INPUTS.embeddings) : NO_EMBEDDINGS);
  if (bidirectional === 'runtime') {
    const positions = Array.from({ length }, (_, token) => position + token);
    inputs.push(tensorOf(PICTURE_INPUTS.positions, 'int64', [1, length], positions));
  }
  return inputs;
}

/** A token's rotary position on each axis. */
function placeOf({ position, picture, lag = 0 }: Step, token: number): number[] {
  if (!picture) return new Array<number>(3).fill(position + token - lag);
  const [start, index] = [position - picture.offset - lag, picture.offset + token];
  return [start, start + Math.floor(index / picture.columns), start + (index % picture.columns)];
}

/**
 * Attention turns each query and key by its position in the cache. Rotations add up, so a turn by the
 * difference before that gives M-RoPE's angles. In a text without pictures it is by 0, which is exact.
 */
function furtherTurns(
  pairs: RotaryAxes,
  steps: readonly Step[],
  shape: readonly number[],
): Tensor[] {
  const count = at(shape, 0) * at(shape, 1);
  const cosines = new Float32Array(count * pairs.length).fill(1);
  const sines = new Float32Array(cosines.length);
  let first = 0;
  for (const step of steps) {
    for (let token = 0; token < step.length && (step.picture ?? step.lag); token++) {
      const place = placeOf(step, token);
      pairs.forEach(({ frequency, axis }, pair) => {
        // Both angles are rounded to float32, as in transformers and in the stored tables.
        const angle =
          fround(at(place, axis) * frequency) - fround((step.position + token) * frequency);
        cosines[(first + token) * pairs.length + pair] = Math.cos(angle);
        sines[(first + token) * pairs.length + pair] = Math.sin(angle);
      });
    }
    first += step.length;
  }
  const table = { dtype: 'float32', shape: [count, pairs.length] } as const;
  return [
    { ...table, name: PICTURE_INPUTS.cosines, data: bytesOf(cosines) },
    { ...table, name: PICTURE_INPUTS.sines, data: bytesOf(sines) },
    tensorOf(PICTURE_INPUTS.rows, 'int64', [...shape], [...new Array<number>(count).keys()]),
  ];
}
