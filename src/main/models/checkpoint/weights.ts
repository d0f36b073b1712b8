import type { Quantization } from '../../../shared/bridge.ts';
import { at, sum } from '../../../shared/lists.ts';
import { bytesOf, elementCount } from '../../../shared/tensor.ts';
import { readRange, type Blobs } from '../blobs.ts';
import type { BlobRef } from '../manifest.ts';
import { GROUP_SIZE, quantize, type Bits } from './quantize.ts';
import type { SourceTensor } from './safetensors.ts';

/** A checkpoint's tensor in the store: float32, or quantised row by row. */
export interface Weight {
  readonly shape: readonly number[];
  readonly data: BlobRef;
  readonly quantized?: { readonly bits: Bits; readonly scales: BlobRef };
}

function bitsFor({ name, shape }: SourceTensor, quantization: Quantization): Bits | undefined {
  if (quantization === 'none' || shape.length !== 2 || at(shape, 1) % GROUP_SIZE !== 0)
    return undefined;
  // The head's errors reach the logits directly, with no layer left to average them out.
  return quantization === 'int4' && name.includes('layers.') ? 4 : 8;
}

export async function storeWeight(
  blobs: Blobs,
  tensor: SourceTensor,
  quantization: Quantization,
): Promise<Weight> {
  const { shape } = tensor;
  const bits = bitsFor(tensor, quantization);
  const scales = new Float32Array(bits ? elementCount(shape) / GROUP_SIZE : 0);
  async function* pieces(): AsyncGenerator<Uint8Array> {
    let groupsDone = 0;
    for await (const floats of tensor.floats()) {
      if (!bits) {
        yield bytesOf(floats);
        continue;
      }
      const piece = quantize(floats, bits);
      scales.set(piece.scales, groupsDone);
      groupsDone += piece.scales.length;
      yield piece.levels;
    }
  }
  const data = await blobs.write(pieces());
  if (!bits) return { shape, data };
  return { shape, data, quantized: { bits, scales: await blobs.write([bytesOf(scales)]) } };
}

/** Stacks weights row after row, so that one multiplication does the work of several. */
export async function stackWeights(blobs: Blobs, weights: readonly Weight[]): Promise<Weight> {
  async function* joined(parts: readonly BlobRef[]): AsyncGenerator<Uint8Array> {
    for (const { hash, bytes } of parts) yield* readRange(blobs.pathOf(hash), 0, bytes);
  }
  const first = at(weights, 0);
  if (weights.length === 1) return first;
  const shape = first.shape.with(0, sum(weights.map((weight) => at(weight.shape, 0))));
  const data = await blobs.write(joined(weights.map((weight) => weight.data)));
  if (!first.quantized) return { shape, data };
  const scales = await blobs.write(
    joined(weights.flatMap(({ quantized }) => quantized?.scales ?? [])),
  );
  return { shape, data, quantized: { bits: first.quantized.bits, scales } };
}
