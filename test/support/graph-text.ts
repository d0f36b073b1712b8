// Short ways to write a graph's nodes and constants.
import { inlineTensor, type Attributes } from '../../src/main/models/nodes.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { makeNode, randomTensor } from './graphs.ts';

export const weight = (name: string, ...shape: number[]) =>
  inlineTensor(
    randomTensor(
      name,
      shape,
      [...name].reduce((sum, letter) => sum * 7 + letter.charCodeAt(0), 0) % 9973,
    ),
  );
export const longs = (name: string, values: number | number[]) =>
  inlineTensor(
    tensorOf(name, 'int64', Array.isArray(values) ? [values.length] : [], [values].flat()),
  );
export const scalar = (name: string, value: number) =>
  inlineTensor(tensorOf(name, 'float32', [], [value]));

/** Nodes from lines such as `sum = Add a b`. */
export function nodes(text: string, attributes: Record<string, Attributes> = {}) {
  return text
    .trim()
    .split('\n')
    .map((line) => {
      const [output, , operator, ...inputs] = line.trim().split(' ');
      return makeNode(operator, inputs, [output], attributes[output]);
    });
}

/** A `MatMulNBits` with seeded weights. Its zero points are `packed`, `float` or left out. */
export function quantizedProduct(
  input: string,
  output: string,
  { K, N, bits = 4, block_size = 32, zeros = '', bias = false, dtype = 'float32' as const },
) {
  const groups = Math.ceil(K / block_size);
  const seeded = (name, type, shape, least, most) =>
    inlineTensor(seededTensor(`${output}.${name}`, type, shape, least, most));
  const pieces = [
    seeded('levels', 'uint8', [N, groups, (block_size * bits) / 8], 0, 256),
    seeded('scales', dtype, [N, groups], -(0.5 ** bits), 0.5 ** bits),
    zeros === 'packed'
      ? seeded('zeros', 'uint8', [N, Math.ceil((groups * bits) / 8)], 0, 256)
      : zeros && seeded('zeros', dtype, [N, groups], 0, 2 ** bits - 1),
    '',
    bias ? seeded('bias', dtype, [N], -4, 4) : '',
  ];
  const sizes = Object.entries({ K, N, bits, block_size }).map(([key, n]) => [key, BigInt(n)]);
  const inputs = [input, ...pieces.map((piece) => (piece ? piece.name : ''))];
  return {
    node: makeNode('com.microsoft:MatMulNBits', inputs, [output], Object.fromEntries(sizes)),
    weights: pieces.filter(Boolean),
  };
}
