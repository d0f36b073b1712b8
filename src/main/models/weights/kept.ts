// Stores tensors whose source has rounded them already, with the very values that they have there.
import { at } from '../../../shared/lists.ts';
import type { Blobs } from '../blobs.ts';
import { storeRows, weightsIn, type TensorSpec, type Weight } from './convert.ts';
import type { SourceTensor, SourceType } from './source-tensor.ts';
import { tilesOf } from './tiler.ts';
import { runsOf, type TiledType } from './tiles.ts';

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
