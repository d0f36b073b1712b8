import type { Architecture } from './config.ts';

const { fround } = Math;

/** The angle by which each pair of a head turns from one position to the next. */
function frequencies({ headSize, rope, maxPositions }: Architecture): number[] {
  return Array.from({ length: headSize / 2 }, (_, pair) => {
    const plain = fround(1 / fround(rope.theta ** fround((2 * pair) / headSize)));
    if (rope.kind === 'default') return plain;
    if (rope.kind === 'linear') return fround(plain / rope.factor);
    // Llama 3 slows the long waves, keeps the short ones, and blends those between.
    const turns = ((rope.original_max_position_embeddings ?? maxPositions) * plain) / (2 * Math.PI);
    const blend = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
    const kept = Math.min(Math.max(blend, 0), 1);
    return fround(plain * (kept + (1 - kept) / rope.factor));
  });
}

/** A `[positions, headSize / 2]` table. Angles are rounded to float32, as in transformers. */
export function rotaryTable(architecture: Architecture, wave: 'cos' | 'sin'): Float32Array {
  const steps = frequencies(architecture);
  const table = new Float32Array(architecture.maxPositions * steps.length);
  for (let position = 0; position < architecture.maxPositions; position++) {
    steps.forEach((step, pair) => {
      table[position * steps.length + pair] = Math[wave](fround(position * step));
    });
  }
  return table;
}
