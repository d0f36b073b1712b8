/** How many neighbouring weights of a row share a scale. */
export const GROUP_SIZE = 32;

export type Bits = 4 | 8;

/**
 * Symmetric quantisation in the layout of `MatMulNBits`. A group's scale takes the sign that puts
 * its largest weight on the lowest level, which has no positive twin and would go unused.
 */
export function quantize(
  weights: Float32Array,
  bits: Bits,
): { levels: Uint8Array; scales: Float32Array } {
  const zero = 2 ** (bits - 1);
  const highest = 2 * zero - 1;
  const levels = new Uint8Array((weights.length * bits) / 8);
  const scales = new Float32Array(weights.length / GROUP_SIZE);
  for (let group = 0; group < scales.length; group++) {
    const start = group * GROUP_SIZE;
    let extreme = 0;
    for (let index = start; index < start + GROUP_SIZE; index++) {
      const weight = weights[index] ?? 0;
      if (Math.abs(weight) > Math.abs(extreme)) extreme = weight;
    }
    scales[group] = extreme / -zero;
    const inverse = extreme === 0 ? 0 : -zero / extreme;
    for (let index = start; index < start + GROUP_SIZE; index += 2) {
      const first = Math.min(((weights[index] ?? 0) * inverse + zero + 0.5) | 0, highest);
      const second = Math.min(((weights[index + 1] ?? 0) * inverse + zero + 0.5) | 0, highest);
      if (bits === 4) {
        levels[index >> 1] = first | (second << 4);
      } else {
        levels[index] = first;
        levels[index + 1] = second;
      }
    }
  }
  return { levels, scales };
}
