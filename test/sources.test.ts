// What import takes from a source, what it asks, and what it says of the rest.
import fs from 'node:fs';
import path from 'node:path';
import { zipSync } from 'fflate';
import { describe, expect, test } from 'vitest';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { folderWith } from './support/folders.ts';
import { dense, randomTensor } from './support/graphs.ts';
import { importHere } from './support/import-here.ts';
import { safetensors, tinyCheckpoint, type Weights } from './support/tiny-checkpoint.ts';

type Files = Parameters<typeof folderWith>[0];

const checkpoint = ({ config = {}, ...options }: Parameters<typeof tinyCheckpoint>[0] = {}) =>
  tinyCheckpoint({ config: { num_hidden_layers: 1, ...config }, ...options });
const under = (folder: string, files: Files) =>
  Object.fromEntries(Object.entries(files).map(([name, file]) => [`${folder}/${name}`, file]));
const add = (files: Files, options = {}, named = '') =>
  importHere(path.join(folderWith(files, 'shelf'), named), options);
const refusal = (...parameters: Parameters<typeof add>) =>
  add(...parameters).then(
    () => expect.unreachable(),
    (error) => error,
  );
const picksOf = ({ code, proposal }) => [code, ...proposal.choices.map(({ pick }) => pick)];

const reverse = (weights: Weights) => Object.values(weights).forEach((w) => w.values.reverse());
const RIGHT = checkpoint();
const OTHER = checkpoint({ edit: reverse });
const OTHER_SHARDS = checkpoint({ edit: reverse, shards: 2 });
const INDEX = 'model.safetensors.index.json';
const [rightId, otherId] = [(await add(RIGHT)).id, (await add(OTHER)).id];
const otherGraph = () => dense(inlineTensor(randomTensor('w', [64, 64], 9)));

describe("a checkpoint's weights are those that transformers would load", () => {
  const variant = { 'model.fp16.safetensors': OTHER['model.safetensors'] };
  const without = (files: Files, name: string) =>
    Object.fromEntries(Object.entries(files).filter(([other]) => other !== name));

  test.each([
    ['old shards', { ...OTHER_SHARDS, ...RIGHT }, /model-00001-of-00002.safetensors/],
    ['a variant', { ...variant, ...RIGHT }, /model.fp16.safetensors/],
    ['a variant beside shards', { ...variant, ...checkpoint({ shards: 3 }) }, /fp16/],
    ['shards of another count', { ...OTHER_SHARDS, ...checkpoint({ shards: 3 }) }, /of-00002/],
    ["a trainer's steps", { ...under('checkpoint-5', OTHER), ...RIGHT }, /checkpoint-5\/model/],
    ['a GGUF file', { 'q4.gguf': 'GGUF', ...RIGHT }, /q4.gguf/],
    [
      'weights that the config does not name',
      {
        ...checkpoint({ edit: reverse, config: { transformers_weights: 'new.safetensors' } }),
        'new.safetensors': RIGHT['model.safetensors'],
      },
      /: model.safetensors/,
    ],
  ])('and the import names what it leaves: %s', async (_, files, left) => {
    expect(await add(files)).toMatchObject({ id: rightId, notes: [expect.stringMatching(left)] });
  });

  test.each([
    ['an old index', { [INDEX]: OTHER_SHARDS[INDEX], ...RIGHT }],
    ['shards without an index', without(checkpoint({ shards: 3 }), INDEX)],
  ])('%s', async (_, files) => {
    expect(await add(files)).toMatchObject({ id: rightId, notes: [] });
  });

  test.each(['model.fp16.safetensors', 'model-00002-of-00002.safetensors'])(
    'unless %s is named',
    async (name) => {
      const files = { ...variant, ...OTHER_SHARDS, ...checkpoint({ shards: 3 }) };
      expect((await add(files, {}, name)).id).toBe(otherId);
    },
  );

  test('and with none that it would load, the owner is asked', async () => {
    const files = { ...without(RIGHT, 'model.safetensors'), ...variant, 'a.safetensors': 'x' };
    expect(picksOf(await refusal(files))).toEqual([
      'choice_needed',
      'a.safetensors',
      'model.fp16.safetensors',
    ]);
  });

  test('tied tensors may have either name', async () => {
    const config = { tie_word_embeddings: true };
    const asHead = (weights: Weights) => {
      weights['lm_head.weight'] = weights['model.embed_tokens.weight'];
      delete weights['model.embed_tokens.weight'];
    };
    expect((await add(checkpoint({ config, edit: asHead }))).id).toBe(
      (await add(checkpoint({ config }))).id,
    );
  });

  const vector = { shape: [64], values: new Float32Array(64).fill(1) };
  test.each([
    [{ edit: (w) => (w['norm.weight'] = vector) }, /"norm.weight" twice/],
    [{ edit: (w) => (w['model.layers.0.self_attn.o_proj.bias'] = vector) }, /o_proj.bias/],
    [{ config: { rope_parameters: { full_attention: { rope_theta: 5 } } } }, /full_attention/],
    [{ config: { layer_types: ['chunked_attention'] } }, /"layer_types"/],
  ])('what has no one reading is refused by name: %#', async (options, message) => {
    expect((await refusal(checkpoint(options))).message).toMatch(message);
  });
});

