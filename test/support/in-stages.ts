import { expect } from 'vitest';
import { numbersOf } from '../../src/shared/tensor-values.ts';
import type { Tensor } from '../../src/shared/tensor.ts';
import { stockOutputs } from './graphs.ts';
import { openHost } from './host.ts';

/** The largest difference, as a share of the largest value. A cut can undo a fusion, and so round differently. */
export function difference(actual: readonly Tensor[], expected: readonly Tensor[]) {
  const described = (tensors: readonly Tensor[]) =>
    tensors.map(({ name, dtype, shape }) => ({ name, dtype, shape }));
  expect(described(actual)).toEqual(described(expected));
  const [got, wanted] = [actual.flatMap(numbersOf), expected.flatMap(numbersOf)];
  const largest = (values: number[]) =>
    values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  return largest(got.map((value, index) => value - wanted[index])) / (largest(wanted) || 1);
}

export async function expectSameInStages(file: string, inputs: Tensor[]) {
  const expected = await stockOutputs(file, inputs);
  const { call } = await openHost();
  const { name } = await call('add', { source: file });
  for (const count of [1, 2, 3]) {
    await call('config_set', { key: 'stages', value: count });
    const { outputs, stages } = await call('run', { model: name, inputs });
    expect(new Set(stages.map(({ pid }) => pid)).size).toBe(count);
    expect(difference(outputs, expected)).toBeLessThan(1e-5);
  }
}
