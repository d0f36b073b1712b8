import fs from 'node:fs';
import path from 'node:path';
import { afterAll, expect, onTestFinished, test, vi } from 'vitest';
import { Blobs } from '../src/main/models/blobs.ts';
import { blobsOfBlocks, totalBytes } from '../src/main/models/manifest.ts';
import { architectureOf } from '../src/main/models/families/architecture.ts';
import { SMALL_DECODER, writeRandomCheckpoint } from '../src/main/models/families/random.ts';
import { convertCheckpoint } from '../src/main/models/sources/checkpoint.ts';
import { FolderFiles } from '../src/main/models/sources/model-files.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { openHost, startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { LONG, REFERENCE } from './support/reference.ts';
import { HYBRIDS, tinyCheckpoint, VARIANTS, WINDOWED } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { host, call, greedy, close } = await startHost();
afterAll(close);

const answers = { ...REFERENCE.tiny, ...REFERENCE.hybrids, ...REFERENCE.windowed };

test.each(Object.entries({ ...VARIANTS, ...HYBRIDS, ...WINDOWED }))(
  '%s equals transformers',
  async (variant, options) => {
    await call('add', {
      source: folderWith(tinyCheckpoint(options)),
      name: 'tiny',
      quantize: 'none',
    });
    for (const { prompt_ids, output_ids } of answers[variant]) {
      expect(await greedy('tiny', prompt_ids, output_ids.length)).toEqual(output_ids);
    }
  },
);

test('three workers give the tokens of one, also for more requests at once than there are slots', async () => {
  const host = await openHost({ stages: 3, parallel: 3 });
  await host.call('add', { source: tinyLlama(), quantize: 'none' });
  const cases = [...REFERENCE.tiny.llama, ...REFERENCE.tiny.llama];
  const answers = await Promise.all(
    cases.map(({ prompt_ids }) => host.greedy('tiny', prompt_ids, 24)),
  );
  expect(answers).toEqual(cases.map(({ output_ids }) => output_ids));
  const { stages } = await host.status();
  expect(stages.map(({ layers }) => layers)).toEqual([
    [0, 2],
    [2, 4],
    [4, 6],
  ]);
  expect(new Set(stages.map(({ pid }) => pid)).size).toBe(3);
  expect(stages.map((stage) => stage.active_sequences)).toEqual([0, 0, 0]);
  // Fewer runs than tokens: the steps were batched.
  expect(stages[0].runs).toBeLessThan(cases.length * 24);
});

test('quantised models are smaller, and mostly agree with float32', async () => {
  const sizes = [];
  const firstTokens = [];
  for (const quantization of ['none', 'int8', 'int4'] as const) {
    const { name } = await call('add', { source: tinyLlama(), quantize: quantization });
    // In a model this small, the graphs would outweigh the matrices.
    const { blocks } = (await host.store.model(name)).manifest;
    const graphs = blocks.map(({ graph }) => graph);
    sizes.push(totalBytes(blobsOfBlocks(blocks)) - totalBytes(graphs));
    const tokens = [];
    for (let length = 1; length <= 60; length++)
      tokens.push(...(await greedy(name, LONG.prompt_ids.slice(0, length), 1)));
    firstTokens.push(tokens);
  }
  const agreement = (tokens: number[]) =>
    tokens.filter((token, index) => token === firstTokens[0][index]).length / tokens.length;
  expect(sizes[1]).toBeLessThan(sizes[0] * 0.4);
  expect(sizes[2]).toBeLessThan(sizes[1] * 0.8);
  // By chance it would be 1 in 260. Random weights have no margin, so real models agree more.
  expect(agreement(firstTokens[1])).toBeGreaterThan(0.75);
  expect(agreement(firstTokens[2])).toBeGreaterThan(0.25);
});

const withConfig = (changes: object) =>
  tinyLlama({ 'config.json': { ...tinyCheckpoint()['config.json'], ...changes } });