test.each([
  [{ do_sample: true, temperature: 0.5, top_p: null }, { temperature: 0.5, top_k: 50 }, []],
  [{ do_sample: true, top_k: -1 }, { top_k: 0 }, []],
  [
    { top_k: 5, repetition_penalty: 2, num_beams: 1 },
    { temperature: 0, repetition_penalty: 2 },
    [],
  ],
  [{ no_repeat_ngram_size: 3 }, { temperature: 0 }, [expect.stringMatching(/no_repeat_ngram/)]],
])(
  'the generation config %j is read, in its own file or in config.json',
  async (config, sampling, notes) => {
    for (const files of [{ ...RIGHT, 'generation_config.json': config }, checkpoint({ config })]) {
      const { manifest } = await add(files);
      expect([manifest.sampling, manifest.notes.slice(1)]).toEqual([sampling, notes]);
    }
  },
);

describe('a source with several models', () => {
  const graphs = {
    ...under('cats', { 'onnx/model.onnx': dense(), 'config.json': {} }),
    ...under('dogs', { 'onnx/model.onnx': otherGraph(), 'config.json': {} }),
  };
  const staged = {
    'a.onnx': dense(),
    'stagecoach.json': {
      version: 1,
      stages: { a: { graph: 'a.onnx' } },
      edges: [
        { from: 'input.x', to: 'a.x' },
        { from: 'a.y', to: 'output.y' },
      ],
    },
  };
  const genai = {
    'model.onnx': dense(),
    'genai_config.json': { model: { decoder: { filename: 'model.onnx' } } },
  };

  test.each([
    [{ ...under('a', RIGHT), ...under('b', OTHER) }, ['a', 'b']],
    [{ ...under('a', RIGHT), 'net.onnx': dense() }, ['net.onnx', 'a']],
    [{ ...under('a', staged), ...under('b', RIGHT) }, ['a/stagecoach.json', 'b']],
    [{ ...under('a', staged), ...under('b', staged) }, ['a/stagecoach.json', 'b/stagecoach.json']],
    [{ ...under('a', genai), ...under('b', genai) }, ['a', 'b', '.']],
    [graphs, ['cats', 'dogs', '.']],
  ])('asks which, and each answer leads on: %#', async (files, picks) => {
    expect(picksOf(await refusal(files))).toEqual(['choice_needed', ...picks]);
    for (const pick of picks.filter((pick) => pick !== '.')) await add(files, { pick });
    if (picks.includes('.'))
      expect((await refusal(files, { pick: '.' })).code).toBe('manifest_needed');
  });

  test('gives the picked one under its own name, from a zip too', async () => {
    const bytes = (file) => (file instanceof Uint8Array ? file : Buffer.from(JSON.stringify(file)));
    const entries = Object.entries({ ...under('top/a', RIGHT), ...under('top/b', OTHER) });
    const zip = { 'z.zip': zipSync(Object.fromEntries(entries.map(([n, f]) => [n, bytes(f)]))) };
    expect(picksOf(await refusal(zip, {}, 'z.zip'))).toEqual(['choice_needed', 'top/a', 'top/b']);
    expect(await add(zip, { pick: 'top/b' }, 'z.zip')).toMatchObject({ id: otherId, name: 'b' });
  });

  test.each([
    ['../elsewhere', 'path_escapes_model'],
    ['birds', 'file_unreadable'],
  ])('refuses the pick %s', async (pick, code) => {
    expect((await refusal(graphs, { pick })).code).toBe(code);
  });

  test("names the snapshots of Hugging Face's cache, from any of its folders", async () => {
    const [old, main] = ['a', 'b'].map((digit) => digit.repeat(40));
    const home = folderWith({
      'hub/models--acme--net/blobs/1': otherGraph(),
      'hub/models--acme--net/blobs/2': dense(),
      'hub/models--acme--net/refs/main': main,
    });
    const repository = path.join(home, 'hub/models--acme--net');
    for (const [index, revision] of [old, main].entries()) {
      const folder = path.join(repository, 'snapshots', revision, 'onnx');
      fs.mkdirSync(folder, { recursive: true });
      fs.symlinkSync(`../../../blobs/${index + 1}`, path.join(folder, 'model.onnx'));
    }
    const { id } = await add({ 'net.onnx': dense() });
    for (const source of [home, `${home}/hub`, repository, `${repository}/snapshots`]) {
      const { choices } = (await importHere(source).catch((error) => error)).proposal;
      expect(choices).toHaveLength(2);
      if (source === home) expect(choices[1].label).toBe('acme/net at bbbbbbb (main)');
      expect(await importHere(source, { pick: choices[1].pick })).toMatchObject({
        id,
        name: 'net',
      });
    }
  });

  test('says what a stage graph leaves out, and which folder was not looked into', async () => {
    const folder = folderWith({ ...staged, 'b.onnx': dense() });
    fs.symlinkSync(folderWith(RIGHT), path.join(folder, 'linked'));
    expect((await importHere(folder)).notes).toEqual([
      expect.stringMatching(/left out: b.onnx/),
      expect.stringMatching(/not looked into: linked/),
    ]);
  });
});

