// Repacks rows of blocks into tiles, as a stream.
import { StagecoachError } from '../../../shared/errors.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { tileRows } from './native.ts';
import { rowBytesOf, rowWidthOf, type SourceTensor } from './source-tensor.ts';
import { TILE_ROWS, tiledShape, type TiledType } from './tiles.ts';

/** Rows are repacked and written in batches of about this size, however small the source's pieces are. */
const BATCH_BYTES = 2 ** 20;

/**
 * The buffers of tensors that are done. New ones would outlive V8's young generation, and so make it
 * collect its whole heap every few tensors.
 */
const idleBuffers: Uint8Array[] = [];

/**
 * Each matrix of a tensor starts a new tile, so that an expert's bytes are a matrix of their own.
 * A chunk is good until the next is asked for.
 */
export async function* tilesOf(
  run: readonly SourceTensor[],
  type: TiledType,
): AsyncGenerator<Uint8Array> {
  for (const tensor of run) {
    const width = rowWidthOf(tensor.shape);
    const rowBytes = rowBytesOf(type, width);
    const matrixBytes = (tensor.shape.at(-2) ?? 1) * rowBytes;
    const batchRows = TILE_ROWS * Math.ceil(BATCH_BYTES / (TILE_ROWS * rowBytes));
    const batchBytes = batchRows * rowBytes;
    const neededBytes = batchBytes + elementCount(tiledShape(type, batchRows, width));
    let buffer = idleBuffers.pop();
    if (!buffer || buffer.length < neededBytes) buffer = new Uint8Array(neededBytes + BATCH_BYTES);
    const [batch, spare] = [buffer.subarray(0, batchBytes), buffer.subarray(batchBytes)];
    let [filled, left] = [0, matrixBytes];
    for await (const { bytes } of tensor.pieces()) {
      for (let done = 0; done < bytes.length;) {
        const taken = bytes.subarray(done, done + Math.min(batch.length - filled, left));
        batch.set(taken, filled);
        [done, filled, left] = [done + taken.length, filled + taken.length, left - taken.length];
        if (filled < batch.length && left > 0) continue;
        const rows = { type, count: filled / rowBytes, width, bytes: batch.subarray(0, filled) };
        const tiles = await tileRows(rows, spare);
        if (!tiles) throw damagedValues(tensor.name);
        yield tiles;
        [filled, left] = [0, left || matrixBytes];
      }
    }
    idleBuffers.push(buffer);
  }
}

/** For a tensor that its source has rounded already. */
export function damagedValues(name: string): StagecoachError {
  return new StagecoachError(
    'file_damaged',
    `The tensor "${name}" has weights or scales that are NaN or infinite.`,
    'Download the file again, or use another variant of the model.',
  );
}
