// The formats in tiles: what their bytes mean, and that each way to run them computes with just that.
import fs from 'node:fs';
import { afterAll, describe, expect, test } from 'vitest';
import { Blobs, sha256 } from '../src/main/models/blobs.ts';
import { quantizationOf } from '../src/main/models/inspect-block.ts';
import { embed, head, stackedLinear } from '../src/main/models/layers/linear.ts';
import { withKernels } from '../src/main/models/lower/kernels.ts';
import { exactActivations } from '../src/main/models/lower/operators.ts';
import { unpackTiles } from '../src/main/models/lower/unpack-tiles.ts';
import { makeNode } from '../src/main/models/nodes.ts';
import { declare, graphOf } from '../src/main/models/ports.ts';
import { encodeModel } from '../src/main/models/serialization.ts';
import { storeKept } from '../src/main/models/weights/kept.ts';
import { convertRows, tileRows, webAssemblyCaller } from '../src/main/models/weights/native.ts';
import { SOURCE_TYPES } from '../src/main/models/weights/source-tensor.ts';
import { tilesOf } from '../src/main/models/weights/tiler.ts';
import { TILED_TYPES } from '../src/main/models/weights/tiles.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import { bytesOf, DTYPES } from '../src/shared/tensor.ts';
import { loadInto, startWorker } from './support/device-stage.ts';
import { newFolder } from './support/folders.ts';
import { difference } from './support/in-stages.ts';
import { keptModel, RECORDED, sourceTensor } from './support/tiled-matrix.ts';

const blobs = new Blobs(newFolder());
const worker = await startWorker();
afterAll(() => worker.retire());

const WIDTH = 512;
const load = async (model) =>
  loadInto(worker, blobs, { graphs: [await encodeModel(model)] } as never, {
    kernels: instructionSet(),
    intra_op_num_threads: 2,
  });
const operatorsOf = (model) => graphOf(model).node.map(({ opType }) => opType);
const rowsOf = (values: Float32Array) =>
  Array.from({ length: values.length / WIDTH }, (_, row) =>
    values.subarray(row * WIDTH, (row + 1) * WIDTH),
  );
const dot = (a: Float32Array, b: Float32Array) => a.reduce((sum, x, at) => sum + x * b[at], 0);

/** A tied table of 37 rows, which don't fill their last tile. */
async function table(type) {
  const tables = { names: ['in', 'out'], isTied: true, width: WIDTH, vocabularySize: 37 } as const;
  const { model, values } = await keptModel(
    blobs,
    (graph) => head(embed(graph, tables), tables),
    () => type,
  );
  graphOf(model).output.push(declare('embedding', DTYPES.float32.onnx, null));
  return { model, values };
}
const idsOf = (...ids: number[]) => [tensorOf('input_ids', 'int64', [1, ids.length], ids)];

test.each(Object.keys(RECORDED))(
  '%s has the very values that the gguf package reads',
  async (type) => {
    const bytes = Buffer.from(RECORDED[type].blocks, 'base64');
    const { data } = await convertRows({ type, count: 3, width: 256, bytes }, {});
    const unsigned = new Float32Array(data.buffer).map((value) => value + 0);
    expect(sha256(bytesOf(unsigned))).toBe(RECORDED[type].floats);
  },
);

