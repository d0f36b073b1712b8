// Stores tensors whose source has rounded them already, with the very values that they have there.
import { at } from '../../../shared/lists.ts';
import type { Blobs } from '../blobs.ts';
import { damagedValues, storeRows, weightsIn, type TensorSpec, type Weight } from './convert.ts';
import { tileRows } from './native.ts';
import { rowBytesOf, rowWidthOf, type SourceTensor, type SourceType } from './source-tensor.ts';
import { runsOf, TILE_ROWS, type TiledType } from './tiles.ts';

/** Rows are repacked and written in batches of about this size, however small the source's pieces are. */
const BATCH_BYTES = 2 ** 20;

/** The type of a tensor's tiles. Undefined if it becomes float32, which holds any type's values. */
export function keptTypeOf(
  { shape, precision = 'exact', transform }: TensorSpec,
  type: SourceType,
): TiledType | undefined {
  const isMatrix = shape.length >= 2 && precision !== 'exact' && !transform;
  return isMatrix && type !== 'F32' ? type : undefined;
}

/** Stores one tensor, or the tensors of a stack in their order. */
export async function storeKept(
  blobs: Blobs,
  stack: readonly (SourceTensor & { readonly spec: TensorSpec })[],
): Promise<[string, Weight][]> {
  const tensors = [];
  for (const { spec, ...tensor } of stack) {
    const type = keptTypeOf(spec, await typeOf(tensor));
    tensors.push({ ...tensor, type, transform: spec.transform });
  }
  const weights: [string, Weight][] = [];
  for (const run of runsOf(tensors)) {
    const { type } = at(run, 0);
    const files = type
      ? { type, data: await blobs.write(tilesOf(run, type)) }
      : await storeRows(blobs, run);
    weights.push(...weightsIn(files, run));
  }
  return weights;
}

async function typeOf(tensor: SourceTensor): Promise<SourceType> {
  for await (const { type } of tensor.pieces()) return type;
  return 'F32';
}

/** Each matrix of a tensor starts a new tile, so that an expert's bytes are a matrix of their own. */
async function* tilesOf(run: readonly SourceTensor[], type: TiledType): AsyncGenerator<Uint8Array> {
  for (const tensor of run) {
    const width = rowWidthOf(tensor.shape);
    const rowBytes = rowBytesOf(type, width);
    const matrixBytes = (tensor.shape.at(-2) ?? 1) * rowBytes;
    const tileBytes = TILE_ROWS * rowBytes;
    const batch = new Uint8Array(Math.ceil(BATCH_BYTES / tileBytes) * tileBytes);
    let [filled, left] = [0, matrixBytes];
    let tiles: Uint8Array | undefined;
    for await (const { bytes } of tensor.pieces()) {
      for (let done = 0; done < bytes.length;) {
        const taken = bytes.subarray(done, done + Math.min(batch.length - filled, left));
        batch.set(taken, filled);
        [done, filled, left] = [done + taken.length, filled + taken.length, left - taken.length];
        if (filled < batch.length && left > 0) continue;
        const rows = { type, count: filled / rowBytes, width, bytes: batch.subarray(0, filled) };
        tiles = await tileRows(rows, tiles);
        if (!tiles) throw damagedValues(tensor.name);
        yield tiles;
        [filled, left] = [0, left || matrixBytes];
      }
    }
  }
}
