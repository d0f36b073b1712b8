import { bytesOf } from '../../../shared/tensor.ts';
import type { Graph } from './graph.ts';

const { fround } = Math;
const POSITIONS_AT_ONCE = 4096;

export interface Rotary {
  /** How many values at the start of each head are rotated. */
  readonly size: number;
  readonly positions: number;
  readonly theta: number;
  /** Slows a frequency down, in a model whose context was stretched after its training. */
  readonly rescale?: (frequency: number) => number;
}

/** Llama 3's scaling slows the long waves, keeps the short ones, and blends those between. */
export function slowLongWaves(
  factor: number,
  trainedPositions: number,
  [lowTurns, highTurns]: readonly [number, number],
): Rotary['rescale'] {
  return (frequency) => {
    const turns = (trainedPositions * frequency) / (2 * Math.PI);
    const kept = Math.min(Math.max((turns - lowTurns) / (highTurns - lowTurns), 0), 1);
    return frequency * (kept + (1 - kept) / factor);
  };
}

/** Adds the cosines and the sines, each `[positions, size / 2]`, and returns their names. */
export function rotaryTables(graph: Graph, rotary: Rotary): string[] {
  const shape = [rotary.positions, rotary.size / 2];
  return (['cos', 'sin'] as const).map((name) =>
    graph.stored(name, shape, () => rowsOf(rotary, name)),
  );
}

/** Frequencies and angles are rounded to float32, as in transformers. */
function* rowsOf(
  { size, positions, theta, rescale }: Rotary,
  wave: 'cos' | 'sin',
): Generator<Uint8Array> {
  const frequencies = Array.from({ length: size / 2 }, (_, pair) => {
    const frequency = fround(1 / fround(theta ** fround((2 * pair) / size)));
    return fround(rescale?.(frequency) ?? frequency);
  });
  for (let first = 0; first < positions; first += POSITIONS_AT_ONCE) {
    const count = Math.min(POSITIONS_AT_ONCE, positions - first);
    const rows = new Float32Array(count * frequencies.length);
    for (let row = 0; row < count; row++) {
      frequencies.forEach((frequency, pair) => {
        rows[row * frequencies.length + pair] = Math[wave](fround((first + row) * frequency));
      });
    }
    yield bytesOf(rows);
  }
}
