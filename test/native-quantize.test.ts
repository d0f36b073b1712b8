// native/quantize.c against plain statements of what it computes, in doubles.
import { describe, expect, test } from 'vitest';
import { sha256 } from '../src/main/models/blobs.ts';
import { onAllCores, TENSORS_AT_ONCE } from '../src/main/models/weights/cores.ts';
import {
  convertRows,
  libraryCaller,
  measureRows,
  roundRows,
  webAssemblyCaller,
} from '../src/main/models/weights/native.ts';
import { ROUNDED_TYPES, type RoundedType } from '../src/main/models/weights/quantize.ts';
import type { Rows } from '../src/main/models/weights/source-tensor.ts';
import { sum } from '../src/shared/lists.ts';
import { bytesOf } from '../src/shared/tensor.ts';

/** Bell-shaped about zero, from arithmetic that is the same everywhere. */
function randomFloats(length: number, seed = 1) {
  const next = () => (seed = (seed * 48271) % 2147483647) / 2147483647 - 0.5;
  return Float32Array.from({ length }, () => next() + next() + next() + next());
}
const factorsOf = (length: number, seed: number) =>
  randomFloats(length, seed).map((value) => 0.5 + 4 * value * value);
const rowsOf = (values: Float32Array, width = values.length): Rows => ({
  type: 'F32',
  count: values.length / width,
  width,
  bytes: bytesOf(values),
});
const measuresOf = (width: number) => ({
  shares: new Float32Array(width),
  sums: new Float32Array(width),
  peaks: new Float32Array(width),
});
const clamp = (value: number, least: number, most: number) =>
  Math.min(Math.max(value, least), most);

function halfOf(bits: number, fractionBits: number) {
  const top = 2 ** (15 - fractionBits) - 1;
  const [exponent, fraction] = [(bits >> fractionBits) & top, (bits / 2 ** fractionBits) % 1];
  const sign = bits >> 15 ? -1 : 1;
  if (exponent === top) return fraction ? NaN : sign * Infinity;
  return sign * (fraction + Math.min(exponent, 1)) * 2 ** (Math.max(exponent, 1) - (top >> 1));
}

function gridForBytes(weights: number[]) {
  const extreme = weights.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a));
  return { scale: extreme / -128, zero: 128 };
}

function gridForNibbles(weights: number[], importance: Float32Array) {
  const [least, most] = [Math.min(0, ...weights), Math.max(0, ...weights)];
  const candidates = [15, 15.5, 16, 16.5].map((levels) => {
    const step = (most - least) / levels;
    const zero = clamp(Math.round(7.5 - (most + least) / 2 / step), 0, 15);
    const steps = weights.map((weight) => clamp(Math.round(weight / step), -zero, 15 - zero));
    const total = (term: (at: number) => number) =>
      sum(weights.map((_, at) => importance[at] * term(at)));
    const scale = total((at) => steps[at] * weights[at]) / total((at) => steps[at] ** 2);
    return { scale, zero, error: total((at) => (weights[at] - scale * steps[at]) ** 2) };
  });
  return candidates.reduce((a, b) => (b.error < a.error ? b : a));
}

const FORMATS = [
  { bits: 4, groupSize: 32 },
  { bits: 4, groupSize: 64 },
  { bits: 4, groupSize: 128 },
  { bits: 4, groupSize: 256 },
  { bits: 8, groupSize: 32 },
  { bits: 8, groupSize: 128 },
] as const;

const callers = Object.entries({ library: libraryCaller(), WebAssembly: webAssemblyCaller() });

