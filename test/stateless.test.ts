// The families without state, against transformers' recorded outputs.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { Blobs } from '../src/main/models/blobs.ts';
import { composeAsStored, composeFor } from '../src/main/models/lower/for-device.ts';
import { parseManifest } from '../src/main/models/manifest.ts';
import { graphOf } from '../src/main/models/ports.ts';
import { decodeModel } from '../src/main/models/serialization.ts';
import { importModel } from '../src/main/models/sources/import-model.ts';
import { numbersOf } from '../src/shared/tensor-values.ts';
import { findTensor } from '../src/shared/tensor.ts';
import { loadInto, startWorker } from './support/device-stage.ts';
import { folderWith, newFolder, ROOT } from './support/folders.ts';
import { dense } from './support/graphs.ts';
import { importHere } from './support/import-here.ts';
import { inputsOf, STATELESS, statelessFiles } from './support/tiny-stateless.ts';

const RECORDED = JSON.parse(
  fs.readFileSync(path.join(ROOT, 'test/fixtures/stateless.json'), 'utf8'),
);
const NPU = { ep: 'other', type: 'npu' } as const;

const worker = await startWorker();
afterAll(() => worker.retire());

const stagingFolder = newFolder();
const blobs = new Blobs(path.join(stagingFolder, 'blobs'));

async function imported(name: string, quantize?: 'int8') {
  const folders = { stagingFolder, downloadFolder: stagingFolder, storeFolder: stagingFolder };
  const source = folderWith(statelessFiles(name));
  const { id } = await importModel({ source, quantize, ...folders }, () => {});
  return parseManifest(id, await blobs.read(id));
}

/** Runs stages one after the other. The result is the largest error, as a share of the largest value. */
async function errorOf(name: string, stages) {
  const tensors = inputsOf(name);
  for (const composed of stages) {
    const stage = await loadInto(worker, blobs, composed, { ep: 'cpu', intra_op_num_threads: 1 });
    const ports = graphOf(await decodeModel(composed.graphs[0])).input;
    tensors.push(...(await stage.run(ports.map((port) => findTensor(tensors, port.name)))));
  }
  const { name: port, shape, step, values } = RECORDED[name];
  const output = findTensor(tensors, port);
  expect(output.shape).toEqual(shape);
  const got = numbersOf(output);
  const errors = values.map((value, index) => Math.abs(got[index * step] - value));
  return Math.max(...errors) / Math.max(...values.map(Math.abs));
}

const partOf = (start: number, end: number) => ({ start, end, context: 1, slots: 1 });

test.each(Object.keys(STATELESS))(
  "%s gives transformers' output whole, in three stages, and as an NPU gets it",
  async (name) => {
    const manifest = await imported(name);
    const count = manifest.blocks.length;
    // Reservations go by the largest tensor of one token, which is the MLP's.
    if (STATELESS[name].inputs.values.input_ids)
      expect(manifest).toMatchObject({ whole: { footprint: { tensor_bytes: 4 * 64 } } });
    const stagesOf = (...cuts: number[]) =>
      Promise.all(
        [0, ...cuts].map((start, index) =>
          composeAsStored(blobs, manifest, partOf(start, cuts[index] ?? count)),
        ),
      );
    expect(await errorOf(name, await stagesOf())).toBeLessThan(1e-5);
    const thirds = [1, 2].map((share) => Math.round((share * count) / 3));
    expect(await errorOf(name, await stagesOf(...thirds))).toBeLessThan(1e-5);

    const shapes = Object.fromEntries(
      inputsOf(name).map((input) => [input.name, [...input.shape]]),
    );
    const lowered = await composeFor(blobs, manifest, partOf(0, count), NPU, shapes);
    const { node } = graphOf(await decodeModel(lowered.graphs[0]));
    expect(node.filter(({ domain }) => domain !== '')).toEqual([]);
    expect(await errorOf(name, [lowered])).toBeLessThan(1e-5);
  },
);

test.each(['bert', 'vit-classes'])('%s stays close at int8', async (name) => {
  const manifest = await imported(name, 'int8');
  const whole = await composeAsStored(blobs, manifest, partOf(0, manifest.blocks.length));
  const error = await errorOf(name, [whole]);
  expect(error).toBeGreaterThan(1e-4);
  expect(error).toBeLessThan(0.05);
});

describe('an import', () => {
  const add = (files, options = {}) => importHere(folderWith(files), options);
  const ones = (...shape: number[]) => ({
    shape,
    values: new Float32Array(shape.reduce((a, b) => a * b)).fill(1),
  });

  test.each([
    ['bert', { position_embedding_type: 'relative_key' }],
    ['bert', { is_decoder: true }],
    ['bert', { hidden_act: 'mish' }],
    ['bert', { num_attention_heads: 5 }],
    ['bert', { architectures: ['BertForQuestionAnswering'] }],
    ['bert', { architectures: ['BertLMHeadModel'] }],
    ['bert', { auto_map: { AutoModel: 'own.Model' } }],
    ['bert', { model_type: 'detr' }],
    ['distilbert-sequence', { activation: 'mish' }],
    ['mpnet', { relative_attention_num_buckets: 64 }],
    ['vit', { head_dim: 16 }],
    ['resnet-basic', { layer_type: 'preactivation' }],
  ])('of %s refuses %j by name, or takes the export beside it', async (name, settings) => {
    const files = statelessFiles(name, settings);
    await expect(add(files)).rejects.toMatchObject({
      code: 'architecture_unsupported',
      message: expect.stringContaining(`sets "${Object.keys(settings)[0]}"`),
      remedy: expect.stringContaining('optimum-cli export onnx'),
    });
    const { manifest } = await add({ ...files, 'onnx/model.onnx': dense() });
    expect(manifest).toMatchObject({ inputs: [{ name: 'x' }] });
  });

  test('builds from the checkpoint where it can, though an export lies beside it', async () => {
    const files = statelessFiles('vit');
    const { id, notes } = await add({ ...files, 'onnx/model.onnx': dense() });
    expect(id).toBe((await add(files)).id);
    expect(notes).toEqual([expect.stringContaining('onnx/model.onnx')]);
  });

  test.each([
    [{ num_hidden_layers: 3 }, {}, /"layers.2.attention.self.query.weight" is missing/],
    [{ num_hidden_layers: 1 }, {}, /"layers.1.* that its config.json does not call for/],
    [{ id2label: { 0: 'one' } }, {}, /"classifier.weight" has the shape \[3, 32\]/],
    [{}, { 'crf.transitions': ones(3, 3) }, /"crf.transitions" that its config/],
    [{}, { 'embeddings.LayerNorm.gamma': ones(32) }, /"embeddings.LayerNorm.weight" twice/],
  ])("names a tensor that doesn't fit its config (%#)", async (settings, tensors, message) => {
    await expect(add(statelessFiles('bert-sequence', settings, tensors))).rejects.toThrow(message);
  });

  test('refuses a --quantize that would do harm or nothing', async () => {
    await expect(add(statelessFiles('bert'), { quantize: 'int4' })).rejects.toThrow(/int4 is for/);
    await expect(add(statelessFiles('resnet-basic'), { quantize: 'int8' })).rejects.toThrow(
      /would change nothing/,
    );
  });
});
