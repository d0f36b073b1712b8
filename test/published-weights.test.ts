// However a checkpoint stores its weights, the same values must give the same model.
import fs from 'node:fs';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { Blobs } from '../src/main/models/blobs.ts';
import { architectureOf } from '../src/main/models/families/architecture.ts';
import { convertCheckpoint } from '../src/main/models/sources/checkpoint.ts';
import { FolderFiles } from '../src/main/models/sources/model-files.ts';
import { sum } from '../src/shared/lists.ts';
import { elementCount } from '../src/shared/tensor.ts';
import { CHECKPOINTS as GPT_OSS } from './support/families/gpt-oss.ts';
import { CHECKPOINTS as GRANITE } from './support/families/granite.ts';
import { CHECKPOINTS as PHI } from './support/families/phi.ts';
import { CHECKPOINTS as QWEN } from './support/families/qwen-moe.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { importHere } from './support/import-here.ts';
import { separateExperts, toFp8 } from './support/published-weights.ts';
import { seededRandom, tinyCheckpoint, type Weights } from './support/tiny-checkpoint.ts';
import { floatTensor, ggufFile, tinyGgufContents } from './support/tiny-gguf.ts';

const [moe, gptOss, granite, phi] = [
  QWEN['Qwen3-MoE with fused experts, a dense layer, biases and a window'],
  GPT_OSS['gpt-oss as published, in MXFP4'],
  GRANITE['Granite 4 without Mamba'],
  PHI['Phi-3 with LongRoPE'],
];
const imported = (checkpoint, changes = {}, settings = {}) => {
  const config = { ...checkpoint.config, num_hidden_layers: 1, ...settings };
  const files = tinyCheckpoint({ ...checkpoint, ...changes, config });
  return importHere(folderWith(files), { quantize: 'int4' });
};
const compressed = (weights: object, more = {}) => ({
  quant_method: 'compressed-tensors',
  format: 'float-quantized',
  config_groups: { group_0: { weights: { type: 'float', num_bits: 8, ...weights } } },
  ...more,
});
const MATRICES = /_proj(\.weight)?$/;
const EXPERT = 'model.layers.0.mlp.experts';

test('experts give one model, fused or one by one, in one file or in several', async () => {
  const { id } = await imported(moe);
  expect((await imported(moe, { edit: separateExperts, shards: 4 })).id).toBe(id);
});

test.each([
  ['a tensor', phi, '_scale', {}, compressed({ strategy: 'tensor' })],
  ['a tensor, by NVIDIA', phi, '_scale', {}, { quant_method: 'modelopt', quant_algo: 'FP8' }],
  ['a row', phi, '_scale', { rows: 1 }, compressed({ strategy: 'channel' })],
  ['a block', phi, '_scale', { rows: 48, columns: 48 }, compressed({ block_structure: [48, 48] })],
  [
    'a block of fused experts',
    moe,
    '_scale_inv',
    { rows: 24, columns: 24 },
    { quant_method: 'fp8', weight_block_size: [24, 24] },
  ],
])(
  'FP8 with a scale for %s gives the model of its values',
  async (_, model, suffix, block, given) => {
    const published = (weights: Weights) => {
      toFp8(weights, MATRICES, suffix, block);
      weights['model.layers.0.self_attn.o_proj.input_scale'] = {
        shape: [],
        values: Float32Array.of(2),
      };
    };
    const floats = (weights: Weights) => {
      toFp8(weights, MATRICES, suffix, block);
      for (const name of Object.keys(weights)) {
        if (name.endsWith(suffix)) delete weights[name];
        else delete weights[name].raw;
      }
    };
    const fp8 = await imported(
      model,
      { edit: published, shards: 3 },
      { quantization_config: given },
    );
    expect(fp8.id).toBe((await imported(model, { edit: floats })).id);
  },
);

