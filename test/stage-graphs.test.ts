import fs from 'node:fs';
import path from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { decodeNpy } from '../src/main/models/tensor-files/npy.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { folderWith, SAMPLE } from './support/folders.ts';
import { dense, makeNode, onnx, plain, slowGraph, stockOutputs, X } from './support/graphs.ts';
import { startHost } from './support/host.ts';

const { call, status, close } = await startHost();
afterAll(close);

const edgesOf = (...pairs: string[]) =>
  pairs.map((pair) => ({ from: pair.split(' > ')[0], to: pair.split(' > ')[1] }));
const GRAPHS = {
  'dense.onnx': dense(),
  'slow.onnx': slowGraph(),
  'narrow.onnx': onnx({ 'in.put': ['float32', ['rows', 8]] }, { y: ['float32', ['rows', 8]] }, [
    makeNode('Neg', ['in.put'], ['y']),
  ]),
};
const add = (stages: Record<string, string | object>, edges: object[], more = {}) => {
  const entries = Object.entries(stages).map(([name, stage]) => [
    name,
    typeof stage === 'string' ? { graph: `${stage}.onnx` } : stage,
  ]);
  const manifest = {
    version: 1,
    name: 'staged',
    stages: Object.fromEntries(entries),
    edges,
    ...more,
  };
  return call('add', { source: folderWith({ ...GRAPHS, 'stagecoach.json': manifest }) });
};

test('the sample finds the edge of a disc, with each stage in its own worker', async () => {
  const { name } = await call('add_sample', {});
  const picture = decodeNpy('picture', fs.readFileSync(path.join(SAMPLE, 'picture.npy')));
  const { outputs, stages } = await call('run', { model: name, inputs: [picture] });
  const row = [...outputs[0].data.subarray(48 * 96, 49 * 96)];
  // The disc has a radius of 32 around the centre of 96 pixels.
  expect([row[8], row[16], row[48], row[80], row[88]]).toEqual([0, 255, 0, 255, 0]);
  expect(stages.map((stage) => [stage.name, stage.fraction_on_target])).toEqual(
    ['grey', 'across', 'down', 'combine'].map((stage) => [stage, 1]),
  );
  expect(new Set(stages.map(({ pid }) => pid)).size).toBe(4);
});

test('stages run in the order of their edges, not of their listing', async () => {
  await add(
    { second: 'dense', first: 'dense' },
    edgesOf(
      'second.y > output.twice',
      'first.y > second.x',
      'input.a.b > first.x',
      'first.y > output.once',
    ),
  );
  const [once] = await stockOutputs(dense(), [X]);
  const [twice] = await stockOutputs(dense(), [{ ...once, name: 'x' }]);
  const { outputs } = await call('run', { model: 'staged', inputs: [{ ...X, name: 'a.b' }] });
  expect(plain(outputs)).toEqual(
    plain([
      { ...twice, name: 'twice' },
      { ...once, name: 'once' },
    ]),
  );
});

test('a branch, and the next request, run while another branch is still busy', async () => {
  await add(
    { slow: 'slow', quick: 'dense' },
    edgesOf(
      'input.n > slow.n',
      'input.s > slow.x',
      'input.x > quick.x',
      'slow.y > output.a',
      'quick.y > output.b',
    ),
  );
  const leaving = new AbortController();
  const inputs = [tensorOf('n', 'int64', [], [2 ** 50]), tensorOf('s', 'float32', [1], [1]), X];
  const endless = [1, 2].map(() =>
    call('run', { model: 'staged', inputs }, { signal: leaving.signal }).catch(({ code }) => code),
  );
  const runs = async () =>
    (await status()).routes
      .find(({ model }) => model === 'staged')
      ?.stages.map((stage) => stage.runs);
  await expect.poll(runs, { timeout: 30_000 }).toEqual([0, 2]);
  leaving.abort();
  expect(await Promise.all(endless)).toEqual(['cancelled', 'cancelled']);
});

test('a stage takes the first of its devices that admits it', async () => {
  await add(
    { only: { graph: 'dense.onnx', devices: ['npu', 'cpu'] } },
    edgesOf('input.x > only.x', 'only.y > output.y'),
  );
  const { stages } = await call('run', { model: 'staged', inputs: [X] });
  expect(stages).toMatchObject([
    { device: 'cpu', refusals: [{ device: 'npu', code: 'no_runnable_device' }] },
  ]);
  await add(
    { only: { graph: 'dense.onnx', devices: ['npu'] } },
    edgesOf('input.x > only.x', 'only.y > output.y'),
  );
  await expect(call('run', { model: 'staged', inputs: [X] })).rejects.toMatchObject({
    code: 'no_runnable_device',
  });
});

describe('a manifest is checked at import', () => {
  const two = { a: 'dense', b: 'dense' };
  test.each([
    [two, ['a.y > b.x', 'b.y > a.x', 'b.y > output.y'], /cycle, a → b → a/],
    [two, ['input.x > a.x', 'a.z > b.x'], /"a.z" names an unknown tensor/],
    [two, ['input.x > c.x'], /"c.x" names an unknown stage/],
    [two, ['input.x > a.x', 'a.y > output.y'], /no edge feeds the input "b.x"/],
    [two, ['input.x > a.x', 'input.y > a.x'], /two edges lead to "a.x"/],
    [two, ['input.x > a.x', 'a.y > b.x'], /no edge leads to "output"/],
    [two, ['input > a.x'], /"input" is not STAGE.TENSOR/],
    [
      { a: 'dense', b: 'narrow' },
      ['input.x > a.x', 'a.y > b.in.put'],
      /shape of "a.y", float32\[rows, 64\], does not match "b.in.put", float32\[rows, 8\]/,
    ],
    [{ a: 'dense', b: 'slow' }, ['input.x > a.x', 'a.y > b.n'], /type of "a.y"/],
    [{ 'a.b': 'dense' }, [], /a stage is called "a.b"/],
    [{ a: 'absent' }, [], /"absent.onnx", which is missing/],
    [{ a: '../dense' }, [], /outside the model's own files/],
    [{ a: { graph: 'dense.onnx', devices: ['tpu'] } }, [], /"stages.a.devices.0"/],
    [{ a: { graph: 'dense.onnx', device: 'npu' } }, [], /"stages.a".*"device"/],
  ])('case %#', async (stages, edges, message) => {
    await expect(add(stages, edgesOf(...edges))).rejects.toThrow(message);
  });

  test('a newer version is refused', async () => {
    await expect(add(two, [], { version: 2 })).rejects.toThrow(/reads version 1/);
  });
});
