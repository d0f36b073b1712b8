// The shapes of Qwen3-30B-A3B and gpt-oss-20b, as GGUF files with random weights.
import { isFinerLayer, writeRandomGguf, type RandomTensor } from './random-gguf.ts';

const LAYERS = 48;
const [WIDTH, VOCABULARY] = [2048, 151_936];
const HEADS = { queries: 32, keys: 4, size: 128 };
const EXPERTS = { count: 128, chosen: 8, width: 768 };

export type Mix = 'Q4_K_M' | 'Q3_K_S';

/** The types are those that llama.cpp's quantiser gives each tensor in that mix. */
export function writeRandomExperts(file: string, mix: Mix, layers = LAYERS): void {
  const usual = mix === 'Q4_K_M' ? 'Q4_K' : 'Q3_K';
  const [queries, keys] = [HEADS.queries * HEADS.size, HEADS.keys * HEADS.size];
  const layerOf = (index: number): RandomTensor[] => {
    const finer = mix === 'Q4_K_M' && isFinerLayer(index, layers) ? 'Q6_K' : usual;
    const tensors: Record<string, [RandomTensor['type'], ...number[]]> = {
      attn_norm: ['F32', WIDTH],
      attn_q: [usual, queries, WIDTH],
      attn_k: [usual, keys, WIDTH],
      attn_v: [finer, keys, WIDTH],
      attn_q_norm: ['F32', HEADS.size],
      attn_k_norm: ['F32', HEADS.size],
      attn_output: [usual, WIDTH, queries],
      ffn_norm: ['F32', WIDTH],
      ffn_gate_inp: ['F32', EXPERTS.count, WIDTH],
      ffn_gate_exps: [usual, EXPERTS.count, EXPERTS.width, WIDTH],
      ffn_up_exps: [usual, EXPERTS.count, EXPERTS.width, WIDTH],
      ffn_down_exps: [finer, EXPERTS.count, WIDTH, EXPERTS.width],
    };
    return Object.entries(tensors).map(([name, [type, ...shape]]) => ({
      name: `blk.${index}.${name}.weight`,
      ...{ type, shape },
    }));
  };
  const settings = {
    block_count: BigInt(layers),
    context_length: 40_960n,
    embedding_length: BigInt(WIDTH),
    feed_forward_length: 6144n,
    'attention.head_count': BigInt(HEADS.queries),
    'attention.head_count_kv': BigInt(HEADS.keys),
    'attention.key_length': BigInt(HEADS.size),
    'attention.value_length': BigInt(HEADS.size),
    'attention.layer_norm_rms_epsilon': 1e-6,
    'rope.freq_base': 1e6,
    expert_count: BigInt(EXPERTS.count),
    expert_used_count: BigInt(EXPERTS.chosen),
    expert_feed_forward_length: BigInt(EXPERTS.width),
  };
  writeRandomGguf(file, 'qwen3moe', settings, [
    // Random attention gives all tokens much the same output, and then they would choose the same
    // experts. With an embedding that outweighs it, each token chooses its own.
    { name: 'token_embd.weight', type: usual, shape: [VOCABULARY, WIDTH], spread: 8 },
    ...Array.from({ length: layers }, (_, index) => layerOf(index)).flat(),
    { name: 'output_norm.weight', type: 'F32', shape: [WIDTH] },
    { name: 'output.weight', type: 'Q6_K', shape: [VOCABULARY, WIDTH] },
  ]);
}

/** The types are those of ggml-org's file. */
export function writeRandomGptOss(file: string): void {
  const [layers, width, vocabulary, experts] = [24, 2880, 201_088, 32];
  const heads = { queries: 64, keys: 8, size: 64 };
  const [queries, keys] = [heads.queries * heads.size, heads.keys * heads.size];
  const biased = (name: string, type: RandomTensor['type'], ...shape: number[]): RandomTensor[] => [
    { name: `${name}.weight`, type, shape },
    { name: `${name}.bias`, type: 'F32', shape: shape.slice(0, -1), value: 0 },
  ];
  const layerOf = (prefix: string): RandomTensor[] => [
    { name: `${prefix}attn_norm.weight`, type: 'F32', shape: [width] },
    ...biased(`${prefix}attn_q`, 'Q8_0', queries, width),
    ...biased(`${prefix}attn_k`, 'Q8_0', keys, width),
    ...biased(`${prefix}attn_v`, 'Q8_0', keys, width),
    ...biased(`${prefix}attn_output`, 'Q8_0', width, queries),
    { name: `${prefix}attn_sinks.weight`, type: 'F32', shape: [heads.queries] },
    { name: `${prefix}post_attention_norm.weight`, type: 'F32', shape: [width] },
    ...biased(`${prefix}ffn_gate_inp`, 'F32', experts, width),
    ...['gate', 'up', 'down'].flatMap((name) =>
      biased(`${prefix}ffn_${name}_exps`, 'MXFP4', experts, width, width),
    ),
  ];
  const settings = {
    block_count: BigInt(layers),
    context_length: 131_072n,
    embedding_length: BigInt(width),
    feed_forward_length: BigInt(width),
    'attention.head_count': BigInt(heads.queries),
    'attention.head_count_kv': BigInt(heads.keys),
    'attention.key_length': BigInt(heads.size),
    'attention.value_length': BigInt(heads.size),
    'attention.layer_norm_rms_epsilon': 1e-5,
    'attention.sliding_window': 128n,
    'rope.freq_base': 150_000,
    'rope.scaling.type': 'yarn',
    'rope.scaling.factor': 32,
    'rope.scaling.original_context_length': 4096n,
    expert_count: BigInt(experts),
    expert_used_count: 4n,
    expert_feed_forward_length: BigInt(width),
  };
  writeRandomGguf(file, 'gpt-oss', settings, [
    { name: 'token_embd.weight', type: 'Q8_0', shape: [vocabulary, width], spread: 8 },
    ...Array.from({ length: layers }, (_, index) => layerOf(`blk.${index}.`)).flat(),
    { name: 'output_norm.weight', type: 'F32', shape: [width] },
    { name: 'output.weight', type: 'Q8_0', shape: [vocabulary, width] },
  ]);
}
