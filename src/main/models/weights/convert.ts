// From a source's tensor to its files in the store.
import { at } from '../../../shared/lists.ts';
import { bytesOf } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import type { BlobRef } from '../manifest.ts';
import { applyBalance, type Balance, type BalanceRoles } from './balance.ts';
import { quantize, type Format, type Precision } from './quantize.ts';

/** A row is converted whole, so its size has a limit. */
export const MAX_ROW_WIDTH = 2 ** 20;

export interface SourceTensor {
  readonly name: string;
  readonly shape: readonly number[];
  /** Its values in pieces of whole rows. The next piece may overwrite the one before it. */
  floats(): AsyncGenerator<Float32Array>;
}

/** What a family's description says of one tensor of the checkpoint. */
export interface TensorSpec extends BalanceRoles {
  readonly shape: readonly number[];
  /** Without one, the tensor stays float32. */
  readonly precision?: Precision;
  /** Turns each stored number into the one that the graph uses. */
  readonly transform?: (stored: number) => number;
}

/** A tensor in the store. `data` is float32, or with `scales`, the levels of its quantised rows. */
export interface Weight {
  readonly shape: readonly number[];
  readonly data: BlobRef;
  readonly scales?: BlobRef;
  readonly zeroPoints?: BlobRef;
}
export type Piece = Exclude<keyof Weight, 'shape'>;

export function blobsOfWeight({ data, scales, zeroPoints }: Weight): BlobRef[] {
  return [data, scales, zeroPoints].filter((blob) => blob !== undefined);
}

/** Anything but a matrix counts as one column. */
export function rowWidthOf(shape: readonly number[]): number {
  return shape.length === 2 ? Math.max(at(shape, 1), 1) : 1;
}

/** Transforms, balances and quantises a tensor, in that order. Without a format, it stays float32. */
export async function storeWeight(
  blobs: Blobs,
  tensor: SourceTensor,
  options: Pick<TensorSpec, 'transform'> & { balance?: Balance; format?: Format } = {},
): Promise<Weight> {
  const { transform, balance = {}, format } = options;
  const { shape } = tensor;
  const width = rowWidthOf(shape);
  // A stretched column still meets the larger activations, by about its factor again.
  const importance = balance.columns?.map((factor) => factor * factor);
  const scales: Uint8Array[] = [];
  const zeroPoints: Uint8Array[] = [];
  async function* pieces(): AsyncGenerator<Uint8Array> {
    let rowsDone = 0;
    for await (const stored of tensor.floats()) {
      const floats = transform ? stored.map(transform) : stored;
      applyBalance(floats, width, rowsDone, balance);
      rowsDone += floats.length / width;
      if (!format) {
        yield bytesOf(floats);
        continue;
      }
      const piece = quantize(floats, width, format, importance);
      scales.push(bytesOf(piece.scales));
      zeroPoints.push(piece.zeroPoints);
      yield piece.levels;
    }
  }
  return {
    shape,
    data: await blobs.write(pieces()),
    scales: format && (await blobs.write(scales)),
    zeroPoints: format?.bits === 4 ? await blobs.write(zeroPoints) : undefined,
  };
}
