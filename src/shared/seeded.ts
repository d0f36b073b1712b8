import { tensorOf } from './tensor-values.ts';
import { elementCount, type Dtype, type Tensor } from './tensor.ts';

/** Evenly spread values from `least` up to `most`, the same for the same name and shape. */
export function seededTensor(
  name: string,
  dtype: Dtype,
  shape: readonly number[],
  least: number,
  most: number,
): Tensor {
  let state = Array.from(`${name}${shape.join()}`).reduce(
    (hash, letter) => Math.imul(hash, 31) + letter.charCodeAt(0),
    1,
  );
  const values = Float64Array.from({ length: elementCount(shape) }, () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    const value = least + ((most - least) * state) / 2 ** 32;
    return dtype.startsWith('float') ? value : Math.floor(value);
  });
  return tensorOf(name, dtype, shape, values);
}
