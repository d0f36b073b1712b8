import { bytesOf } from '../../../shared/tensor.ts';
import type { Graph } from './graph.ts';

const { fround } = Math;
const POSITIONS_AT_ONCE = 4096;

export type Rescale = (frequency: number, pair: number) => number;

export interface Rotary {
  /** How many values at the start of each head are rotated. */
  readonly size: number;
  /** Whether those values lie at the start of each half of a head instead. */
  readonly spansHead?: boolean;
  readonly positions: number;
  readonly theta: number;
  /** Slows a frequency down, in a model whose context was stretched after its training. */
  readonly rescale?: Rescale;
  /** LongRoPE: a text of more than `after` tokens has other frequencies, from its first token on. */
  readonly long?: { readonly after: number; readonly rescale: Rescale };
  /** What the rotated values are multiplied by, which sharpens attention over a stretched context. */
  readonly amplitude?: number;
}

/** Llama 3's scaling slows the long waves, keeps the short ones, and blends those between. */
export function slowLongWaves(
  factor: number,
  trainedPositions: number,
  [lowTurns, highTurns]: readonly [number, number],
): Rescale {
  return (frequency) => {
    const turns = (trainedPositions * frequency) / (2 * Math.PI);
    const kept = Math.min(Math.max((turns - lowTurns) / (highTurns - lowTurns), 0), 1);
    return frequency * (kept + (1 - kept) / factor);
  };
}

/**
 * YaRN (Peng et al., 2023) does the same, but blends by a pair's number and not by its turns. With
 * `isRounded`, the blend starts and ends at whole pairs.
 */
export function yarn(
  { size, theta }: Pick<Rotary, 'size' | 'theta'>,
  factor: number,
  trainedPositions: number,
  [lowTurns, highTurns]: readonly [number, number],
  isRounded: boolean,
): Rescale {
  const pairWith = (turns: number): number =>
    (size * Math.log(trainedPositions / (2 * Math.PI * turns))) / (2 * Math.log(theta));
  const [from, to] = [pairWith(highTurns), pairWith(lowTurns)];
  const first = Math.max(isRounded ? Math.floor(from) : from, 0);
  const last = Math.min(isRounded ? Math.ceil(to) : to, size - 1);
  return (frequency, pair) => {
    const slowed = Math.min(Math.max((pair - first) / (last - first || 0.001), 0), 1);
    return frequency * (1 - slowed + slowed / factor);
  };
}

/**
 * Adds the cosines and the sines, each `[positions, size / 2]`, and returns their names. With LongRoPE,
 * the rows for short texts come first, and those for long texts follow them.
 */
export function rotaryTables(graph: Graph, rotary: Rotary): string[] {
  const { long } = rotary;
  const shape = [(long?.after ?? 0) + rotary.positions, rotary.size / 2];
  function* rows(wave: 'cos' | 'sin'): Generator<Uint8Array> {
    yield* rowsOf({ ...rotary, positions: long?.after ?? rotary.positions }, wave);
    if (long) yield* rowsOf({ ...rotary, rescale: long.rescale }, wave);
  }
  const earlier = graph.initializers.filter(({ name }) => /^cos(\.\d+)?$/.test(name)).length;
  return (['cos', 'sin'] as const).map((wave) =>
    graph.stored(earlier ? `${wave}.${earlier}` : wave, shape, () => rows(wave)),
  );
}

/** Frequencies and angles are rounded to float32, as in transformers. */
export function frequenciesOf({ size, theta, rescale }: Rotary): number[] {
  return Array.from({ length: size / 2 }, (_, pair) => {
    const frequency = fround(1 / fround(theta ** fround((2 * pair) / size)));
    return fround(rescale?.(frequency, pair) ?? frequency);
  });
}

function* rowsOf(rotary: Rotary, wave: 'cos' | 'sin'): Generator<Uint8Array> {
  const { positions, amplitude = 1 } = rotary;
  const frequencies = frequenciesOf(rotary);
  for (let first = 0; first < positions; first += POSITIONS_AT_ONCE) {
    const count = Math.min(POSITIONS_AT_ONCE, positions - first);
    const rows = new Float32Array(count * frequencies.length);
    for (let row = 0; row < count; row++) {
      frequencies.forEach((frequency, pair) => {
        const angle = fround((first + row) * frequency);
        rows[row * frequencies.length + pair] = amplitude * Math[wave](angle);
      });
    }
    yield bytesOf(rows);
  }
}
