import fs from 'node:fs';
import { buffer } from 'node:stream/consumers';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { MIB } from '../../../shared/sizes.ts';
import { elementCount, isShape } from '../../../shared/tensor.ts';
import { checkJsonLimits } from '../../home/text-files.ts';
import {
  MAX_ROW_WIDTH,
  rowWidthOf,
  tensorInFile,
  type SourceTensor,
  type SourceType,
} from '../weights/source-tensor.ts';

const MAX_HEADER_BYTES = 100 * MIB;
const MAX_TENSORS = 100_000;

const count = z.int().nonnegative();
const entrySchema = z.object({
  dtype: z.string(),
  shape: z.array(z.number()).refine(isShape),
  data_offsets: z.tuple([count, count]),
});

/**
 * The bytes of a value. FP8 and the bytes of MXFP4 are read only together with their scales. Integers are
 * never read, but encoders' checkpoints have some that no graph needs, such as `position_ids`.
 */
const DTYPES = new Map(Object.entries({ F32: 4, F16: 2, BF16: 2, F8_E4M3: 1, U8: 1, I64: 8 }));

/** A tensor whose bytes lie in `file`, from `start` on. */
export interface SafetensorsEntry {
  readonly name: string;
  readonly dtype: string;
  readonly shape: readonly number[];
  readonly file: string;
  readonly shownName: string;
  readonly start: number;
}

export function unreadType({
  name,
  dtype,
  shownName,
}: Pick<SafetensorsEntry, 'name' | 'dtype' | 'shownName'>): StagecoachError {
  return new StagecoachError(
    'weight_format_unsupported',
    `"${name}" in "${shownName}" is ${dtype}; Stagecoach reads BF16, F16 and F32, and a checkpoint's FP8 (E4M3) and MXFP4.`,
    'Add the original checkpoint; Stagecoach quantises it itself.',
  );
}

/** Throws unless the tensor's values are plain floats. */
export function floatTypeOf(entry: SafetensorsEntry): SourceType {
  const { dtype } = entry;
  if (dtype === 'F32' || dtype === 'F16' || dtype === 'BF16') return dtype;
  throw unreadType(entry);
}

/** Lists the tensors of a safetensors file of plain floats. */
export async function readSafetensors(file: string, shownName: string): Promise<SourceTensor[]> {
  const entries = await readSafetensorsHeader(file, shownName);
  return entries.map((entry) => tensorInFile(entry, file, floatTypeOf(entry), entry.start));
}

export async function readSafetensorsHeader(
  file: string,
  shownName: string,
): Promise<SafetensorsEntry[]> {
  const damaged = (reason: string): StagecoachError =>
    new StagecoachError(
      'file_damaged',
      `"${shownName}" is not a whole safetensors file: ${reason}.`,
      'Download it again.',
    );
  const read = (start: number, length: number): Promise<Buffer> =>
    buffer(fs.createReadStream(file, { start, end: start + length - 1 }));
  const fileBytes = fs.statSync(file).size;
  const headerBytes = fileBytes < 8 ? 0 : Number((await read(0, 8)).readBigUInt64LE());
  if (headerBytes < 2 || headerBytes > Math.min(MAX_HEADER_BYTES, fileBytes - 8)) {
    throw damaged(
      `it is truncated or no such file (a header of ${headerBytes} bytes in ${fileBytes})`,
    );
  }
  const header = (await read(8, headerBytes)).toString();
  checkJsonLimits(`The header of "${shownName}"`, header);
  let entries: [string, z.infer<typeof entrySchema>][];
  try {
    entries = Object.entries(JSON.parse(header) as object)
      .filter(([name]) => name !== '__metadata__')
      .map(([name, entry]) => [name, entrySchema.parse(entry)]);
  } catch {
    throw damaged('its header is no list of tensors');
  }
  if (entries.length > MAX_TENSORS)
    throw damaged(`it has ${entries.length} tensors, and the limit is ${MAX_TENSORS}`);

  let unclaimedBytes = fileBytes - 8 - headerBytes;
  return entries.map(([name, { dtype, shape, data_offsets: offsets }]) => {
    const valueBytes = DTYPES.get(dtype);
    if (valueBytes === undefined) throw unreadType({ name, dtype, shownName });
    const start = 8 + headerBytes + offsets[0];
    const length = offsets[1] - offsets[0];
    if (length !== elementCount(shape) * valueBytes) throw damaged(`"${name}" has the wrong size`);
    if (start + length > fileBytes) {
      throw damaged(
        `it is truncated: "${name}" needs ${start + length} bytes, and it has ${fileBytes}`,
      );
    }
    if (length === 0) throw damaged(`"${name}" has no values`);
    if (rowWidthOf(shape) > MAX_ROW_WIDTH)
      throw damaged(`the rows of "${name}" have more than ${MAX_ROW_WIDTH} values`);
    // If tensors could share their bytes, a small file could fill the disk when it is converted.
    unclaimedBytes -= length;
    if (unclaimedBytes < 0) throw damaged('its tensors overlap');
    return { name, dtype, shape, file, shownName, start };
  });
}
