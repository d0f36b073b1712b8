// The forms of a matrix for Intel's NPU, weight by weight. test/full/intel.test.ts has Intel's own tools.
import fs from 'node:fs';
import { afterAll, expect, test } from 'vitest';
import { composeModel } from '../src/main/models/compose.ts';
import { byChannel, channelCopiesFor, choiceFor } from '../src/main/models/lower/by-channel.ts';
import { needsOf } from '../src/main/models/lower/needs.ts';
import { Rewriting } from '../src/main/models/lower/rewriting.ts';
import { encodeModel } from '../src/main/models/serialization.ts';
import { channelsOf } from '../src/main/models/weights/by-channel.ts';
import { rowsOf } from '../src/main/models/weights/matrix-rows.ts';
import { tilesOf } from '../src/main/models/weights/tiler.ts';
import { TILED_TYPES } from '../src/main/models/weights/tiles.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import { bytesOf } from '../src/shared/tensor.ts';
import { loadInto, startWorker } from './support/device-stage.ts';
import { folderWith } from './support/folders.ts';
import { nodes, quantizedProduct, weight } from './support/graph-text.ts';
import { onnx, stockOutputs } from './support/graphs.ts';
import { startHost } from './support/host.ts';
import { difference } from './support/in-stages.ts';
import { sourceTensor } from './support/tiled-matrix.ts';

const { host, call, close } = await startHost();
const { blobs } = host.store;
const worker = await startWorker();
afterAll(() => Promise.all([close(), worker.retire()]));

test.each(TILED_TYPES)(
  'tiles of %s are read as the weights that they were made of',
  async (type) => {
    const [rows, columns] = [21, 768];
    const source = sourceTensor('w', type, [rows, columns]);
    const { hash } = await blobs.write(tilesOf([source], type));
    const read: number[] = [];
    for await (const some of rowsOf(blobs, { kind: 'tiles', hash, type, rows, columns }))
      read.push(...some);
    const asTensor = (values) => [tensorOf('w', 'float32', [rows, columns], [...values])];
    expect(difference(asTensor(read), asTensor(await source.floats()))).toBeLessThan(1e-6);
  },
);

test('each row gets its own scale, by half of which a weight moves at most', async () => {
  const rows = [
    [3, -3, 0.013, -1.51],
    [-1e-5, 2e-6, 0, 9e-6],
    [0, 0, 0, 0],
    [127, 0.5, -0.5, -126.5],
  ];
  const { hash } = await blobs.write([bytesOf(Float32Array.from(rows.flat()))]);
  const matrix = { kind: 'floats', hash, rows: 4, columns: 4 } as const;
  const made = await channelsOf(blobs, { ...matrix, isHalf: false, isByColumn: false });
  const levels = new Int8Array(fs.readFileSync(blobs.pathOf(made.file)));
  const scales = numbersOf({ name: '', dtype: 'float32', shape: [4], data: made.scales });
  rows.forEach((row, index) => {
    expect(scales[index]).toBeGreaterThan(0);
    expect(scales[index]).toBeLessThan((Math.max(...row.map(Math.abs)) / 127) * 1.002 + 1e-7);
    const errors = row.map((value, at) => Math.abs(levels[4 * index + at] - value / scales[index]));
    expect(Math.max(...errors)).toBeLessThan(0.501);
  });
});

/** Rewrites a graph from `x` to `y`. Its input is the identity, so its output is the matrix itself. */
async function rewritten(product, weights, { K, dtype = 'float32', isDecoder = true }) {
  const model = onnx({ x: [dtype, [K, K]] }, { y: [dtype, null] }, product, weights);
  const { name } = await call('add', { source: folderWith({ 'm.onnx': model }) });
  const { manifest } = await host.store.model(name);
  const stored = await composeModel(blobs, manifest, { start: 0, end: manifest.blocks.length });
  const work = new Rewriting(stored);
  const choice = choiceFor(needsOf({ ep: 'openvino', type: 'npu' }), isDecoder)!;
  await byChannel(work, blobs, choice);
  const stage = await loadInto(worker, blobs, { graphs: [await encodeModel(work.model)] });
  const ones = Array.from({ length: K * K }, (_, index) => Number(index % (K + 1) === 0));
  const x = tensorOf('x', dtype, [K, K], ones);
  const error = difference(await stage.run([x]), await stockOutputs(model, [x]));
  // A lender counts these against its disk limit before they are made.
  const copies = channelCopiesFor(stored, choice);
  expect(copies.map((copy) => fs.statSync(blobs.pathOf(copy.name)).size)).toEqual(
    copies.map(({ bytes }) => bytes),
  );
  return { error, rewrites: work.rewrites, copies: copies.length };
}

test.each([
  { K: 96, N: 128, bits: 4 },
  { K: 80, N: 7000, bits: 4, zeros: 'packed' },
  { K: 96, N: 128, bits: 4, zeros: 'floats' },
  { K: 96, N: 128, bits: 8, zeros: 'packed' },
  { K: 256, N: 128, bits: 2, zeros: 'packed' },
  { K: 96, N: 128, bits: 4, bias: true, dtype: 'float16' },
])(
  "an export's product with %o keeps the runtime's own weights, but for 8 bits",
  async (format) => {
    const { node, weights } = quantizedProduct('x', 'y', format);
    const { error, ...rest } = await rewritten([node], weights, format);
    expect(rest).toEqual({ rewrites: ['8 bits by channel'], copies: 1 });
    expect(error).toBeLessThan(1 / 254 + 1e-3);
  },
);

test('outside a decoder it becomes float16, and a float32 matrix stays as it is', async () => {
  const { node, weights } = quantizedProduct('a', 'y', { K: 96, N: 128 });
  const { error, ...rest } = await rewritten(
    [...nodes('a = MatMul x w'), node],
    [weight('w', 96, 96), ...weights],
    { K: 96, isDecoder: false },
  );
  expect(rest).toEqual({ rewrites: ['float16 matrices'], copies: 1 });
  expect(error).toBeLessThan(2e-3);
});

test.each([
  ['by columns', 'y = MatMul x w', [8, 1100]],
  ['as a tied table', 't = Transpose w\ny = MatMul x t', [1100, 8]],
  ['by rows', 'y = com.microsoft:FusedMatMul x w', [1100, 8]],
])("a decoder's float32 matrix that is stored %s becomes float16", async (how, text, shape) => {
  const product = nodes(text, how === 'by rows' ? { y: { transB: 1n } } : {});
  const { error, ...rest } = await rewritten(product, [weight('w', ...shape)], { K: 8 });
  expect(rest).toEqual({ rewrites: ['float16 matrices'], copies: 1 });
  expect(error).toBeLessThan(1e-3);
});