test.each([
  ['an index', 'model.safetensors.index.json'],
  ['no index', 'model-00001-of-00008.safetensors'],
])(
  'with %s, a download asks at once for the disk of all files whose scales lie in the first',
  async (_, file) => {
    const scalesFirst = (weights: Weights) => {
      toFp8(weights, MATRICES, '_scale', {});
      for (const name of Object.keys(weights).filter((name) => !name.endsWith('_scale'))) {
        const weight = weights[name];
        delete weights[name];
        weights[name] = weight;
      }
    };
    const config = { quantization_config: compressed({}), max_position_embeddings: 64 };
    const contents = tinyCheckpoint({ config, edit: scalesFirst, shards: 8, isInOrder: true });
    if (!file.endsWith('.json')) delete contents['model.safetensors.index.json'];
    const folder = folderWith(contents);
    let [held, mostHeldBytes] = [new Set<string>(), 0];
    class Download extends FolderFiles {
      bytesToFetch = (name: string) => (held.has(name) ? 0 : this.sizeOf(name));
      folderForResults = () => newFolder();
      discard = (name: string) => void held.delete(name);
      async fetch(name: string) {
        if (name.endsWith('.safetensors')) held.add(name);
        mostHeldBytes = Math.max(mostHeldBytes, sum([...held].map((one) => this.sizeOf(one))));
        return super.fetch(name);
      }
    }
    const convert = (blobs = new Blobs(newFolder())) => {
      [held, mostHeldBytes] = [new Set(), 0];
      return convertCheckpoint({ files: new Download(folder), blobs, report() {} }, file, 'int8');
    };
    const blobs = new Blobs(newFolder());
    await convert(blobs);
    const stored = fs.readdirSync(blobs.folder).map((hash) => fs.statSync(blobs.pathOf(hash)).size);
    const bavail = 0.9 * (sum(stored) + mostHeldBytes);
    const disk = vi.spyOn(fs, 'statfsSync').mockReturnValue({ bavail, bsize: 1 });
    onTestFinished(() => disk.mockRestore());
    await expect(convert()).rejects.toMatchObject({ code: 'disk_full' });
    expect(mostHeldBytes).toBe(0);
  },
);

test('YaRN that is added to a config as a model card says keeps its theta, and lengthens its context', async () => {
  const yarn = { rope_type: 'yarn', factor: 4, original_max_position_embeddings: 512 };
  const older = await imported(moe, {}, { rope_theta: 500, rope_scaling: yarn });
  const newer = {
    rope_theta: undefined,
    rope_parameters: { rope_type: 'default', rope_theta: 500 },
  };
  expect((await imported(moe, {}, { ...newer, rope_scaling: yarn })).id).toBe(older.id);
  expect(older.manifest).toMatchObject({ context_limit: 2048 });
});

test('MXFP4 experts are stored in the bytes that they came in', async () => {
  const { manifest } = await imported(gptOss);
  // Six experts of 96 by 64 weights, of which 32 take 17 bytes.
  const stacks = manifest.blocks[1].weights.filter(
    ({ bytes }) => bytes === (6 * 96 * 64 * 17) / 32,
  );
  expect(stacks).toHaveLength(3);
  expect(manifest.notes[0]).toContain('MXFP4');
});

test("Ollama's gpt-oss is the same model as llama.cpp's", async () => {
  const { metadata: llama } = tinyGgufContents();
  const idOf = async (architecture: string, names: string[], settings: object) => {
    const [output, sinks, norm] = names;
    const shapes = {
      ...{ 'attn_norm.weight': [64], [`${norm}.weight`]: [64], [sinks]: [4] },
      ...Object.fromEntries(
        Object.entries({
          ...{ attn_q: [64], attn_k: [32], attn_v: [32], [output]: [64], ffn_gate_inp: [2] },
          ...{ ffn_gate_exps: [2, 128], ffn_up_exps: [2, 128] },
        }).flatMap(([name, rows]) => [
          [`${name}.weight`, [...rows, 64]],
          [`${name}.bias`, rows],
        ]),
      ),
      ...{ 'ffn_down_exps.weight': [2, 64, 128], 'ffn_down_exps.bias': [2, 64] },
    };
    const random = seededRandom(1);
    const tensors = [
      ...Object.entries({ 'token_embd.weight': [260, 64], 'output_norm.weight': [64] }),
      ...Object.entries(shapes).map(([name, shape]) => [`blk.0.${name}`, shape] as const),
    ].map(([name, shape]) => [
      name,
      floatTensor(shape, Array.from({ length: elementCount(shape) }, random)),
    ]);
    const own = {
      ...{ block_count: 1, expert_count: 2, expert_used_count: 1, 'attention.sliding_window': 8 },
      ...{ 'rope.scaling.factor': 4, 'rope.scaling.original_context_length': 256, ...settings },
    };
    const metadata = Object.fromEntries([
      ...Object.entries(llama).map(([key, value]) => [key.replace('llama', architecture), value]),
      ...Object.entries(own).map(([key, value]) => [`${architecture}.${key}`, value]),
      ['general.architecture', architecture],
      ['tokenizer.ggml.pre', architecture === 'gptoss' ? 'default' : 'gpt-4o'],
    ]);
    const file = ggufFile({ metadata, tensors: Object.fromEntries(tensors) });
    return (await importHere(folderWith({ 'model.gguf': file }))).id;
  };
  const usual = { 'rope.scaling.type': 'yarn', expert_feed_forward_length: 128 };
  expect(await idOf('gptoss', ['attn_out', 'attn_sinks', 'ffn_norm'], {})).toBe(
    await idOf('gpt-oss', ['attn_output', 'attn_sinks.weight', 'post_attention_norm'], usual),
  );
  await expect(idOf('gptoss', ['attn_out', 'attn_sinks', 'ffn_gate_up_exps'], {})).rejects.toThrow(
    "one of Ollama's first files",
  );
});

