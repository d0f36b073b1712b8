// Language models as they are published for NPUs. The answers are onnxruntime-genai's.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { sha256 } from '../src/main/models/blobs.ts';
import { makeNode } from '../src/main/models/nodes.ts';
import { checkPeerManifest } from '../src/main/models/peer-graph.ts';
import { folderWith } from './support/folders.ts';
import { startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import {
  editedGraph,
  FORMS,
  intelFiles,
  pipelineFiles,
  qualcommFiles,
  wrapped,
} from './support/pipelines.ts';

const { host, call, greedy, close } = await startHost();
afterAll(close);

const inFolder = (folder: string, files: object) =>
  Object.fromEntries(Object.entries(files).map(([name, file]) => [`${folder}/${name}`, file]));

test.each(Object.keys(FORMS))("the form %s gives genai's tokens", async (form) => {
  const { name, notes } = await call('add', { source: folderWith(pipelineFiles(form), form) });
  expect([name, notes]).toEqual([form, [expect.stringContaining('as they were published')]]);
  const { answers } = FORMS[form];
  const together = answers.map(({ prompt_ids: prompt }) => greedy(form, prompt, 12));
  expect(await Promise.all(together)).toEqual(answers.map(({ output_ids: ids }) => ids));
  // These go on from the prefix cache. The last one's chunk would reach past the context.
  for (const { prompt_ids: prompt, output_ids: ids } of answers) {
    expect(await greedy(form, [...prompt, ...ids.slice(0, 2)], 1)).toEqual([ids[2]]);
    expect(await greedy(form, [...prompt, ...ids.slice(0, 9)], 3)).toEqual(ids.slice(9));
  }
  const { prompt_ids: prompt, output_ids: ids } = answers.at(-1);
  const text = [...prompt, ...(await greedy(form, prompt, 19))];
  expect(text.slice(prompt.length, -7)).toEqual(ids);
  await call('unload', { model: form });
  expect(await greedy(form, text.slice(0, -1), 1)).toEqual(text.slice(-1));
  await call('unload', { model: form });
});

describe('the choice among files', () => {
  const kindOf = async (source: string, options = {}) => {
    const { manifest } = await importHere(source, options);
    return manifest.blocks[0].pipeline ? 'pipeline' : manifest.kind;
  };

  test('any graph of a pipeline stands for the whole', async () => {
    const folder = folderWith(pipelineFiles());
    for (const file of ['genai_config.json', 'iterator_1.onnx'])
      expect(await kindOf(path.join(folder, file))).toBe('pipeline');
  });

  test('a variant for any PC comes first, and between two pipelines the owner chooses', async () => {
    const npu = inFolder('npu/qnn-int4', qualcommFiles());
    expect(await kindOf(folderWith(npu))).toBe('pipeline');
    const cpu = inFolder('cpu_and_mobile/cpu-int4', {
      'model.onnx': pipelineFiles()['lm_head.onnx'],
    });
    const both = folderWith({ ...npu, ...cpu });
    expect(await kindOf(both)).toBe('graph');
    expect(await kindOf(both, { pick: 'npu' })).toBe('pipeline');
    const two = folderWith({ ...npu, ...inFolder('npu/qnn-int8', pipelineFiles()) });
    await expect(kindOf(two)).rejects.toMatchObject({
      code: 'choice_needed',
      proposal: { choices: [{ pick: 'npu/qnn-int4' }, { pick: 'npu/qnn-int8' }] },
    });
  });
});

test('a model for another device says so when it is added and when it is used', async () => {
  const source = folderWith(qualcommFiles(), 'snapdragon');
  const added = await call('add', { source, private: false });
  expect(added).toMatchObject({
    compiled_for: [{ provider: 'QNNExecutionProvider', device: 'npu' }],
    private: true,
  });
  expect(added.notes[0]).toMatch(/can't run here now.*Qualcomm's NPU.*GGUF/);
  await expect(greedy('snapdragon', [1, 2], 1)).rejects.toMatchObject({
    code: 'no_runnable_device',
    message: expect.stringMatching(/compiled for Qualcomm's NPU, and no such device/),
    remedy: expect.stringContaining('GGUF'),
  });
  await expect(call('share', { model: 'snapdragon', private: false })).rejects.toThrow(
    /can't be shared/,
  );
  const { manifest } = await host.store.model('snapdragon');
  expect(() => checkPeerManifest(manifest)).toThrow(/pipeline/);
});

test("Intel's form keeps its IR, and takes no longer text than its NPU compiles a prompt for", async () => {
  const files = intelFiles();
  const { manifest } = await importHere(folderWith(files));
  expect(manifest).toMatchObject({
    context_limit: 56,
    blocks: [{ pipeline: { cache: 'provider' } }],
  });
  expect(manifest.blocks[0].weights.map(({ hash }) => hash)).toEqual(
    ['xml', 'bin'].map((type) => sha256(files[`openvino_model.${type}`])),
  );
});

test('the context ends where the rotary tables do, whatever the config says', async () => {
  const files = pipelineFiles();
  files['genai_config.json'].model.context_length = 131_072;
  expect((await importHere(folderWith(files))).manifest.context_limit).toBe(60);
});

const olive = (edit) => pipelineFiles('olive', edit);
const single = (options: object, graph = (bytes) => bytes) => {
  const files = olive((decoder) => {
    Object.assign(decoder, { filename: 'model.onnx', pipeline: [], session_options: options });
  });
  files['genai_config.json'].model.type = 'llama';
  return { ...files, 'model.onnx': graph(files['iterator_0.onnx']) };
};
const withAmdOperator = (bytes) =>
  editedGraph(bytes, ({ graph }) => graph.node.push(makeNode('com.ryzenai:SSMLP', [], ['y'])));
const withTwoPaths = editedGraph(qualcommFiles()['context_0.onnx'], ({ graph }) => {
  graph.node[0].attribute.push(...makeNode('', [], [], { ep_cache_context: '../x' }).attribute);
});

test.each([
  [
    "AMD's hybrid form",
    single({ provider_options: [{ RyzenAI: { external_data_file: 'model_jit.pb.bin' } }] }),
    /Ryzen AI models/,
  ],
  ["AMD's older form", single({ custom_ops_library: 'onnx_custom_ops.dll' }), /Ryzen AI models/],
  ["AMD's operators", single({}, withAmdOperator), /SSMLP of AMD's own/],
  ["Qualcomm's Genie", single({ provider_options: [{ QNN: { genie_model: 'True' } }] }), /Genie/],
  ['a graph outside', olive((_, { lm_head }) => (lm_head.filename = '../a.onnx')), /outside/],
  ['code outside', qualcommFiles('..\\context.bin'), /outside/],
  ['a second path', { ...qualcommFiles(), 'context_0.onnx': withTwoPaths }, /attribute twice/],
  ['missing code', qualcommFiles('other.bin'), /"other.bin", which is missing/],
  [
    'an IR without weights',
    { ...single({}, (bytes) => wrapped(bytes, 'OpenVINO', 'model.xml')), 'model.xml': '<net/>' },
    /"model.bin", which is missing/,
  ],
  ['a missing graph', olive((_, { lm_head }) => (lm_head.filename = 'a.onnx')), /"a.onnx", which/],
  [
    'a broken chain',
    olive((_, { iterator_0 }) => (iterator_0.run_on_token_gen = false)),
    /single token, nothing supplies the input "hidden_between" of iterator_1.onnx/,
  ],
  [
    'another window',
    olive((decoder) => (decoder.sliding_window.window_size = 16)),
    /context_0.onnx takes 8 tokens, but would get 16/,
  ],
  ['too few layers', olive((decoder) => (decoder.num_hidden_layers = 1)), /past_key_values.1.key/],
])('%s is refused with the cause', async (_, files, cause) => {
  const folder = folderWith(files);
  const graph = path.join(folder, 'model.onnx');
  await expect(importHere(fs.existsSync(graph) ? graph : folder)).rejects.toThrow(cause);
});
