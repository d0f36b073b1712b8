import { bytesOf, DTYPES, type Dtype, type Tensor } from './tensor.ts';

export function floatFromHalf(bits: number): number {
  const sign = bits & 0x8000 ? -1 : 1;
  const exponent = (bits >> 10) & 0x1f;
  const fraction = bits & 0x3ff;
  if (exponent === 0x1f) return fraction === 0 ? sign * Infinity : NaN;
  if (exponent === 0) return sign * fraction * 2 ** -24;
  return sign * (1024 + fraction) * 2 ** (exponent - 25);
}

const double = new DataView(new ArrayBuffer(8));
/** For each exponent of float16, from -14 on: how many of its steps make 1. */
const STEPS_IN_ONE = Float64Array.from({ length: 30 }, (_, index) => 2 ** (24 - index));

/** The nearest float16, ties to even. */
export function halfFromFloat(value: number): number {
  if (Number.isNaN(value)) return 0x7e00;
  double.setFloat64(0, value);
  const top = double.getUint16(0);
  const sign = top & 0x8000;
  const magnitude = Math.abs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  const index = Math.max(((top >> 4) & 0x7ff) - 1023 + 14, 0);
  // A double of this size has no fraction, so the sum is rounded, ties to even.
  const steps = magnitude * (STEPS_IN_ONE[index] ?? 0) + 2 ** 52 - 2 ** 52;
  return sign | ((index << 10) + steps);
}

let halfTable: Float32Array | undefined;

export function floatsFromHalves(halves: Uint16Array): Float32Array {
  halfTable ??= Float32Array.from({ length: 65536 }, (_, bits) => floatFromHalf(bits));
  const floats = new Float32Array(halves.length);
  for (let index = 0; index < halves.length; index++) {
    floats[index] = halfTable[halves[index] ?? 0] ?? 0;
  }
  return floats;
}

/** The same as `halfFromFloat` for each. Those that become normal numbers take a quicker way, by their bits. */
export function halvesFromFloats(floats: Float32Array): Uint16Array {
  const bits = new Int32Array(floats.buffer, floats.byteOffset, floats.length);
  const halves = new Uint16Array(floats.length);
  for (let index = 0; index < bits.length; index++) {
    const word = bits[index] ?? 0;
    const magnitude = word & 0x7fffffff;
    // The exponent's bias changes by 112, and 13 bits of the fraction are rounded away.
    halves[index] =
      magnitude >= 113 << 23 && magnitude < 142 << 23
        ? ((word >> 16) & 0x8000) | ((magnitude - (112 << 23) + 0xfff + ((word >> 13) & 1)) >> 13)
        : halfFromFloat(floats[index] ?? 0);
  }
  return halves;
}

/** A tensor of float16 or float32, in the other of those types if that is `dtype`. */
export function asFloats(tensor: Tensor, dtype: Dtype): Tensor {
  if (tensor.dtype === dtype) return tensor;
  const floats = valuesOf(tensor) as Float32Array;
  const data = bytesOf(dtype === 'float16' ? halvesFromFloats(floats) : floats);
  return { ...tensor, dtype, data };
}

type Elements = InstanceType<(typeof DTYPES)[Dtype]['array']>;

/** The elements as a typed array, over the same bytes where it can be. float16 is widened. */
export function valuesOf({ dtype, data }: Pick<Tensor, 'dtype' | 'data'>): Elements {
  const { array, bytes } = DTYPES[dtype];
  const aligned = data.byteOffset % bytes === 0 ? data : new Uint8Array(data);
  const values = new array(aligned.buffer as ArrayBuffer, aligned.byteOffset, data.length / bytes);
  return dtype === 'float16' ? (floatsFromHalves(values as Uint16Array) as Elements) : values;
}

export function numbersOf(tensor: Tensor): number[] {
  return Array.from<number | bigint, number>(valuesOf(tensor), Number);
}

export function tensorOf(
  name: string,
  dtype: Dtype,
  shape: readonly number[],
  values: ArrayLike<number | bigint>,
): Tensor {
  const elements = new DTYPES[dtype].array(values.length);
  const isBig = dtype === 'int64' || dtype === 'uint64';
  for (let index = 0; index < values.length; index++) {
    const value = values[index] ?? 0;
    if (isBig) elements[index] = BigInt(value);
    else elements[index] = dtype === 'float16' ? halfFromFloat(Number(value)) : Number(value);
  }
  return { name, dtype, shape, data: bytesOf(elements) };
}
