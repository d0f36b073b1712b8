import type { Quantization } from '../../../shared/bridge.ts';
import type { Architecture } from './config.ts';

/** With each group's float32 scale. */
export const BYTES_PER_WEIGHT = { none: 4, int8: 1.125, int4: 0.625 };

export function weightsPerLayer({
  hiddenSize,
  mlpSize,
  heads,
  keyValueHeads,
  headSize,
}: Architecture): number {
  return hiddenSize * (3 * mlpSize + 2 * (heads + keyValueHeads) * headSize);
}

export function weightsInLayers(architecture: Architecture): number {
  return architecture.windows.length * weightsPerLayer(architecture);
}

/** Small models lose the most to four bits, and have the least to gain. */
export function defaultQuantization(architecture: Architecture): Quantization {
  return weightsInLayers(architecture) < 1e9 ? 'int8' : 'int4';
}
