import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { expect, test } from 'vitest';
import { estimateBytes, estimateCharge } from '../src/main/machine/estimate.ts';
import { readCatalogue } from '../src/main/models/catalogue.ts';
import type { LanguageManifest } from '../src/main/models/manifest.ts';
import { footprintOf } from '../src/main/models/sources/footprint.ts';
import { MIB } from '../src/shared/sizes.ts';
import { externalTensor, makeNode, onnx, randomTensor } from './support/graphs.ts';

const TABLE = { hash: 'table', bytes: 4 * 64 * 32 };

function footprintWith(...nodes: ReturnType<typeof makeNode>[]) {
  const weight = externalTensor(randomTensor('w', [64, 32]), TABLE.hash);
  const model = fromBinary(
    ModelProtoSchema,
    onnx({ x: ['float32', [1, 64]] }, {}, nodes, [weight]),
  );
  return footprintOf(model, [TABLE]);
}

const lookUp = makeNode('Gather', ['w', 'x'], ['row']);
const multiply = (output: string) => makeNode('MatMul', ['x', 'w'], [output]);

test('a weight is mapped if it is looked up, and copied once for each multiplication', () => {
  expect(footprintWith(lookUp)).toMatchObject({ mapped: [0], packed_bytes: 0, loading_bytes: 0 });
  expect(footprintWith(multiply('a'), multiply('b'))).toMatchObject({
    mapped: [],
    packed_bytes: 2 * TABLE.bytes,
    loading_bytes: TABLE.bytes,
  });
  expect(footprintWith(lookUp, multiply('a'))).toMatchObject({
    mapped: [0],
    packed_bytes: TABLE.bytes,
  });
});

/** The catalogue's outline of a model has no graphs, and so no footprints. */
const outline = readCatalogue().find(({ source }) => source.includes('SmolLM2-360M'))!.model
  .manifest as LanguageManifest;
const whole = { start: 0, end: outline.blocks.length, context: 1024, slots: 4 };

test('a model without footprints is still given what its worker was measured to need', () => {
  // The peak of the benchmark's int8 model of this shape.
  const measuredBytes = 968 * MIB;
  expect(estimateBytes(outline, whole)).toBeGreaterThan(measuredBytes);
  expect(estimateBytes(outline, whole)).toBeLessThan(1.3 * measuredBytes + 64 * MIB);
});

test('loading counts only for what it needs beyond a run', () => {
  const blocks = outline.blocks.map((block) => ({
    ...block,
    footprint: { ...footprintWith(), loading_bytes: 900 * MIB },
  }));
  const [few, more, many] = [1, 2, 16].map(
    (slots) => estimateCharge({ ...outline, blocks }, { ...whole, slots }).items,
  );
  expect(few.compile_bytes).toBeGreaterThan(0);
  expect(few.compile_bytes - more.compile_bytes).toBeCloseTo(few.cache_bytes, -6);
  expect(many.compile_bytes).toBe(0);
});

test("a peer's footprints can't make weights count for less than they are stored in", () => {
  const blocks = outline.blocks.map((block) => ({
    ...block,
    footprint: { ...footprintWith(), mapped: [] },
  }));
  expect(estimateCharge({ ...outline, blocks }, whole).items.weights_bytes).toBeGreaterThan(400e6);
});