describe('a checkpoint that does not fit together is refused by name', () => {
  const fp8 = { quantization_config: { quant_method: 'fp8', weight_block_size: [16, 16] } };
  const gate = `${EXPERT}.2.gate_proj.weight`;
  test.each<[RegExp, (weights: Weights) => unknown]>([
    [
      /scales of the tensor ".*2.gate_proj.weight" are missing/,
      (all) => delete all[`${gate}_scale_inv`],
    ],
    [/weights that ".*2.gate_proj.weight_scale_inv" scales are missing/, (all) => delete all[gate]],
    [
      /gate_proj.weight" lacks expert 2/,
      (all) => delete all[gate] && delete all[`${gate}_scale_inv`],
    ],
    [/\[1, 8\]\) don't fit the weights/, (all) => (all[`${gate}_scale_inv`].shape = [1, 8])],
    [/\(F32 \[32, 64\]\)/, (all) => delete all[gate].raw],
    [
      /has the shape \[64, 32\]; config.json calls for \[32, 64\]/,
      (all) => all[gate].shape.reverse(),
    ],
    [
      /experts.6.gate_proj.weight" that its config/,
      (all) => (all[gate.replace('.2.', '.6.')] = all[gate]),
    ],
    [/is F8_E5M2/, (all) => (all[gate].raw!.dtype = 'F8_E5M2')],
    [/NaN/, (all) => all[gate].raw!.bytes.fill(255, 0, 1)],
  ])('%s', async (message, damage) => {
    const edit = (weights: Weights) => {
      separateExperts(weights);
      toFp8(weights, MATRICES, '_scale_inv', { rows: 16, columns: 16 });
      damage(weights);
    };
    await expect(imported(moe, { edit, shards: 2 }, fp8)).rejects.toThrow(message);
  });

  test.each([
    [phi, { num_key_value_heads: 4 }, /qkv_proj.weight" has the shape \[128, 64\].*\[192, 64\]/],
    [gptOss, { num_local_experts: 5 }, /has the shape \[6, /],
    [gptOss, { quantization_config: undefined }, /"quantization_config"/],
  ])('%#: with another config', async (model, changes, message) => {
    const publish = (config) => ({ ...config, ...changes });
    await expect(imported(model, { publish })).rejects.toThrow(message);
  });
});

test.each([
  [moe, { quantization_config: { quant_method: 'gptq', bits: 4 } }, '("gptq")'],
  [moe, { quantization_config: { quant_method: 'bitsandbytes' } }, '("bitsandbytes")'],
  [moe, { quantization_config: compressed({}, { format: 'pack-quantized' }) }, '"pack-quantized"'],
  [moe, { quantization_config: compressed({ symmetric: false }) }, '"compressed-tensors"'],
  [
    moe,
    { quantization_config: compressed({}, { transform_config: { config_groups: {} } }) },
    '"compressed-tensors"',
  ],
  [moe, { num_experts_per_tok: 7 }, '"num_experts_per_tok" to 7'],
  [
    granite,
    { layer_types: ['attention', 'mamba', 'attention'] },
    '"mamba"; Stagecoach builds Granite',
  ],
  [granite, { layer_types: undefined }, 'not its Mamba layers'],
  [granite, { position_embedding_type: 'alibi' }, '"position_embedding_type"'],
  [phi, { partial_rotary_factor: 0.5 }, '"short_factor"'],
  [gptOss, { layer_types: Array(3).fill('chunked_attention') }, '"chunked_attention"'],
])('%#: a setting that changes the maths is refused by name', (model, changes, message) => {
  const config = { ...tinyCheckpoint(model)['config.json'], ...changes };
  expect(() => architectureOf(config)).toThrow(message);
});
