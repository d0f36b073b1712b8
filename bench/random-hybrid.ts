// Qwen3.5-4B's shape, as a GGUF file with random weights.
import path from 'node:path';
import { cached, sourceOf } from './cache.ts';
import type { Measured } from './figures.ts';
import { measureGguf } from './gguf.ts';
import type { Options } from './options.ts';
import { isFinerLayer, writeRandomGguf, type RandomTensor } from './random-gguf.ts';

const [LAYERS, WIDTH, MLP_WIDTH, VOCABULARY] = [32, 2560, 9216, 248_320];
const HEADS = { queries: 16, keys: 4, size: 256, interval: 4 };
const RECURRENT = { keyHeads: 16, heads: 32, size: 128, taps: 4 };
const FILE = 'model.gguf';

/** The types are those that llama.cpp's quantiser gives each tensor in Q4_K_M. */
function layerOf(index: number): RandomTensor[] {
  const finer = isFinerLayer(index, LAYERS) ? 'Q6_K' : 'Q4_K';
  const [queries, keys] = [HEADS.queries * HEADS.size, HEADS.keys * HEADS.size];
  const values = RECURRENT.heads * RECURRENT.size;
  const channels = 2 * RECURRENT.keyHeads * RECURRENT.size + values;
  const weight = (name: string, type: RandomTensor['type'], ...shape: number[]): RandomTensor => ({
    name: `blk.${index}.${name}.weight`,
    ...{ type, shape },
  });
  const perHead = (name: string, value: number): RandomTensor => ({
    name: `blk.${index}.${name}`,
    ...{ type: 'F32', shape: [RECURRENT.heads], value },
  });
  const attention = [
    // Each query has a gate beside it.
    weight('attn_q', 'Q4_K', 2 * queries, WIDTH),
    weight('attn_k', 'Q4_K', keys, WIDTH),
    weight('attn_v', finer, keys, WIDTH),
    weight('attn_q_norm', 'F32', HEADS.size),
    weight('attn_k_norm', 'F32', HEADS.size),
    weight('attn_output', 'Q4_K', WIDTH, queries),
  ];
  const deltaNet = [
    weight('attn_qkv', finer, channels, WIDTH),
    weight('attn_gate', 'Q4_K', values, WIDTH),
    { ...weight('ssm_conv1d', 'F32', channels, RECURRENT.taps), spread: 0.3 },
    perHead('ssm_dt.bias', 0),
    perHead('ssm_a', -0.1),
    weight('ssm_alpha', 'Q4_K', RECURRENT.heads, WIDTH),
    weight('ssm_beta', 'Q4_K', RECURRENT.heads, WIDTH),
    weight('ssm_norm', 'F32', RECURRENT.size),
    weight('ssm_out', 'Q4_K', WIDTH, values),
  ];
  return [
    weight('attn_norm', 'F32', WIDTH),
    ...((index + 1) % HEADS.interval === 0 ? attention : deltaNet),
    weight('post_attention_norm', 'F32', WIDTH),
    weight('ffn_gate', 'Q4_K', MLP_WIDTH, WIDTH),
    weight('ffn_up', 'Q4_K', MLP_WIDTH, WIDTH),
    weight('ffn_down', finer, WIDTH, MLP_WIDTH),
  ];
}

function writeRandomHybrid(file: string): void {
  const settings = {
    block_count: BigInt(LAYERS),
    context_length: 262_144n,
    embedding_length: BigInt(WIDTH),
    feed_forward_length: BigInt(MLP_WIDTH),
    full_attention_interval: BigInt(HEADS.interval),
    'attention.head_count': BigInt(HEADS.queries),
    'attention.head_count_kv': BigInt(HEADS.keys),
    'attention.key_length': BigInt(HEADS.size),
    'attention.value_length': BigInt(HEADS.size),
    'attention.layer_norm_rms_epsilon': 1e-6,
    'rope.freq_base': 1e7,
    'rope.dimension_count': BigInt(HEADS.size / 4),
    'rope.dimension_sections': [11n, 11n, 10n, 0n],
    'ssm.conv_kernel': BigInt(RECURRENT.taps),
    'ssm.group_count': BigInt(RECURRENT.keyHeads),
    'ssm.time_step_rank': BigInt(RECURRENT.heads),
    'ssm.state_size': BigInt(RECURRENT.size),
    'ssm.inner_size': BigInt(RECURRENT.heads * RECURRENT.size),
  };
  writeRandomGguf(file, 'qwen35', settings, [
    { name: 'token_embd.weight', type: 'Q6_K', shape: [VOCABULARY, WIDTH] },
    ...Array.from({ length: LAYERS }, (_, index) => layerOf(index)).flat(),
    { name: 'output_norm.weight', type: 'F32', shape: [WIDTH] },
  ]);
}

export async function measureHybrid(folder: string, options: Options): Promise<Measured> {
  const recipe = ['bench/random-hybrid.ts', 'bench/random-gguf.ts'].map(sourceOf);
  const made = await cached('random-qwen3.5-4b', recipe, (target) =>
    writeRandomHybrid(path.join(target, FILE)),
  );
  const size = {
    label: 'Qwen3.5-4B Q4_K_M',
    file: path.join(made, FILE),
    newTokens: 17,
    lengths: [
      { tokens: 16, decode: 1.1 },
      { tokens: 512, decode: 1.1, prefill: 1.5 },
    ],
    isRecurrent: true,
  };
  return measureGguf(size, folder, options);
}
