// How far the gate lets a device be off. The manifests have only the fields that this depends on.
import { expect, test } from 'vitest';
import { deviationOf, toleranceOf } from '../src/main/stages/gate.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';

const limitOf = (manifest: object, ep: string) =>
  toleranceOf(manifest as never, { start: 0, end: 1, context: 64, slots: 1 }, { ep } as never);

const QUANTISED = { footprint: { for_kernels: true, mapped: [] } };
const EXPERTS = { experts: { bytes: 1, count: 2, chosen: 1 } };

test.for([
  ['float32', 'webgpu', 0.01, {}],
  ['float32', 'dml', 0.05, {}],
  ['float16', 'webgpu', 0.05, { state: [{ dtype: 'float16' }] }],
  ['a pipeline', 'webgpu', 0.05, { pipeline: {} }],
  ['quantised', 'webgpu', 0.05, QUANTISED],
  ['float32 with experts', 'webgpu', 0.05, EXPERTS],
  ['quantised with experts', 'webgpu', 0.15, { ...QUANTISED, ...EXPERTS }],
] as const)('a decoder that is %s, on %s, may be off by %s', ([, ep, limit, fields]) => {
  const block = { weights: [], state: [{ dtype: 'float32' }], ...fields };
  expect(limitOf({ kind: 'language', in_place: true, blocks: [block] }, ep)).toBe(limit);
});

test('however far a quantised copy was from its original, an NPU that gives zeros is refused', () => {
  const limitAfter = (error: number) =>
    limitOf({ kind: 'graph', blocks: [], qdq: { largest_error: error } }, 'qnn');
  const output = (...values: number[]) => [tensorOf('y', 'float32', [2], values)];
  expect(limitAfter(0.2)).toBe(0.2);
  expect(deviationOf(output(0, 0), output(3, -1)).error).toBeGreaterThan(limitAfter(1.3));
});