test.each([
  [{ model_type: 'gemma' }, 'architecture_unsupported', /"model_type" to "gemma"/],
  [{ is_causal: false }, 'architecture_unsupported', /"is_causal"/],
  [{ hidden_act: 'gelu' }, 'architecture_unsupported', /"hidden_act"/],
  [
    { rope_scaling: { rope_type: 'dynamic', factor: 4 } },
    'architecture_unsupported',
    /"rope_scaling.rope_type" to "dynamic"/,
  ],
  [{ partial_rotary_factor: 0.5 }, 'architecture_unsupported', /"partial_rotary_factor"/],
  [
    { quantization_config: { quant_method: 'awq' } },
    'weight_format_unsupported',
    /quantization_config/,
  ],
  [{ hidden_size: 'wide' }, 'config_unreadable', /"hidden_size"/],
  [{ num_hidden_layers: 7 }, 'file_damaged', /"layers.6.input_layernorm.weight" is missing/],
  [{ num_hidden_layers: 5 }, 'architecture_unsupported', /"layers.5/],
  [{ intermediate_size: 96 }, 'file_damaged', /has the shape \[128, 64\]/],
])('a config with %j is refused by name', async (changes, code, message) => {
  await expect(call('add', { source: withConfig(changes) })).rejects.toMatchObject({
    code,
    message: expect.stringMatching(message),
  });
});

test.each([
  ['qwen3_5', { attn_output_gate: false }],
  ['qwen3_5', { output_gate_type: 'sigmoid' }],
  ['qwen3_5', { linear_num_key_heads: 3 }],
  ['qwen3_5', { num_key_value_heads: 3 }],
  ['qwen3_5', { layer_types: ['linear_attention'] }],
  ['qwen3_5', { partial_rotary_factor: 2, rope_parameters: null }],
  ['lfm2', { layer_types: Array(6).fill('sliding_attention') }],
  ['lfm2', { block_use_swiglu: false }],
])('%s with %j is refused by name', (family, changes) => {
  const config = { ...tinyCheckpoint(HYBRIDS[family])['config.json'], ...changes };
  expect(() => architectureOf(config)).toThrow(`sets "${Object.keys(changes)[0]}"`);
});

test('a text model nested beside a vision tower has its own context, and says what was left out', async () => {
  const files = tinyCheckpoint(HYBRIDS['qwen3_5 as published, beside a vision tower']);
  const { manifest } = await importHere(folderWith(files));
  expect(manifest).toMatchObject({ context_limit: 1024, hidden_size: 64, batches: true });
  expect(manifest.notes).toEqual([
    expect.stringContaining('left out its multi-token prediction head and its vision tower'),
  ]);
});

test.each(['qwen3_5', 'lfm2'])(
  'a random checkpoint of %s has the tensors that import needs',
  async (family) => {
    const folder = newFolder();
    writeRandomCheckpoint(folder, { ...SMALL_DECODER, ...HYBRIDS[family].config });
    const { manifest } = await importHere(folder);
    expect(manifest.blocks.map(({ state }) => state[0]?.kind)).toEqual([
      undefined,
      'recurrent',
      'recurrent',
      'kv',
      'recurrent',
      undefined,
    ]);
  },
);

test('a truncated checkpoint and a missing shard are named', async () => {
  const cut = (tinyCheckpoint()['model.safetensors'] as Uint8Array).subarray(0, 100_000);
  await expect(call('add', { source: tinyLlama({ 'model.safetensors': cut }) })).rejects.toThrow(
    /"model.safetensors".*truncated/,
  );
  const sharded = tinyCheckpoint({ shards: 2 });
  delete sharded['model-00002-of-00002.safetensors'];
  await expect(call('add', { source: folderWith(sharded) })).rejects.toThrow(
    /"model-00002-of-00002.safetensors", which is missing/,
  );
});

test('a download that resumes asks for no disk for the files that it has converted', async () => {
  const [folder, results] = [folderWith(tinyCheckpoint({ shards: 3 })), newFolder()];
  const convert = (kept: string) => {
    const files = new FolderFiles(folder);
    files.folderForResults = (name) => path.join(kept, name);
    const job = { files, blobs: new Blobs(newFolder()), report() {} };
    return convertCheckpoint(job, 'model.safetensors.index.json', 'none');
  };
  await convert(results);
  // That leaves room for the rotary tables, and not for the weights.
  const disk = vi.spyOn(fs, 'statfsSync').mockReturnValue({ bavail: 300_000, bsize: 1 });
  onTestFinished(() => disk.mockRestore());
  await expect(convert(newFolder())).rejects.toMatchObject({ code: 'disk_full' });
  await convert(results);
});
