import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { zipSync } from 'fflate';
import { afterAll, describe, expect, test } from 'vitest';
import { sha256 } from '../src/main/models/blobs.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { tensorOf, valuesOf } from '../src/shared/tensor-values.ts';
import { CLI, json } from './support/cli.ts';
import { folderWith, newFolder } from './support/folders.ts';
import {
  dense,
  externalTensor,
  graph,
  makeNode,
  onnx,
  plain,
  randomTensor,
  stockOutputs,
  WEIGHT,
  X,
} from './support/graphs.ts';
import { openHost, startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { SHORT } from './support/reference.ts';
import { TEMPLATE, tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { call, home, greedy, close } = await startHost();
afterAll(close);

const expected = plain(await stockOutputs(dense(), [X]));
const inFolder = (files: Parameters<typeof folderWith>[0], name: string) =>
  path.join(folderWith(files), name);
const EXTERNAL = {
  'net.onnx': dense(externalTensor(WEIGHT, 'net.onnx_data')),
  'net.onnx_data': WEIGHT.data,
};
const { id: DENSE_ID } = await call('add', {
  source: inFolder({ 'dense.onnx': dense() }, 'dense.onnx'),
});

async function outputsOf(source: string, inputs = [X]) {
  const { name } = await call('add', { source });
  return plain((await call('run', { model: name, inputs })).outputs);
}

describe('a single graph', () => {
  test('runs as it does under the stock binding, with inline or external weights', async () => {
    expect(await outputsOf(inFolder({ 'a.onnx': dense() }, 'a.onnx'))).toEqual(expected);
    const padded = {
      'b.onnx': dense(externalTensor(WEIGHT, 'data/w.bin', 3)),
      'data/w.bin': Buffer.concat([Buffer.alloc(3), WEIGHT.data]),
    };
    expect(await outputsOf(inFolder(padded, 'b.onnx'))).toEqual(expected);
  });

  test('has its weights stored apart wherever they are: listed, in constants, in subgraphs', async () => {
    const [listed, constant, nested] = [1, 2, 3].map((seed) =>
      randomTensor(`w${seed}`, [64, 64], seed),
    );
    const shape = ['float32', [2, 64]] as ['float32', number[]];
    const branch = (name: string) =>
      graph(
        {},
        { [name]: shape },
        [makeNode('MatMul', ['b', 'w3'], [name])],
        [inlineTensor(nested)],
      );
    const holder = makeNode('Constant', [], ['w2'], { value: 0n });
    Object.assign(holder.attribute[0], { type: 4, t: inlineTensor(constant) });
    const model = onnx(
      { x: shape },
      { y: shape },
      [
        holder,
        makeNode('MatMul', ['x', 'w1'], ['a']),
        makeNode('MatMul', ['a', 'w2'], ['b']),
        makeNode('If', ['yes'], ['y'], { then_branch: branch('t'), else_branch: branch('e') }),
      ],
      [
        {
          ...inlineTensor(listed),
          rawData: undefined as never,
          floatData: [...(valuesOf(listed) as Float32Array)],
        },
        inlineTensor(tensorOf('yes', 'bool', [], [1])),
      ],
    );
    const fresh = await openHost();
    await fresh.call('add', { source: inFolder({ 'm.onnx': model }, 'm.onnx') });
    const block = (await fresh.host.store.model('m')).manifest.whole;
    expect(block.weights).toHaveLength(3);
    expect(block.graph.bytes).toBeLessThan(4096);
    expect(plain((await fresh.call('run', { model: 'm', inputs: [X] })).outputs)).toEqual(
      plain(await stockOutputs(model, [X])),
    );
  });

  test('reads weights at an offset past 4 GiB', async () => {
    const offset = 2 ** 32 + 64;
    const folder = folderWith({ 'far.onnx': dense(externalTensor(WEIGHT, 'w.bin', offset)) });
    const descriptor = fs.openSync(path.join(folder, 'w.bin'), 'w');
    fs.writeSync(descriptor, WEIGHT.data, 0, WEIGHT.data.length, offset);
    fs.closeSync(descriptor);
    expect((await call('add', { source: folder, name: 'far' })).id).toBe(DENSE_ID);
  });
});

describe('the store', () => {
  test('shares weights between models, replaces a name, and frees what no model uses', async () => {
    const fresh = await openHost();
    const blobs = () => fs.readdirSync(fresh.home.path('blobs'));
    const other = onnx(
      { x: ['float32', [2, 64]] },
      { y: ['float32', [2, 64]] },
      [makeNode('MatMul', ['x', 'w'], ['y'])],
      [inlineTensor(WEIGHT)],
    );
    await fresh.call('add', { source: inFolder({ 'm.onnx': dense() }, 'm.onnx'), name: 'a' });
    const alone = blobs();
    await fresh.call('add', { source: inFolder({ 'm.onnx': other }, 'm.onnx'), name: 'b' });
    // A graph and a manifest more, but no second weight.
    expect(blobs()).toHaveLength(alone.length + 2);

    await fresh.call('run', { model: 'b', inputs: [X] });
    await fresh.call('add', { source: inFolder({ 'm.onnx': dense() }, 'm.onnx'), name: 'b' });
    expect(blobs()).toEqual(alone);
    await fresh.call('remove', { model: 'a' });
    expect(plain((await fresh.call('run', { model: 'b', inputs: [X] })).outputs)).toEqual(expected);
    await fresh.call('remove', { model: 'b' });
    expect(blobs()).toEqual([]);
    expect((await fresh.status()).stages).toEqual([]);
  });

  test('is mended by adding a model again', async () => {
    const fresh = await openHost();
    const source = inFolder({ 'm.onnx': dense() }, 'm.onnx');
    await fresh.call('add', { source });
    fs.writeFileSync(
      fresh.home.path('blobs', sha256(WEIGHT.data)),
      Buffer.alloc(WEIGHT.data.length),
    );
    await fresh.call('add', { source });
    expect(plain((await fresh.call('run', { model: 'm', inputs: [X] })).outputs)).toEqual(expected);
  });

  test('is left as it was by an import that is cancelled half-way, which reports its progress', async () => {
    const before = fs.readdirSync(home.path('blobs'));
    const cancelling = new AbortController();
    const events = [];
    const onEvent = (event) => (events.push(event), cancelling.abort());
    await expect(
      call('add', { source: tinyLlama() }, { signal: cancelling.signal, onEvent }),
    ).rejects.toMatchObject({ code: 'cancelled' });
    expect(events[0].progress).toMatchObject({ text: 'Quantising to int8', done_bytes: 0 });
    expect([fs.readdirSync(home.path('blobs')), fs.readdirSync(home.path('tmp'))]).toEqual([
      before,
      [],
    ]);
  });
});

test('an import that is killed with its host leaves the store as it was', async () => {
  const killedHome = newFolder();
  await json(killedHome, 'add', inFolder({ 'dense.onnx': dense() }, 'dense.onnx'));
  const before = fs.readdirSync(path.join(killedHome, 'blobs'));
  const deep = folderWith(tinyCheckpoint({ config: { num_hidden_layers: 100 } }));
  const child = spawn(process.execPath, [CLI, 'add', deep, '--home', killedHome]);
  await once(child.stderr, 'data');
  child.kill('SIGKILL');
  await once(child, 'exit');
  expect(fs.readdirSync(path.join(killedHome, 'tmp'))).toHaveLength(1);
  expect(await json(killedHome, 'models')).toMatchObject([{ name: 'dense' }]);
  expect(['blobs', 'tmp'].map((folder) => fs.readdirSync(path.join(killedHome, folder)))).toEqual([
    before,
    [],
  ]);
});

describe('whatever is dropped', () => {
  const zipped = (files: Record<string, Uint8Array>) =>
    inFolder({ 'net.ZIP': zipSync(files) }, 'net.ZIP');
  const underTop = Object.fromEntries(
    Object.entries(EXTERNAL).map(([name, bytes]) => [`top/${name}`, bytes]),
  );

  function cacheSnapshot() {
    const repository = folderWith(
      { 'blobs/1': EXTERNAL['net.onnx'], 'blobs/2': WEIGHT.data },
      'models--owner--net',
    );
    const snapshot = path.join(repository, 'snapshots', 'f'.repeat(40));
    fs.mkdirSync(snapshot, { recursive: true });
    fs.symlinkSync('../../blobs/1', path.join(snapshot, 'net.onnx'));
    fs.symlinkSync('../../blobs/2', path.join(snapshot, 'net.onnx_data'));
    return snapshot;
  }

  test.each([
    ['the graph', () => inFolder(EXTERNAL, 'net.onnx')],
    ['its weights file', () => inFolder(EXTERNAL, 'net.onnx_data')],
    ['its folder', () => folderWith(EXTERNAL, 'net')],
    [
      'a generic name in its folder',
      () => path.join(folderWith({ 'onnx/model.onnx': dense() }, 'net'), 'onnx', 'model.onnx'),
    ],
    [
      'a weights file of any name',
      () =>
        inFolder(
          {
            'a.onnx': slightlyOther(),
            'b.onnx': dense(externalTensor(WEIGHT, 'net.weights')),
            'net.weights': WEIGHT.data,
          },
          'net.weights',
        ),
    ],
    [
      "a variant's folder",
      () => path.join(folderWith({ 'cpu-int4/model.onnx': dense() }, 'net'), 'cpu-int4'),
    ],
    [
      'a folder whose config has a bare Infinity',
      () => folderWith({ 'net.onnx': dense(), 'config.json': '{"limit": Infinity}' }, 'net'),
    ],
    ['an upper-case extension', () => inFolder({ 'net.ONNX': dense() }, 'net.ONNX')],
    ['a zip', () => zipped(EXTERNAL)],
    [
      'a zip from a Mac, with a top folder',
      () => zipped({ ...underTop, '__MACOSX/top/._net.onnx': Uint8Array.of(0) }),
    ],
    ['a snapshot in the Hugging Face cache', cacheSnapshot],
  ])('%s', async (_, source) => {
    expect(await importHere(source())).toMatchObject({ name: 'net', id: DENSE_ID });
  });

  test('of several variants the best is chosen, and named', async () => {
    const files = {
      'onnx/model_quantized.onnx': slightlyOther(),
      'onnx/model.onnx': dense(),
      'onnx/model_fp16.onnx': slightlyOther(),
    };
    const { notes } = await call('add', { source: folderWith(files, 'variants') });
    expect(notes).toEqual([expect.stringMatching(/Of 3 graphs, onnx\/model\.onnx/)]);
    expect(plain((await call('run', { model: 'variants', inputs: [X] })).outputs)).toEqual(
      expected,
    );
  });

  const genai = (filename: string) => ({ model: { decoder: { filename } } });
  test.each([
    [
      {
        'directml/directml-int4/model.onnx': dense(),
        'directml/directml-int4/genai_config.json': genai('model.onnx'),
        'cpu_and_mobile/cpu-int4-rtn/phi-cpu-int4-rtn.onnx': dense(),
        'cpu_and_mobile/cpu-int4-rtn/genai_config.json': genai('phi-cpu-int4-rtn.onnx'),
      },
      /phi-cpu-int4-rtn.onnx suits/,
    ],
    [
      {
        ...tinyCheckpoint({ config: { hidden_act: 'gelu' } }),
        'onnx/model.onnx': dense(),
        'onnx/model_q4.onnx': dense(),
      },
      /model_q4.onnx suits/,
    ],
    [
      {
        'm.onnx': onnx({ 'past_conv.0': ['float32', [1]] }, { y: ['float32', [1]] }, [
          makeNode('Neg', ['past_conv.0'], ['y']),
        ]),
      },
      /runs only as a plain graph: it has no output "present_conv.0"/,
    ],
  ])('published layout %# is read, and the notes say how', async (files, note) => {
    expect((await call('add', { source: folderWith(files, 'layout') })).notes[0]).toMatch(note);
  });

  test('graphs of one name in folders of their own are stages, not variants', async () => {
    const source = folderWith({ 'text_encoder/model.onnx': dense(), 'unet/model.onnx': dense() });
    const { proposal } = await call('add', { source }).catch((error) => error);
    expect(Object.keys(proposal.stages)).toEqual(['text_encoder', 'unet']);
  });

  test('a zip whose UTF-8 names are not marked as such', async () => {
    const zip = Buffer.from(
      zipSync({ 'm.onnx': dense(externalTensor(WEIGHT, 'веса.bin')), 'веса.bin': WEIGHT.data }),
    );
    // The flag is bit 11 of the two bytes at offset 8 of the last entry in the directory.
    zip[zip.lastIndexOf('PK\x01\x02') + 9] &= ~8;
    expect((await call('add', { source: inFolder({ 'z.zip': zip }, 'z.zip') })).id).toBe(DENSE_ID);
  });

  test("a checkpoint's config or weights, with JSON as Windows saves it", async () => {
    const original = tinyCheckpoint();
    const windows = (name: string) =>
      `\uFEFF${JSON.stringify(original[name], null, 1).replaceAll('\n', '\r\n')}`;
    const folder = tinyLlama({
      'config.json': Buffer.from(windows('config.json'), 'utf16le'),
      'tokenizer.json': windows('tokenizer.json'),
      'tokenizer_config.json': { eos_token: '<|end|>' },
      'chat_template.jinja': TEMPLATE.replaceAll('\n', '\r\n'),
    });
    for (const file of ['config.json', 'model.safetensors']) {
      expect(
        await call('add', { source: path.join(folder, file), quantize: 'none' }),
      ).toMatchObject({ name: 'tiny', layers: 6 });
    }
    expect(await greedy('tiny', SHORT.prompt_ids, 24)).toEqual(SHORT.output_ids);
    expect(
      (
        await call('chat', {
          model: 'tiny',
          messages: [{ role: 'user', content: 'a' }],
          max_tokens: 1,
        })
      ).prompt_tokens,
    ).toBe(20);
  });
});

const slightlyOther = () => dense(inlineTensor(randomTensor('w', [64, 64], 9)));

describe('what is refused, by name, leaving the store as it was', () => {
  const file = (name: string, content: string | Uint8Array) => () =>
    inFolder({ [name]: content }, name);
  const pointingAt = (location: string) => () =>
    inFolder(
      { 'in/m.onnx': dense(externalTensor(WEIGHT, location)), 'w.bin': WEIGHT.data },
      'in/m.onnx',
    );
  function linkedOut() {
    const source = pointingAt('link.bin')();
    fs.symlinkSync('../w.bin', path.join(path.dirname(source), 'link.bin'));
    return source;
  }

  test.each([
    [
      'a truncated graph',
      file('cut.onnx', dense().subarray(0, 9000)),
      'file_damaged',
      /"cut.onnx".*truncated/,
    ],
    [
      'a graph that lacks its last bytes',
      file('cut.onnx', dense().subarray(0, -3)),
      'file_damaged',
      /"cut.onnx".*truncated/,
    ],
    ['an empty file', file('empty.onnx', ''), 'file_damaged', /"empty.onnx".*no graph/],
    [
      'some other file',
      file('notes.txt', 'Buy oats for the horses.'),
      'file_damaged',
      /"notes.txt" is not a whole ONNX model/,
    ],
    [
      'missing weights',
      file('net.onnx', EXTERNAL['net.onnx']),
      'file_unreadable',
      /"net.onnx_data", which is missing/,
    ],
    [
      'short weights',
      () => inFolder({ ...EXTERNAL, 'net.onnx_data': WEIGHT.data.subarray(1) }, 'net.onnx'),
      'file_damaged',
      /"net.onnx_data" is truncated.*16384.*16383/,
    ],
    [
      'weights that are an LFS pointer',
      () =>
        inFolder(
          { ...EXTERNAL, 'net.onnx_data': 'version https://git-lfs.github.com/spec/v1' },
          'net.onnx',
        ),
      'file_damaged',
      /"net.onnx_data" is a Git LFS pointer/,
    ],
    [
      'a saved web page',
      file('model.onnx', '\n<!DOCTYPE html><html>'),
      'file_damaged',
      /saved web page/,
    ],
    [
      'a cut GGUF file',
      file('llama.bin', 'GGUF\x03'),
      'file_damaged',
      /"llama.bin" is not a whole GGUF/,
    ],
    [
      'a folder of PyTorch weights',
      () => folderWith({ 'config.json': {}, 'pytorch_model.bin': 'x' }),
      'weight_format_unsupported',
      /"pytorch_model.bin" is a PyTorch/,
    ],
    ['an empty folder', newFolder, 'file_unreadable', /No model was found/],
    [
      'a path that does not exist',
      () => 'models/net.onnx',
      'file_unreadable',
      /"models\/net.onnx" is no file/,
    ],
    [
      'a truncated zip',
      file('net.zip', zipSync(EXTERNAL).subarray(0, 500)),
      'file_damaged',
      /"net.zip" can't be unpacked/,
    ],
    [
      'a zip that climbs out',
      file('net.zip', zipSync({ '../net.onnx': dense() })),
      'path_escapes_model',
      /\.\.\/net.onnx/,
    ],
    ['weights above the graph', pointingAt('../w.bin'), 'path_escapes_model', /"..\/w.bin"/],
    ['the same with backslashes', pointingAt('a\\..\\..\\w.bin'), 'path_escapes_model', /outside/],
    [
      'weights at an absolute path',
      pointingAt(path.join(folderWith({ 'w.bin': WEIGHT.data }), 'w.bin')),
      'path_escapes_model',
      /outside/,
    ],
    ['weights behind a link that leads out', linkedOut, 'path_escapes_model', /"link.bin"/],
  ])('%s', async (_, source, code, message) => {
    const before = fs.readdirSync(home.path('blobs'));
    await expect(call('add', { source: source() })).rejects.toMatchObject({
      code,
      message: expect.stringMatching(message),
      remedy: expect.stringMatching(/\w/),
    });
    expect(fs.readdirSync(home.path('blobs'))).toEqual(before);
  });

  test('and the host still serves', async () => {
    expect(plain((await call('run', { model: 'dense', inputs: [X] })).outputs)).toEqual(expected);
  });
});