describe.each(TILED_TYPES)('%s', (type) => {
  test("its tiles have about the source's bytes, and are the same in WebAssembly", async () => {
    const rows = {
      type,
      count: 32,
      width: WIDTH,
      bytes: sourceTensor('', type, [32, WIDTH]).bytes,
    };
    const tiles = (await tileRows(rows))!;
    expect(tiles.length / rows.bytes.length).toBeLessThan(1.02);
    const inWebAssembly = webAssemblyCaller();
    expect(sha256((await tileRows(rows, undefined, inWebAssembly))!)).toBe(sha256(tiles));
  });

  test('the stored graph, its unpacked form and our kernels look rows up exactly, and multiply by them', async () => {
    const { model, values } = await table(type);
    const unpacked = await unpackTiles(model, blobs);
    const lowered = withKernels(model)!.model;
    expect(operatorsOf(lowered)).toEqual(['Lookup', 'Linear']);
    expect(unpacked.functions).toHaveLength(1);
    const [inputs, outputs] = ['in', 'out'].map((name) => rowsOf(values.get(name)!));
    const many = Array.from({ length: 20 }, (_, index) => (index * 7) % 37);
    const forms = [model, unpacked, exactActivations(unpacked), lowered];
    for (const [index, form] of forms.entries()) {
      const stage = await load(form);
      for (const ids of [[36], [0, 15, 16], many]) {
        const [logits, embedding] = await stage.run(idsOf(...ids));
        const rows = ids.map((id) => inputs[id]);
        expect(numbersOf(embedding).map((value) => value + 0)).toEqual(
          rows.flatMap((row) => [...row].map((value) => value + 0)),
        );
        const products = rows.flatMap((row) => outputs.map((other) => dot(row, other)));
        const expected = tensorOf('logits', 'float32', [1, ids.length, 37], products);
        expect(difference([logits], [expected])).toBeLessThan(index === 2 ? 1e-5 : 0.02);
      }
    }
  });

  test('for an accelerator, the lookup is unpacked too', async () => {
    const { model, values } = await table(type);
    const unpacked = await unpackTiles(model, blobs, { withLookups: true });
    expect(unpacked.functions).toEqual([]);
    const [, found] = await (await load(unpacked)).run(idsOf(36, 0, 17));
    const rows = [36, 0, 17].flatMap((id) => [...rowsOf(values.get('in')!)[id]]);
    expect(
      difference([found], [tensorOf('embedding', 'float32', [1, 3, WIDTH], rows)]),
    ).toBeLessThan(1e-6);
  });

  test('a NaN or an infinity among its scales is refused, also where it would become float32', async () => {
    const tensor = sourceTensor('spoilt', type, [20, WIDTH]);
    tensor.bytes.fill(0xff, tensor.bytes.length - SOURCE_TYPES[type].bytes);
    const precisions = type.includes('F16') ? ['usual'] : ['usual', 'exact'];
    for (const precision of precisions) {
      const stored = storeKept(blobs, [{ ...tensor, spec: { shape: tensor.shape, precision } }]);
      await expect(stored).rejects.toThrow('"spoilt" has weights or scales that are NaN');
    }
  });
});

test('a stack of mixed types, and of rows that leave tiles unfilled, is one projection with its bias', async () => {
  const widths = { a: 32, b: 20, c: 16, d: 16, e: 7 };
  const types = { a: 'Q4_K', b: 'Q4_K', c: 'Q4_K', d: 'Q6_K', e: 'F32' };
  const { model, values } = await keptModel(
    blobs,
    (graph) => stackedLinear({ graph, name: 'x', width: WIDTH }, widths, { bias: true }),
    (name) => types[name[0]],
  );
  graphOf(model).input.push(declare('x', DTYPES.float32.onnx, [1, 1, WIDTH]));
  const x = seededTensor('x', 'float32', [1, 1, WIDTH], -1, 1);
  const expected = Object.keys(widths).flatMap((name) =>
    rowsOf(values.get(`${name}.weight`)!).map(
      (row, index) =>
        dot(row, Float32Array.from(numbersOf(x))) + values.get(`${name}.bias`)![index],
    ),
  );
  const lowered = withKernels(model)!.model;
  expect(operatorsOf(lowered).filter((name) => name === 'Linear')).toHaveLength(3);
  for (const form of [model, lowered]) {
    const outputs = await (await load(form)).run([x]);
    expect(difference(outputs, [tensorOf('a', 'float32', [1, 1, 91], expected)])).toBeLessThan(
      0.02,
    );
  }
});

