// Resizing as Pillow and torchvision define it, since models are trained and published with theirs.
// libvips places its samples otherwise, which moves scores by more than rounding does.
import { at } from '../../../../shared/lists.ts';

export interface Size {
  readonly width: number;
  readonly height: number;
}

export interface Region extends Size {
  readonly left: number;
  readonly top: number;
}

/** Rows from the top, with a byte each for a pixel's red, green and blue. */
export interface Pixels extends Size {
  readonly rgb: Uint8Array;
}

const sinc = (x: number): number => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

/** Each filter's weight at a distance in pixels, and the distance at which it ends. */
const FILTERS = {
  nearest: { radius: 0.5, weight: () => 1 },
  box: { radius: 0.5, weight: () => 1 },
  bilinear: { radius: 1, weight: (x) => 1 - x },
  hamming: { radius: 1, weight: (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x)) },
  // Keys' cubic, with a = -0.5.
  bicubic: {
    radius: 2,
    weight: (x) => (x < 1 ? 1 + x * x * (1.5 * x - 2.5) : 2 + x * (x * (2.5 - 0.5 * x) - 4)),
  },
  lanczos: { radius: 3, weight: (x) => sinc(x) * sinc(x / 3) },
} satisfies Record<string, { radius: number; weight: (distance: number) => number }>;
export type Filter = keyof typeof FILTERS;

/** Weights are integers with this many bits after the point. A sum over bytes then fits 32 bits. */
const FRACTION_BITS = 22;
const HALF = 1 << (FRACTION_BITS - 1);

/** Along one axis: the source pixels that each new pixel is the weighted sum of. */
interface Taps {
  readonly firsts: Int32Array;
  /** Where each new pixel's weights begin. One more entry ends the last one's. */
  readonly starts: Int32Array;
  readonly weights: Int32Array;
}

/** For `count` new pixels from `offset` on, when `from` pixels become `to`. */
function tapsOf(from: number, to: number, offset: number, count: number, filter: Filter): Taps {
  const { radius, weight } = FILTERS[filter];
  const step = from / to;
  // When shrinking, the filter widens so that every source pixel counts.
  const stretch = filter === 'nearest' ? 1 : Math.max(step, 1);
  const [firsts, starts] = [new Int32Array(count), new Int32Array(count + 1)];
  const weights: number[] = [];
  for (let index = 0; index < count; index++) {
    const centre = (offset + index + 0.5) * step;
    const first = Math.max(0, Math.floor(centre - radius * stretch + 0.5));
    const end = Math.min(from, Math.floor(centre + radius * stretch + 0.5));
    const own: number[] = [];
    for (let tap = first; tap < end; tap++)
      own.push(weight(Math.abs(tap + 0.5 - centre) / stretch));
    const total = own.reduce((sum, value) => sum + value, 0);
    for (const value of own) weights.push(Math.round((value / total) * 2 ** FRACTION_BITS));
    firsts[index] = first;
    starts[index + 1] = weights.length;
  }
  return { firsts, starts, weights: Int32Array.from(weights) };
}

/** Resamples each of `rows` rows, and writes it as a column. Doing that twice resizes both axes. */
function resampleAndTurn(rgb: Uint8Array, rows: number, taps: Taps): Uint8Array {
  const { firsts, starts, weights } = taps;
  const [rowBytes, count] = [rgb.length / rows, firsts.length];
  const turned = new Uint8ClampedArray(count * rows * 3);
  for (let row = 0; row < rows; row++) {
    for (let index = 0, to = row * 3; index < count; index++, to += rows * 3) {
      let red = HALF;
      let green = HALF;
      let blue = HALF;
      let from = row * rowBytes + (firsts[index] ?? 0) * 3;
      for (let tap = starts[index] ?? 0, end = starts[index + 1] ?? 0; tap < end; tap++) {
        const weight = weights[tap] ?? 0;
        red = (red + Math.imul(rgb[from++] ?? 0, weight)) | 0;
        green = (green + Math.imul(rgb[from++] ?? 0, weight)) | 0;
        blue = (blue + Math.imul(rgb[from++] ?? 0, weight)) | 0;
      }
      turned[to] = red >> FRACTION_BITS;
      turned[to + 1] = green >> FRACTION_BITS;
      turned[to + 2] = blue >> FRACTION_BITS;
    }
  }
  return new Uint8Array(turned.buffer);
}

/** Resizes a picture to `size`. Of the result, only `kept` is computed. */
export function resample(
  source: Pixels,
  size: Size,
  filter: Filter,
  kept: Region = { left: 0, top: 0, width: size.width, height: size.height },
): Pixels {
  const { width, height } = kept;
  const across = tapsOf(source.width, size.width, kept.left, width, filter);
  const down = tapsOf(source.height, size.height, kept.top, height, filter);
  // Only these rows count for what is kept.
  const top = at(down.firsts, 0);
  const bottom =
    at(down.firsts, height - 1) + at(down.starts, height) - at(down.starts, height - 1);
  const rows = source.rgb.subarray(top * source.width * 3, bottom * source.width * 3);
  const columns = resampleAndTurn(rows, bottom - top, across);
  const firsts = down.firsts.map((first) => first - top);
  return { width, height, rgb: resampleAndTurn(columns, width, { ...down, firsts }) };
}