describe('an adapter', () => {
  const adapter = {
    'adapter_config.json': { peft_type: 'LORA', base_model_name_or_path: 'acme/base' },
    'adapter_model.safetensors': safetensors({ a: { shape: [1], values: Float32Array.of(1) } }),
  };

  test.each([
    ['in its folder', { ...RIGHT, ...adapter }, '.'],
    ['below it', { ...RIGHT, ...under('lora', adapter) }, '.'],
    ['in the next folder', { ...under('base', RIGHT), ...under('lora', adapter) }, 'base'],
  ])('beside its base, %s, is left out only if the owner says so', async (_, files, pick) => {
    const error = await refusal(files);
    expect([error.message, ...picksOf(error)]).toEqual([
      expect.stringMatching(/adapter_config.json/),
      'choice_needed',
      pick,
    ]);
    expect((await add(files, { pick })).id).toBe(rightId);
  });

  test('is mentioned when the weights beside it are named, and refused alone', async () => {
    expect((await add({ ...RIGHT, ...adapter }, {}, 'model.safetensors')).notes).toEqual([
      expect.stringMatching(/without the adapter/),
    ]);
    for (const named of ['', ...Object.keys(adapter)])
      expect((await refusal(adapter, {}, named)).message).toMatch(/adapter for acme\/base/);
  });
});

test('a sentence-transformers checkpoint is not taken for a language model', async () => {
  const files = { ...RIGHT, 'modules.json': [] };
  expect((await refusal(files)).message).toMatch(/"modules.json"/);
  expect((await add(files, { pick: 'model.safetensors' })).id).toBe(rightId);
});

test.each([
  ['cats/out/model.onnx', {}, 'cats'],
  ['cats/onnx/model_fp16.onnx', {}, 'cats'],
  ['cats/checkpoint-500/model.onnx', {}, 'cats-checkpoint-500'],
  ['Downloads/model_cats.onnx', {}, 'model_cats'],
  ['Downloads/model.onnx', { _name_or_path: 'acme/cats', model_type: 'vit' }, 'cats'],
  ['tmp/out/model.onnx', { _name_or_path: './out', model_type: 'vit' }, 'vit'],
  ['tmp/model.onnx', {}, 'x-to-y'],
])('%s, with the config %j, is called %s', async (file, config, name) => {
  const files = { [file]: dense(), [`${path.posix.dirname(file)}/config.json`]: config };
  expect((await add(files, {}, file)).name).toBe(name);
  expect((await add(files, {}, path.dirname(file))).name).toBe(name);
});