test.each([
  [['Q6_K', 'Q4_K'], 'Q4_K'],
  [['INT4_64', 'INT4_128'], 'int4'],
  [['F32', 'F32'], 'none'],
])('peers are told that a block of %j is %s', async (types, told) => {
  const { model } = await keptModel(
    blobs,
    (graph) => stackedLinear({ graph, name: 'x', width: WIDTH }, { 0: 16, 1: 16 }),
    (name) => types[name[0]],
  );
  const graph = await blobs.write([await encodeModel(model)]);
  expect(await quantizationOf(blobs, { graph } as never)).toBe(told);
});

test("each of a tensor's matrices starts a tile of its own", async () => {
  const shape = [3, 20, WIDTH];
  const tensor = sourceTensor('experts', 'Q5_K', shape);
  const [[, { data }]] = await storeKept(blobs, [
    { ...tensor, spec: { shape, precision: 'usual' } },
  ]);
  const last = tensor.bytes.subarray((2 * tensor.bytes.length) / 3);
  const tiles = await tileRows({ type: 'Q5_K', count: 20, width: WIDTH, bytes: last });
  expect(sha256((await blobs.read(data.hash)).subarray((2 * data.bytes) / 3))).toBe(sha256(tiles!));
});

test('tensors are tiled in one buffer, and nothing of one gets into the next', async () => {
  const buffers = new Set();
  for (const type of TILED_TYPES) {
    const tensor = sourceTensor(type, type, [37, WIDTH]);
    const fresh = await tileRows({ type, count: 37, width: WIDTH, bytes: tensor.bytes });
    for await (const tiles of tilesOf([tensor], type)) {
      expect(sha256(tiles)).toBe(sha256(fresh!));
      buffers.add(tiles.buffer);
      tiles.fill(255);
    }
  }
  expect(buffers.size).toBe(1);
});

describe('a graph that lies', () => {
  const LIES = {
    'more rows than its tiles': { N: 49n },
    'rows that overflow': { N: (1n << 32n) + 37n },
    'a part of a block': { K: 500n },
    'a format with larger blocks': { format: BigInt(SOURCE_TYPES.Q6_K.code) },
    'a format that has no tiles': { format: 1n },
    'an unknown format': { format: 99n },
  };
  const lying = (model, changed) => {
    const { attribute } = makeNode('', [], [], changed);
    const node = graphOf(model).node.map((one) => ({
      ...one,
      attribute: [...one.attribute.filter(({ name }) => !(name in changed)), ...attribute],
    }));
    return { ...model, graph: { ...graphOf(model), node } };
  };

  test.each(Object.keys(LIES))(
    'of %s is not lowered, and the kernels would refuse it too',
    async (lie) => {
      const { model } = await table('Q4_K');
      const stored = lying(model, LIES[lie]);
      expect(withKernels(stored)).toBeUndefined();
      expect(await unpackTiles(stored, blobs)).toBe(stored);
      const run = async () =>
        (await load(lying(withKernels(model)!.model, LIES[lie]))).run(idsOf(1));
      await expect(run()).rejects.toThrow(/out of range|does not have the size/);
    },
  );

  test.each([37, -1])('can not look the id %i up', async (id) => {
    const stage = await load(withKernels((await table('Q4_K')).model)!.model);
    await expect(stage.run(idsOf(id))).rejects.toThrow('outside the table');
  });
});

test('an unpacked file is made once, and again when its tiles have been mended', async () => {
  const { model } = await table('Q4_1');
  const fileOf = async () => {
    const { initializer } = graphOf(await unpackTiles(model, blobs));
    return blobs.pathOf(initializer.at(-1)!.externalData[0].value);
  };
  const { ino } = fs.statSync(await fileOf());
  expect(fs.statSync(await fileOf()).ino).toBe(ino);
  fs.utimesSync(await fileOf(), 1, 1);
  expect(fs.statSync(await fileOf()).ino).not.toBe(ino);
});
