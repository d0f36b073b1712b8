import { bytesOf, DTYPES, type Dtype, type Tensor } from './tensor.ts';

export function floatFromHalf(bits: number): number {
  const sign = bits & 0x8000 ? -1 : 1;
  const exponent = (bits >> 10) & 0x1f;
  const fraction = bits & 0x3ff;
  if (exponent === 0x1f) return fraction === 0 ? sign * Infinity : NaN;
  if (exponent === 0) return sign * fraction * 2 ** -24;
  return sign * (1024 + fraction) * 2 ** (exponent - 25);
}

/** The nearest float16, ties to even. */
export function halfFromFloat(value: number): number {
  if (Number.isNaN(value)) return 0x7e00;
  const sign = value < 0 || Object.is(value, -0) ? 0x8000 : 0;
  const magnitude = Math.abs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  const exponent = Math.max(Math.floor(Math.log2(magnitude)), -14);
  const steps = magnitude / 2 ** (exponent - 10);
  const nearest = Math.round(steps);
  const rounded = nearest - steps === 0.5 && nearest % 2 === 1 ? nearest - 1 : nearest;
  return sign | (((exponent + 14) << 10) + rounded);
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
