import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { zipSync } from 'fflate';
import { afterAll, describe, expect, test } from 'vitest';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { decodeNpy } from '../src/main/models/tensor-files.ts';
import { encodeNpy } from '../src/shared/tensor-saving.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { failure, json } from './support/cli.ts';
import { folderWith, SAMPLE } from './support/folders.ts';
import {
  dense,
  externalTensor,
  makeNode,
  onnx,
  plain,
  randomTensor,
  slowGraph,
  stockOutputs,
  WEIGHT,
  X,
} from './support/graphs.ts';
import { startHost } from './support/host.ts';

const { call, status, home, host, close } = await startHost();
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
  const source = folderWith({ ...GRAPHS, 'stagecoach.json': manifest });
  return call('add', { source, name: 'staged' });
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

describe('several graphs without a manifest', () => {
  const port = (width: number) => ['float32', ['rows', width]] as ['float32', (string | number)[]];
  const layer = (input: string, from: number, output: string, to: number) =>
    onnx(
      { [input]: port(from) },
      { [output]: port(to) },
      [makeNode('MatMul', [input, 'w'], [output])],
      [inlineTensor(randomTensor('w', [from, to]))],
    );
  const files = {
    'a.head.onnx': layer('features', 8, 'y', 2),
    'body.onnx': layer('x', 64, 'hidden', 16),
    'neck.onnx': layer('states', 16, 'features', 8),
  };
  const edges = edgesOf(
    'input.x > body.x',
    'neck.features > a_head.features',
    'body.hidden > neck.states',
    'a_head.y > output.y',
  );

  test('get one proposed, by name and then by shape, and nothing is added until it is accepted', async () => {
    const source = folderWith(files, 'parts');
    const { code, proposal } = await failure(home.folder, 'add', source);
    expect([code, proposal]).toMatchObject([
      'manifest_needed',
      { name: 'parts', stages: { a_head: { graph: 'a.head.onnx' } }, edges },
    ]);
    expect((await call('models', {})).map(({ name }) => name)).not.toContain('parts');
    expect(await json(home.folder, 'add', source, '--yes')).toMatchObject({
      name: 'parts',
      kind: 'stage_graph',
      edges,
    });
    expect((await call('run', { model: 'parts', inputs: [X] })).outputs).toMatchObject([
      { name: 'y', shape: [2, 2] },
    ]);
  });

  test('can be picked from their folder, and joined by an edited manifest', async () => {
    const folder = folderWith(files);
    const paths = ['body.onnx', 'neck.onnx'].map((name) => path.join(folder, name));
    const { proposal } = await failure(home.folder, 'add', ...paths);
    expect(Object.keys(proposal.stages)).toEqual(['body', 'neck']);
    proposal.edges.push({ from: 'body.hidden', to: 'output.hidden' });
    const edited = path.join(folderWith({ 'mine.json': proposal }), 'mine.json');
    const { outputs } = await json(home.folder, 'add', ...paths, '--manifest', edited);
    expect(outputs.map(({ name }) => name)).toEqual(['features', 'hidden']);
  });
});

describe("vLLM-Omni's artifact manifest", () => {
  const files = {
    'graph.onnx': dense(externalTensor(WEIGHT, 'weights.bin')),
    'weights.bin': WEIGHT.data,
    'inputs.npz': zipSync({ 'x.npy': Buffer.concat(encodeNpy(X)) }),
  };
  const hashes = Object.fromEntries(
    Object.entries(files).map(([name, bytes]) => [
      name,
      createHash('sha256').update(bytes).digest('hex'),
    ]),
  );
  const addArtifact = (listed: object) => {
    const metadata = { graph_file: 'graph.onnx', example_inputs_file: 'inputs.npz' };
    return call('add', {
      source: folderWith({
        ...files,
        'tower.json': { schema_version: 1, component: 'vision', files: listed, metadata },
      }),
    });
  };

  test('imports under its component, with its example', async () => {
    expect(await addArtifact(hashes)).toMatchObject({ name: 'vision' });
    expect((await host.store.model('vision')).manifest).toHaveProperty('example_inputs.hash');
    expect(plain((await call('run', { model: 'vision', inputs: [X] })).outputs)).toEqual(
      plain(await stockOutputs(dense(), [X])),
    );
  });

  test('refuses a file with another hash, or with none', async () => {
    await expect(addArtifact({ ...hashes, 'weights.bin': hashes['graph.onnx'] })).rejects.toThrow(
      /"weights.bin" has the SHA-256/,
    );
    await expect(addArtifact({ ...hashes, 'weights.bin': undefined })).rejects.toThrow(
      /"weights.bin" is needed, but .* no hash/,
    );
  });
});
