import { tensorOf } from './tensor-values.ts';
import { elementCount, type Dtype, type Tensor } from './tensor.ts';

/** Gives evenly spread numbers from 0 up to 1, the same for the same seed. */
export function seededRandom(seed: string): () => number {
  let state = Array.from(seed).reduce(
    (hash, letter) => Math.imul(hash, 31) + letter.charCodeAt(0),
    1,
  );
  return () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

/** Evenly spread values from `least` up to `most`, the same for the same name and shape. */
export function seededTensor(
  name: string,
  dtype: Dtype,
  shape: readonly number[],
  least: number,
  most: number,
): Tensor {
  const random = seededRandom(`${name}${shape.join()}`);
  const values = Float64Array.from({ length: elementCount(shape) }, () => {
    const value = least + (most - least) * random();
    return dtype.startsWith('float') ? value : Math.floor(value);
  });
  return tensorOf(name, dtype, shape, values);
}
