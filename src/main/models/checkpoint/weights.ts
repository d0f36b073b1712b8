import { at, sum } from '../../../shared/lists.ts';
import { bytesOf } from '../../../shared/tensor.ts';
import { readRange, type Blobs } from '../blobs.ts';
import type { BlobRef } from '../manifest.ts';
import { applyBalance, importanceOf, type Balance } from './balance.ts';
import type { Format } from './formats.ts';
import { quantize } from './quantize.ts';
import { rowWidthOf, type SourceTensor } from './safetensors.ts';

/** A checkpoint's tensor in the store: float32, or quantised row by row. */
export interface Weight {
  readonly shape: readonly number[];
  readonly data: BlobRef;
  readonly quantized?: Format & { readonly scales: BlobRef; readonly zeroPoints?: BlobRef };
}

export function blobsOfWeight({ data, quantized }: Weight): BlobRef[] {
  return [data, quantized?.scales, quantized?.zeroPoints].filter((blob) => blob !== undefined);
}

/** Without a format, it is stored as float32. */
export async function storeWeight(
  blobs: Blobs,
  tensor: SourceTensor,
  format?: Format,
  balance: Balance = {},
): Promise<Weight> {
  const { shape } = tensor;
  const width = rowWidthOf(shape);
  const importance = importanceOf(balance);
  const scales: Uint8Array[] = [];
  const zeroPoints: Uint8Array[] = [];
  async function* pieces(): AsyncGenerator<Uint8Array> {
    let rowsDone = 0;
    for await (const floats of tensor.floats()) {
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
  const data = await blobs.write(pieces());
  if (!format) return { shape, data };
  const quantized = {
    ...format,
    scales: await blobs.write(scales),
    zeroPoints: format.bits === 4 ? await blobs.write(zeroPoints) : undefined,
  };
  return { shape, data, quantized };
}

/** Stacks weights of one format row after row, so that one multiplication does the work of several. */
export async function stackWeights(blobs: Blobs, weights: readonly Weight[]): Promise<Weight> {
  async function* joined(parts: readonly BlobRef[]): AsyncGenerator<Uint8Array> {
    for (const { hash, bytes } of parts) yield* readRange(blobs.pathOf(hash), 0, bytes);
  }
  const stack = (part: 'scales' | 'zeroPoints'): Promise<BlobRef> =>
    blobs.write(joined(weights.flatMap(({ quantized }) => quantized?.[part] ?? [])));
  const first = at(weights, 0);
  if (weights.length === 1) return first;
  const shape = first.shape.with(0, sum(weights.map((weight) => at(weight.shape, 0))));
  const data = await blobs.write(joined(weights.map((weight) => weight.data)));
  if (!first.quantized) return { shape, data };
  const quantized = {
    ...first.quantized,
    scales: await stack('scales'),
    zeroPoints: first.quantized.zeroPoints && (await stack('zeroPoints')),
  };
  return { shape, data, quantized };
}
