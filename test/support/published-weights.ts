// Stores tiny weights as publishers do: in FP8 or MXFP4, and with experts fused or one by one.
import { seededRandom, type Weights } from './tiny-checkpoint.ts';

/** The value of each FP8 (E4M3) byte below 127, in rising order. */
const FP8 = Array.from({ length: 127 }, (_, byte) =>
  byte < 8 ? byte / 512 : (1 + (byte % 8) / 8) * 2 ** (Math.floor(byte / 8) - 7),
);

/**
 * Rounds the matrices whose names match, with a scale for each block. Their `values` become what the
 * bytes mean. A block without a size spans the matrix, and one of neither size has a bare number.
 */
export function toFp8(
  weights: Weights,
  names: RegExp,
  suffix: string,
  block: { rows?: number; columns?: number },
) {
  const random = seededRandom(3);
  for (const [name, { shape, values }] of Object.entries(weights)) {
    if (!names.test(name)) continue;
    const [height, width] = shape.slice(-2);
    const { rows = height, columns = width } = block;
    const [down, across] = [Math.ceil(height / rows), Math.ceil(width / columns)];
    const length = (values.length / (height * width)) * down * across;
    const scales = Float32Array.from({ length }, () => (1 + 3 * random()) / 448);
    const bytes = Uint8Array.from(values, (value, index) => {
      const row = Math.floor(index / width);
      const line = Math.floor(row / height) * down + Math.floor((row % height) / rows);
      const scale = scales[line * across + Math.floor((index % width) / columns)];
      const byte = FP8.findLastIndex((size) => size * scale <= Math.abs(value));
      values[index] = Math.sign(value) * FP8[byte] * scale;
      return value < 0 ? 128 + byte : byte;
    });
    weights[name].raw = { dtype: 'F8_E4M3', bytes };
    const isBare = !block.rows && !block.columns;
    const grid = isBare ? [] : [...shape.slice(0, -2), down, across];
    weights[name + suffix] = { shape: grid, values: scales };
  }
}

/** Replaces gpt-oss's experts by random MXFP4 ones, whose rows are the columns of the floats. */
export function toMxfp4(weights: Weights) {
  const random = seededRandom(5);
  const bytesOf = (shape: number[], least: number, count: number) => {
    const length = shape.reduce((a, b) => a * b);
    const bytes = Uint8Array.from({ length }, () => least + Math.floor(random() * count));
    return { shape, values: new Float32Array(), raw: { dtype: 'U8', bytes } };
  };
  for (const [name, { shape }] of Object.entries(weights)) {
    if (!/\.experts\.\w+_proj$/.test(name)) continue;
    const grid = [shape[0], shape[2], shape[1] / 32];
    delete weights[name];
    weights[`${name}_blocks`] = bytesOf([...grid, 16], 0, 256);
    weights[`${name}_scales`] = bytesOf(grid, name.includes('down') ? 119 : 122, 3);
  }
}

/** Takes fused stacks apart into a gate, an up and a down for each expert. */
export function separateExperts(weights: Weights) {
  for (const [name, { shape, values }] of Object.entries(weights)) {
    const [, experts, projection] = /^(.*\.experts)\.(gate_up|down)_proj$/.exec(name) ?? [];
    if (!experts) continue;
    delete weights[name];
    const parts = projection.split('_');
    const [rows, columns] = [shape[1] / parts.length, shape[2]];
    for (let index = 0; index < shape[0] * parts.length; index++) {
      const own = `${Math.floor(index / parts.length)}.${parts[index % parts.length]}_proj.weight`;
      weights[`${experts}.${own}`] = {
        shape: [rows, columns],
        values: values.slice(index * rows * columns, (index + 1) * rows * columns),
      };
    }
  }
}
