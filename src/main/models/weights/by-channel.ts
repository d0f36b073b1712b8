// The two forms in which Intel's NPU multiplies by a matrix as it lies in its file: signed bytes with
// one scale for each row, which Intel calls a channel, and float16. docs/intel.md has the reasons.
import { createHash } from 'node:crypto';
import { floatFromHalf, halfFromFloat, halvesFromFloats } from '../../../shared/tensor-values.ts';
import { bytesOf } from '../../../shared/tensor.ts';
import { readBytes, type Blobs } from '../blobs.ts';
import { filesOf, rowsOf, type Matrix } from './matrix-rows.ts';
import { makeCopy, UNPACKED_SUFFIX, type Copy } from './unpacked.ts';

export type Form = 'int8' | 'float16';

const TOP_LEVEL = 127;

/** The file holds the rows, and in `int8` then their scales as float32. */
export function copyIn(form: Form, matrix: Matrix): Copy {
  const { hash, rows, columns } = matrix;
  const reading = createHash('sha256').update(JSON.stringify(matrix)).digest('hex').slice(0, 16);
  const bytes = rows * (form === 'int8' ? columns + 4 : 2 * columns);
  return { name: `${hash}.${reading}.${form}${UNPACKED_SUFFIX}`, bytes };
}

/** Returns the name of the file. */
export async function halvesOf(blobs: Blobs, matrix: Matrix): Promise<string> {
  const copy = copyIn('float16', matrix);
  await makeCopy(blobs, copy, filesOf(matrix), async (file) => {
    for await (const rows of rowsOf(blobs, matrix))
      await file.writeFile(bytesOf(halvesFromFloats(rows)));
  });
  return copy.name;
}

/** Returns the name of the file, and the bytes of its scales. */
export async function channelsOf(
  blobs: Blobs,
  matrix: Matrix,
): Promise<{ file: string; scales: Uint8Array }> {
  const { rows, columns } = matrix;
  const copy = copyIn('int8', matrix);
  await makeCopy(blobs, copy, filesOf(matrix), async (file) => {
    const scales = new Float32Array(rows);
    let done = 0;
    for await (const weights of rowsOf(blobs, matrix)) {
      const levels = new Int8Array(weights.length);
      for (let start = 0; start < weights.length; start += columns) {
        const end = start + columns;
        scales[done++] = roundRow(weights.subarray(start, end), levels.subarray(start, end));
      }
      await file.writeFile(bytesOf(levels));
    }
    await file.writeFile(bytesOf(scales));
  });
  const scales = await readBytes(blobs.pathOf(copy.name), rows * columns, 4 * rows);
  return { file: copy.name, scales };
}

/** Fills `levels`, and returns their scale. */
function roundRow(weights: Float32Array, levels: Int8Array): number {
  let largest = 0;
  for (let index = 0; index < weights.length; index++)
    largest = Math.max(largest, Math.abs(weights[index] ?? 0));
  // The NPU holds a scale as a float16. The next larger one is never 0, and no level passes the top.
  const scale = floatFromHalf(halfFromFloat(largest / TOP_LEVEL) + 1);
  const inverse = 1 / scale;
  // The array drops fractions, which rounds down only for positive numbers. `Math.round` is slower.
  for (let index = 0; index < weights.length; index++)
    levels[index] = (((weights[index] ?? 0) * inverse + 128.5) | 0) - 128;
  return scale;
}
