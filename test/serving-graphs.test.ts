import { gzipSync } from 'node:zlib';
import { afterAll, describe, expect, test } from 'vitest';
import { parseManifest } from '../src/main/models/manifest.ts';
import { upgradeManifest } from '../src/main/models/migration.ts';
import { numbersOf } from '../src/shared/tensor-values.ts';
import { json } from './support/cli.ts';
import { folderWith, SAMPLE } from './support/folders.ts';
import { makeNode, onnx } from './support/graphs.ts';
import { openHost, openLender, startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { safetensors, tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { denseEncoder, TABLE, tableEncoder } from './support/tiny-encoder.ts';

const { call, post, url, home, close } = await startHost();
afterAll(close);

describe('/v2', async () => {
  const longs = ['int64', ['n']] as ['int64', string[]];
  const square = onnx({ x: longs }, { square: longs, same: ['bool', ['n']] }, [
    makeNode('Mul', ['x', 'x'], ['square']),
    makeNode('Equal', ['x', 'square'], ['same']),
  ]);
  await call('add', { source: folderWith({ 'm.onnx': square }), name: 'a/b.c' });
  await call('add', { source: SAMPLE });
  const route = `/v2/models/${encodeURIComponent('a/b.c')}`;
  const x = { name: 'x', datatype: 'INT64', shape: [2] };

  test('describes a model', async () => {
    expect(await (await fetch(`${url}${route}/versions/1`)).json()).toMatchObject({
      inputs: [{ name: 'x', datatype: 'INT64', shape: [-1] }],
      outputs: [{ name: 'square' }, { name: 'same', datatype: 'BOOL' }],
    });
  });

  test('answers in JSON, with 64-bit integers exact', async () => {
    const text = await (
      await post(`${route}/infer`, { id: 'mine', inputs: [{ ...x, data: [1, 3_000_000_001] }] })
    ).text();
    expect(text).toContain('"data":[1,9000000006000000001]');
    expect(JSON.parse(text)).toMatchObject({
      id: 'mine',
      model_name: 'a/b.c',
      outputs: [{ shape: [2] }, { data: [true, false] }],
    });
  });

  test('takes and gives binary tensors, also in a compressed request', async () => {
    const outputs = [{ name: 'square', parameters: { binary_data: true } }];
    const header = Buffer.from(
      JSON.stringify({ inputs: [{ ...x, parameters: { binary_data_size: 16 } }], outputs }),
    );
    const body = gzipSync(Buffer.concat([header, Buffer.from(BigInt64Array.of(-3n, 4n).buffer)]));
    const headers = {
      'inference-header-content-length': `${header.length}`,
      'content-encoding': 'gzip',
    };
    const response = await post(`${route}/infer`, null, { body, headers });
    const bytes = (await response.arrayBuffer()).slice(
      Number(response.headers.get('inference-header-content-length')),
    );
    expect([...new BigInt64Array(bytes)]).toEqual([9n, 16n]);
  });

  test('runs one stage of a stage graph alone', async () => {
    const inputs = [
      { name: 'picture', datatype: 'UINT8', shape: [1, 1, 3], data: [[[255, 0, 0]]] },
    ];
    const { outputs } = await (await post('/v2/models/find-edges.grey/infer', { inputs })).json();
    expect(outputs).toMatchObject([
      { name: 'grey', shape: [1, 1, 1, 1], data: [expect.closeTo(0.299 * 255, 3)] },
    ]);
  });

  test.each([
    ['/v2/models/find-edges.blur', {}, 404, /find-edges.grey/],
    [`${route}/versions/2`, {}, 404, /version "2"/],
    [route, { inputs: [] }, 400, /"x" is missing/],
    [route, { inputs: [{ ...x, data: [1] }] }, 400, /\[2\] does not hold 1/],
    [route, { inputs: [{ ...x, datatype: 'FP32', data: [1, 2] }] }, 400, /float32\[2\], not int64/],
    [route, { inputs: [{ ...x, datatype: 'BYTES' }] }, 400, /datatype/],
    [
      route,
      { inputs: [{ ...x, parameters: { binary_data_size: 16 } }] },
      400,
      /describes \d+ bytes/,
    ],
    [route, { inputs: [{ ...x, data: [1, 2] }], outputs: [{ name: 'cube' }] }, 400, /"cube"/],
  ])('refuses case %#', async (path, body, status, message) => {
    const response = await post(`${path}/infer`, body);
    expect([response.status, await response.json()]).toEqual([
      status,
      { error: expect.stringMatching(message) },
    ]);
  });
});

describe('/v1/embeddings', () => {
  const rowOf = (letter: string) =>
    numbersOf(TABLE).slice(4 * letter.charCodeAt(0), 4 * letter.charCodeAt(0) + 4);
  const [a, b] = [rowOf('a'), rowOf('b')];
  const unit = (vector: number[]) => vector.map((value) => value / Math.hypot(...vector));
  const mean = a.map((value, index) => (value + b[index]) / 2);
  const folderOf = (files: object) =>
    folderWith({
      'onnx/model.onnx': tableEncoder(),
      'tokenizer.json': tinyCheckpoint()['tokenizer.json'],
      ...files,
    });
  const add = (files: object) => call('add', { name: 'encoder', source: folderOf(files) });
  const recipe = (config: object, ...more: string[]) => ({
    'modules.json': ['Transformer', 'Pooling', ...more].map((type) => ({
      path: `1_${type}`,
      type: `sentence_transformers.models.${type}`,
    })),
    '1_Pooling/config.json': config,
  });
  const embed = async (body: object) =>
    (await post('/v1/embeddings', { model: 'encoder', input: 'ab', ...body })).json();
  const near = (vector: number[]) => vector.map((value) => expect.closeTo(value, 5));

  test.each([
    ['no recipe', {}, unit(mean)],
    ['a fixed length', { 'onnx/model.onnx': tableEncoder(8) }, unit(mean)],
    ['the mean', recipe({ pooling_mode_mean_tokens: true, pooling_mode_cls_token: false }), mean],
    ['the first token, normalised', recipe({ pooling_mode_cls_token: true }, 'Normalize'), unit(a)],
    ['the last token', recipe({ pooling_mode: 'lasttoken' }), b],
    [
      'the maximum',
      recipe({ pooling_mode_max_tokens: true }),
      a.map((value, index) => Math.max(value, b[index])),
    ],
    [
      'a limit of one token',
      { ...recipe({ pooling_mode: 'mean' }), 'sentence_bert_config.json': { max_seq_length: 1 } },
      a,
    ],
  ])('pools as the model says: %s', async (_, files, vector) => {
    await add(files);
    expect((await embed({})).data).toMatchObject([
      { object: 'embedding', index: 0, embedding: near(vector) },
    ]);
  });

  test('finds the recipe above a graph that has a tokenizer of its own', async () => {
    const own = {
      'onnx/model.onnx': tableEncoder(),
      'onnx/tokenizer.json': tinyCheckpoint()['tokenizer.json'],
    };
    await call('add', {
      name: 'encoder',
      source: `${folderWith({ ...own, ...recipe({ pooling_mode: 'cls' }) }, 'encoder')}/onnx/model.onnx`,
    });
    expect((await embed({})).data[0].embedding).toEqual(near(a));
  });

  test('takes lists, token ids and dimensions, and so does the command line', async () => {
    await add({});
    for (const inputs of [{ input: ['a', 'b'] }, { input: [], input_ids: [[97], [98]] }]) {
      expect(await embed({ model: null, ...inputs, dimensions: 2 })).toMatchObject({
        data: [a, b].map((row) => ({ embedding: near(unit(row.slice(0, 2))) })),
        usage: { prompt_tokens: 2 },
      });
    }
    expect(await json(home.folder, 'embed', 'encoder', 'b')).toMatchObject({
      embeddings: [near(unit(b))],
    });
    expect((await embed({ dimensions: 5 })).error.param).toBe('dimensions');
    expect((await embed({ input: 7 })).error.param).toBe('input');
  });

  test.each([[[97]], [[[97], [98]]], [['a', [98]]]])(
    "refuses the ids %j in input, which may be another tokenizer's",
    async (input) => {
      expect((await embed({ input })).error.message).toMatch(/check_embedding_ctx_length=False/);
    },
  );

  test("takes ids in input that lie between the model's own special tokens", async () => {
    const post_processor = { type: 'BertProcessing', cls: ['a', 97], sep: ['b', 98] };
    await add({ 'tokenizer.json': { ...tinyCheckpoint()['tokenizer.json'], post_processor } });
    const [text, ids] = (await embed({ input: ['c', [97, 99, 98]] })).data;
    expect(ids.embedding).toEqual(text.embedding);
    for (const input of [
      [97, 99],
      [99, 98],
      [97, 5000, 98],
    ])
      expect((await embed({ input })).error.message).toMatch(/check_embedding_ctx_length=False/);
  });

  test('applies prompts, lower case and the modules, and says which input was cut', async () => {
    const weights = (values: Record<string, [number[], number[]]>) =>
      safetensors(
        Object.fromEntries(
          Object.entries(values).map(([name, [shape, list]]) => [
            name,
            { shape, values: Float32Array.from(list) },
          ]),
        ),
      );
    await add({
      ...recipe({ pooling_mode: ['lasttoken', 'mean'] }, 'Dense', 'Normalize'),
      '1_Dense/config.json': { in_features: 8, out_features: 3 },
      // Its rows take the last token's first value, and the mean's first and second.
      '1_Dense/model.safetensors': weights({
        'linear.weight': [[3, 8], Array.from({ length: 24 }, (_, at) => +[0, 12, 21].includes(at))],
        'linear.bias': [[3], [0.5, 0, 0]],
      }),
      'sentence_bert_config.json': { max_seq_length: 2, do_lower_case: true },
      'config_sentence_transformers.json': {
        prompts: { query: 'A', passage: 'b' },
        default_prompt_name: 'query',
        truncate_dim: 2,
      },
    });
    const vector = (last: number[]) =>
      near(unit([last[0] + 0.5, mean[0], mean[1]].map(Math.tanh)).slice(0, 2));
    expect((await embed({ input: ['B', 'BC'] })).data).toEqual([
      { object: 'embedding', index: 0, embedding: vector(b) },
      { object: 'embedding', index: 1, embedding: vector(b), truncated: true },
    ]);
    expect((await embed({ input: 'a', prompt_name: 'passage' })).data[0].embedding).toEqual(
      vector(a),
    );
    expect((await embed({ prompt_name: 'title' })).error.param).toBe('prompt_name');
    expect((await embed({ input: 'bc', truncate: false })).error.message).toMatch(/the 2 tokens/);
  });

  test('leaves the prompt out of the pooling where the model says so', async () => {
    await add({
      ...recipe({ pooling_mode: 'mean', include_prompt: false }),
      'config_sentence_transformers.json': { prompts: { q: 'xy' }, default_prompt_name: 'q' },
    });
    expect((await embed({})).data[0].embedding).toEqual(near(mean));
  });

  test('reads the description that the first release stored for an encoder', async () => {
    const { manifest, blobs } = await importHere(folderOf({}));
    const { tokenizer, tokenizer_config, output, max_tokens } = manifest.embedding;
    const embedding = {
      tokenizer,
      tokenizer_config,
      output,
      max_tokens,
      pooling: 'mean',
      normalize: true,
    };
    const stored = Buffer.from(JSON.stringify({ ...manifest, version: 1, embedding }));
    const upgraded = await upgradeManifest(stored, blobs);
    expect(parseManifest('', upgraded!).embedding).toEqual(manifest.embedding);
  });

  test("a member gets the modules' weights with an encoder that a peer shares", async () => {
    const owner = await openHost();
    await owner.call('add', { source: folderWith(denseEncoder()), name: 'sums', private: false });
    const member = await openLender(owner);
    const embeddings = async () =>
      (await member.call('embed', { model: 'sums', inputs: ['a'] })).embeddings;
    await expect.poll(embeddings).toEqual([near([a.reduce((total, value) => total + value)])]);
  });

  test('gives none rather than wrong ones where a step of the recipe is missing', async () => {
    const { notes } = await add(recipe({ pooling_mode: 'mean' }, 'LSTM'));
    expect(notes).toContainEqual(expect.stringMatching(/no embeddings: .* its LSTM module/));
    expect((await embed({})).error).toMatchObject({
      code: 'wrong_model_kind',
      message: expect.stringMatching(/LSTM/),
    });
  });

  const withDense = (config: object, more = {}) => ({
    ...recipe({}, 'Dense'),
    '1_Dense/config.json': { in_features: 4, out_features: 2, ...config },
    ...more,
  });
  test.each([
    [recipe({ pooling_mode: 'median' }), /"median"/],
    [recipe({ pooling_mode_median_tokens: true }), /"pooling_mode_median_tokens"/],
    [withDense({ activation_function: 'torch.nn.PReLU' }), /PReLU/],
    [withDense({ module_input_name: 'token_embeddings' }), /"module_input_name"/],
    [withDense({}, { '1_Dense/pytorch_model.bin': 'x' }), /pytorch_model.bin/],
    [withDense({}), /1_Dense\/model.safetensors is missing/],
    [{ 'modules.json': [{ path: '', type: 'custom.Transformer' }] }, /custom.Transformer/],
    [
      { ...recipe({}), 'sentence_bert_config.json': { modality_config: { message: {} } } },
      /"modality_config"/,
    ],
    [
      { ...recipe({}), 'config_sentence_transformers.json': { model_type: 'SparseEncoder' } },
      /SparseEncoder/,
    ],
  ])('names what it does not serve: %#', async (files, cause) => {
    const { manifest } = await importHere(folderOf(files));
    expect(manifest.embedding).toBeUndefined();
    expect(manifest.notes.at(-1)).toMatch(cause);
  });
});
