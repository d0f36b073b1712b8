import { floatFromHalf, halfFromFloat, valuesOf } from '../../shared/tensor-values.ts';
import { DTYPES, elementCount, type Dtype, type Tensor } from '../../shared/tensor.ts';

/** The values that are turned into text at a time. */
const CSV_PIECE_VALUES = 2 ** 16;

/** A whole number with all its digits, and any other with the fewest that read back as the same value. */
export function formatValue(dtype: Dtype, value: number | bigint): string {
  if (typeof value === 'bigint') return String(value);
  if (Object.is(value, -0)) return '-0';
  if (Number.isInteger(value) && Math.abs(value) < 1e21) return String(BigInt(value));
  if (dtype === 'float64' || !Number.isFinite(value)) return String(value);
  for (let digits = 1; ; digits++) {
    const short: number = Number(value.toPrecision(digits));
    const stored = dtype === 'float16' ? floatFromHalf(halfFromFloat(short)) : Math.fround(short);
    if (stored === value) return String(short);
  }
}

/** The text of up to `count` values from `start` on, a list for each row that they touch. */
export function rowsOf({ dtype, shape, data }: Tensor, start: number, count: number): string[][] {
  const { bytes } = DTYPES[dtype];
  const values = valuesOf({ dtype, data: data.subarray(start * bytes, (start + count) * bytes) });
  const width = shape.at(-1) ?? 1;
  const rows: string[][] = [];
  values.forEach((value: number | bigint, index: number) => {
    if (index === 0 || (start + index) % width === 0) rows.push([]);
    rows.at(-1)?.push(formatValue(dtype, value));
  });
  return rows;
}

/** Where the value with this index stands, as `[0, 2, 7]`. */
export function positionOf(shape: readonly number[], index: number): string {
  const position = shape.map(
    (size, axis) => Math.floor(index / elementCount(shape.slice(axis + 1))) % size,
  );
  return `[${position.join(', ')}]`;
}

/** The pieces of a CSV file, with a line for each row. A single row becomes a column, which spreadsheets can hold. */
export function* csvOf(tensor: Tensor): Generator<string> {
  const count = elementCount(tensor.shape);
  const width = tensor.shape.at(-1) === count ? 1 : (tensor.shape.at(-1) ?? 1);
  for (let start = 0; start < count; start += CSV_PIECE_VALUES) {
    const texts = rowsOf(tensor, start, CSV_PIECE_VALUES).flat();
    yield texts.map((text, index) => text + ((start + index + 1) % width ? ',' : '\r\n')).join('');
  }
}
