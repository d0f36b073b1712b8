// Short ways to write a graph's nodes and constants.
import { inlineTensor, type Attributes } from '../../src/main/models/nodes.ts';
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