describe.each(callers.filter(([, call]) => call))('as %s', (_, call) => {
  test.each([
    ['F16', 10],
    ['BF16', 7],
  ] as const)('every %s number is widened exactly', async (type, fractionBits) => {
    const halves = Uint16Array.from({ length: 2 ** 16 }, (_, bits) => bits);
    const rows = { type, count: 64, width: 1024, bytes: bytesOf(halves) };
    const floats = new Float32Array((await convertRows(rows, {}, call)).data.buffer);
    expect(halves.filter((bits) => !Object.is(floats[bits], halfOf(bits, fractionBits)))).toEqual(
      new Uint16Array(),
    );
  });

  test.each([1, 7, 8, 269])('rows of %i are balanced', async (width) => {
    const weights = randomFloats(5 * width);
    const [columnFactors, rowFactors] = [factorsOf(width, 2), factorsOf(5, 3)];
    const { data } = await convertRows(rowsOf(weights, width), { columnFactors, rowFactors }, call);
    const floats = new Float32Array(data.buffer);
    expect(floats).toHaveLength(weights.length);
    for (const [at, weight] of weights.entries()) {
      const wanted = (weight * columnFactors[at % width]) / rowFactors[Math.floor(at / width)];
      expect(floats[at] / wanted).toBeCloseTo(1, 5);
    }
  });

  test.each([3, 77])('columns of rows of %i are measured, in any pieces', async (width) => {
    const weights = randomFloats(9 * width).fill(0, width, 2 * width);
    const [whole, pieces] = [measuresOf(width), measuresOf(width)];
    await measureRows(rowsOf(weights, width), whole, call);
    for (const piece of [weights.subarray(0, 4 * width), weights.subarray(4 * width)])
      await measureRows(rowsOf(piece, width), pieces, call);
    expect(pieces).toEqual(whole);
    const rows = Array.from({ length: 9 }, (_, row) =>
      Array.from(weights.subarray(row * width, (row + 1) * width), (weight) => weight ** 2),
    );
    for (let column = 0; column < width; column++) {
      const squares = rows.map((row) => row[column]);
      const shares = rows.map((row) => row[column] / sum(row) || 0);
      expect(whole.shares[column] / sum(shares)).toBeCloseTo(1, 5);
      expect(whole.sums[column] / sum(squares)).toBeCloseTo(1, 5);
      expect(whole.peaks[column] / Math.max(...squares)).toBeCloseTo(1, 5);
    }
  });

  test.each(FORMATS)('groups of $groupSize get the best $bits-bit grid', async (format) => {
    const { bits, groupSize } = format;
    // Rows end in a part of a group, and differ in size and centre. Some have only one sign.
    const [count, width] = [7, 2.5 * groupSize];
    const weights = randomFloats(count * width).map((value, at) => {
      const row = Math.floor(at / width) - 3;
      return (value + row) * 1e9 ** row;
    });
    const importance = factorsOf(width, 2);
    const { data, scales, zeroPoints } = await convertRows(
      rowsOf(weights, width),
      { format, importance },
      call,
    );
    const nibble = (bytes: Uint8Array, at: number) => (bytes[at >> 1] >> (4 * (at % 2))) & 15;
    expect(scales).toHaveLength(3 * count);
    for (const [index, scale] of scales.entries()) {
      const [row, column] = [Math.floor(index / 3), (index % 3) * groupSize];
      const group = [...weights.subarray(row * width, (row + 1) * width)].splice(column, groupSize);
      const grid =
        bits === 8 ? gridForBytes(group) : gridForNibbles(group, importance.subarray(column));
      expect(scale / grid.scale).toBeCloseTo(1, 5);
      if (bits === 4) expect(nibble(zeroPoints, 4 * row + (index % 3))).toBe(grid.zero);
      const misses = Array.from({ length: groupSize }, (_, at) => {
        const place = index * groupSize + at;
        const wanted = clamp((group[at] ?? 0) / scale + grid.zero, 0, 2 ** bits - 1);
        return Math.abs((bits === 8 ? data[place] : nibble(data, place)) - wanted);
      });
      expect(Math.max(...misses)).toBeLessThan(0.5001);
    }
  });

  test.each([4, 8] as const)('with %i bits, any finite weights get finite scales', async (bits) => {
    const sizes = [0, 1e-44, 1e-35, 1e-25, 3.4e38];
    const weights = randomFloats(32 * 5).map((value, at) => Math.sign(value) * sizes[at >> 5]);
    const format = { bits, groupSize: 32 };
    const { scales, isFinite } = await convertRows(rowsOf(weights), { format }, call);
    expect(isFinite).toBe(true);
    expect(Array.from(scales, (scale) => scale !== 0)).toEqual([false, false, false, true, true]);
    expect(scales.every(Number.isFinite)).toBe(true);
  });

  describe.each(Object.keys(ROUNDED_TYPES) as RoundedType[])('%s', (type) => {
    const { bits, groupSize } = ROUNDED_TYPES[type];

    test('has the best grid that a float16 scale allows, and the nearest levels on it', async () => {
      const weights = randomFloats(7 * groupSize).map((value, at) => {
        const row = Math.floor(at / groupSize) - 3;
        return (value + row) * 20 ** row;
      });
      const importance = factorsOf(groupSize, 2);
      const { bytes } = (await roundRows(rowsOf(weights, groupSize), type, { importance }, call))!;
      for (let row = 0, size = bytes.length / 7; row < 7; row++) {
        const block = bytes.subarray(row * size, (row + 1) * size);
        const group = [...weights.subarray(row * groupSize, (row + 1) * groupSize)];
        const grid =
          bits === 4
            ? gridForNibbles(group, importance)
            : { scale: 4 * gridForBytes(group).scale, zero: 32 };
        const scale = halfOf(block[0] + 256 * block[1], 10);
        const halfStep = Math.max(Math.abs(grid.scale) * 2 ** -11, 2 ** -25);
        expect(Math.abs(scale - grid.scale)).toBeLessThan(1.02 * halfStep);
        if (bits === 4) expect(block[2]).toBe(grid.zero);
        for (const [at, level] of block.subarray(-groupSize).entries()) {
          const wanted = clamp(group[at] / scale + grid.zero, 0, 2 ** bits - 1);
          expect(Math.abs(level - wanted)).toBeLessThan(0.5001);
        }
      }
    });

    test.each([NaN, -Infinity, 1e7])('refuses a weight of %d', async (value) => {
      const rows = rowsOf(randomFloats(256).with(200, value));
      expect(await roundRows(rows, type, {}, call)).toBeUndefined();
    });
  });

  test.each([NaN, Infinity, -Infinity])('%d is noticed wherever it is', async (value) => {
    for (const format of FORMATS) {
      for (const at of [0, 45, 191]) {
        const rows = rowsOf(randomFloats(192).with(at, value), 96);
        expect((await convertRows(rows, { format }, call)).isFinite).toBe(false);
      }
    }
  });

  // If this changes, importing a checkpoint gives it another id. Then raise RESULTS_VERSION.
  test('the bytes are the same on every PC', async () => {
    const rows = rowsOf(randomFloats(64 * 608), 608);
    const measures = measuresOf(608);
    await measureRows(rows, measures, call);
    const outputs: Uint8Array[] = Object.values(measures).map(bytesOf);
    const [columnFactors, importance] = [factorsOf(608, 2), factorsOf(608, 3)];
    for (const format of [undefined, ...FORMATS]) {
      const conversion = { format, columnFactors, importance, rowFactors: factorsOf(64, 4) };
      const { data, scales, zeroPoints } = await convertRows(rows, conversion, call);
      outputs.push(data, bytesOf(scales), zeroPoints);
    }
    expect(sha256(Buffer.concat(outputs))).toBe(
      '66be07730518b71db05d58758ab1f9fff1bba5f46357280d8dcfd4b0084e4d65',
    );
  });
});

test('tensors are converted side by side, and keep their order', async () => {
  const items = Array.from({ length: 3 * TENSORS_AT_ONCE }, (_, index) => index);
  let [running, most] = [0, 0];
  const results = await onAllCores(items, async (item) => {
    most = Math.max(most, ++running);
    await new Promise((resolve) => setTimeout(resolve, item % 3));
    running--;
    return item;
  });
  expect([results, most]).toEqual([items, TENSORS_AT_ONCE]);
});

test('a failure begins no further tensor, and waits for those that are under way', async () => {
  let ended = 0;
  const all = onAllCores([...Array(3 * TENSORS_AT_ONCE).keys()], async (item) => {
    if (item === 0) throw new Error('first');
    await new Promise((resolve) => setTimeout(resolve, 1));
    ended++;
  });
  await expect(all).rejects.toThrow('first');
  expect(ended).toBe(TENSORS_AT_ONCE - 1);
});
