// Tiny checkpoints with seeded random weights. scripts/record-reference.py runs these same files
// through transformers, so any change here needs test/fixtures/reference.json recorded again.
import { halfFromFloat } from '../../src/shared/tensor-values.ts';

export const TEMPLATE =
  "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n{% endfor %}" +
  '{% if add_generation_prompt %}<|start|>assistant\n{% endif %}';

const BASE = {
  architectures: ['LlamaForCausalLM'],
  model_type: 'llama',
  hidden_size: 64,
  intermediate_size: 128,
  num_hidden_layers: 6,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  max_position_embeddings: 1024,
  rms_norm_eps: 1e-5,
  rope_theta: 10000,
  vocab_size: 260,
  tie_word_embeddings: false,
  bos_token_id: 256,
  eos_token_id: 257,
};

export function seededRandom(seed: number) {
  let state = seed;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
}

/** One token for each byte, numbered by its value, and two special ones. */
export function byteTokenizer() {
  let spare = 256;
  const isShown = (byte: number) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  const vocab = Object.fromEntries(
    Array.from({ length: 256 }, (_, byte) => [
      String.fromCharCode(isShown(byte) ? byte : spare++),
      byte,
    ]),
  );
  const level = {
    type: 'ByteLevel',
    add_prefix_space: false,
    trim_offsets: false,
    use_regex: false,
  };
  const flags = {
    single_word: false,
    lstrip: false,
    rstrip: false,
    normalized: false,
    special: true,
  };
  return {
    version: '1.0',
    added_tokens: ['<|start|>', '<|end|>'].map((content, index) => ({
      id: 256 + index,
      content,
      ...flags,
    })),
    normalizer: null,
    pre_tokenizer: level,
    post_processor: null,
    decoder: level,
    model: { type: 'BPE', vocab, merges: [] },
  };
}

/** A tensor with `raw` is saved as those bytes, in a type of its own. */
export type Weights = Record<
  string,
  { shape: number[]; values: Float32Array; raw?: { dtype: string; bytes: Uint8Array } }
>;

export function safetensors(weights: Weights, dtype = 'F32') {
  const header: Record<string, object> = { __metadata__: { format: 'pt' } };
  let offset = 0;
  const data = Object.entries(weights).map(([name, { shape, values, raw }]) => {
    const words = new Uint32Array(values.buffer);
    const halves = () =>
      Uint16Array.from(words, (word, index) =>
        dtype === 'BF16' ? word >>> 16 : halfFromFloat(values[index]),
      );
    const bytes = raw?.bytes ?? Buffer.from(dtype === 'F32' ? values.buffer : halves().buffer);
    const range = [offset, (offset += bytes.length)];
    header[name] = { dtype: raw?.dtype ?? dtype, shape, data_offsets: range };
    return bytes;
  });
  const text = Buffer.from(JSON.stringify(header));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(text.length));
  return Buffer.concat([length, text, ...data]);
}

/** The tensors are named and shaped here by hand, so that the product's own list is put to the test. */
function randomWeights(config) {
  const random = seededRandom(7);
  const weights: Weights = {};
  const add = (name: string, shape: number[], centre: number, spread: number) => {
    const length = shape.reduce((a, b) => a * b);
    weights[name] = {
      shape,
      values: Float32Array.from({ length }, () => centre + spread * (2 * random() - 1)),
    };
  };
  const matrix = (name: string, rows: number, columns: number) =>
    add(`${name}.weight`, [rows, columns], 0, 2.5 / Math.sqrt(columns));
  const type = config.model_type;
  // Qwen3.5 multiplies by 1 + the stored weight.
  const norm = (name: string, size: number) =>
    add(`${name}.weight`, [size], type === 'qwen3_5_text' ? 0 : 1, 0.3);
  const { hidden_size: hidden, intermediate_size: mlp, num_attention_heads: heads } = config;
  const headSize = config.head_dim ?? hidden / heads;
  const keySize = config.num_key_value_heads * headSize;

  const attention = (name: string) => {
    const querySize = (type === 'qwen3_5_text' ? 2 : 1) * heads * headSize;
    for (const [part, rows] of Object.entries({ q: querySize, k: keySize, v: keySize })) {
      matrix(`${name}.${part}_proj`, rows, hidden);
      if (type === 'qwen2') add(`${name}.${part}_proj.bias`, [rows], 0, 0.5);
      if (type.startsWith('qwen3') && part !== 'v') norm(`${name}.${part}_norm`, headSize);
      if (type === 'lfm2' && part !== 'v') norm(`${name}.${part}_layernorm`, headSize);
    }
    matrix(`${name}.${type === 'lfm2' ? 'out' : 'o'}_proj`, hidden, heads * headSize);
  };
  const deltaRule = (name: string) => {
    const valueHeads = config.linear_num_value_heads;
    const values = valueHeads * config.linear_value_head_dim;
    const channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values;
    matrix(`${name}.in_proj_qkv`, channels, hidden);
    matrix(`${name}.in_proj_z`, values, hidden);
    matrix(`${name}.in_proj_a`, valueHeads, hidden);
    matrix(`${name}.in_proj_b`, valueHeads, hidden);
    add(`${name}.conv1d.weight`, [channels, 1, config.linear_conv_kernel_dim], 0, 0.8);
    // A head's state fades by 1/1000 to 1/20 for each token, so some remember hundreds of tokens.
    add(`${name}.A_log`, [valueHeads], -5, 2);
    add(`${name}.dt_bias`, [valueHeads], 0, 0.5);
    add(`${name}.norm.weight`, [config.linear_value_head_dim], 1, 0.3);
    matrix(`${name}.out_proj`, hidden, values);
  };
  const shortConvolution = (name: string) => {
    matrix(`${name}.in_proj`, 3 * hidden, hidden);
    add(`${name}.conv.weight`, [hidden, 1, config.conv_L_cache], 0, 0.5);
    matrix(`${name}.out_proj`, hidden, hidden);
    if (!config.conv_bias) return;
    for (const [part, size] of Object.entries({ in_proj: 3, conv: 1, out_proj: 1 }))
      add(`${name}.${part}.bias`, [size * hidden], 0, 0.3);
  };

  matrix('model.embed_tokens', config.vocab_size, hidden);
  for (let index = 0; index < config.num_hidden_layers; index++) {
    const layer = `model.layers.${index}`;
    const isConvolution = config.full_attn_idxs?.includes(index) === false;
    const layerType = isConvolution ? 'conv' : config.layer_types?.[index];
    if (layerType === 'linear_attention') deltaRule(`${layer}.linear_attn`);
    else if (layerType === 'conv') shortConvolution(`${layer}.conv`);
    else attention(`${layer}.self_attn`);
    const [gate, up, down, ...norms] = type === 'lfm2' ? LFM2_NAMES : LLAMA_NAMES;
    matrix(`${layer}.${gate}`, mlp, hidden);
    matrix(`${layer}.${up}`, mlp, hidden);
    matrix(`${layer}.${down}`, hidden, mlp);
    for (const name of norms) norm(`${layer}.${name}`, hidden);
  }
  norm(type === 'lfm2' ? 'model.embedding_norm' : 'model.norm', hidden);
  if (!config.tie_word_embeddings) matrix('lm_head', config.vocab_size, hidden);
  return weights;
}

const LLAMA_NAMES = [
  ...['mlp.gate_proj', 'mlp.up_proj', 'mlp.down_proj'],
  ...['input_layernorm', 'post_attention_layernorm'],
];
const LFM2_NAMES = [
  ...['feed_forward.w1', 'feed_forward.w3', 'feed_forward.w2'],
  ...['operator_norm', 'ffn_norm'],
];

/** The files of a checkpoint, by name. */
export function tinyCheckpoint({
  config: changes = {},
  dtype = 'F32',
  shards = 1,
  /** Whether each shard has neighbouring tensors. */
  isInOrder = false,
  /** For a family that names and shapes its own tensors. */
  draw = randomWeights as (config) => Weights,
  edit = undefined as ((weights: Weights) => void) | undefined,
  /** Rewrites config.json after the weights have been drawn. */
  publish = (config): object => config,
} = {}) {
  const config = { ...BASE, ...changes };
  const weights = draw(config);
  edit?.(weights);
  const entries = Object.entries(weights);
  const shardName = (shard: number) =>
    shards === 1 ? 'model.safetensors' : `model-0000${shard + 1}-of-0000${shards}.safetensors`;
  const files: Record<string, Uint8Array | object> = {
    'config.json': publish(config),
    'tokenizer.json': byteTokenizer(),
    'tokenizer_config.json': {
      tokenizer_class: 'PreTrainedTokenizerFast',
      eos_token: '<|end|>',
      chat_template: TEMPLATE,
    },
  };
  // Dealt out in turn, so that a layer's query, key and value lie in different shards.
  const shardOf = (index: number) =>
    isInOrder ? Math.floor((index * shards) / entries.length) : index % shards;
  for (let shard = 0; shard < shards; shard++) {
    files[shardName(shard)] = safetensors(
      Object.fromEntries(entries.filter((_, index) => shardOf(index) === shard)),
      dtype,
    );
  }
  if (shards > 1) {
    const map = Object.fromEntries(
      entries.map(([name], index) => [name, shardName(shardOf(index))]),
    );
    files['model.safetensors.index.json'] = { metadata: {}, weight_map: map };
  }
  return files;
}

const family = (type: string, name: string) => ({
  model_type: type,
  architectures: [`${name}ForCausalLM`],
});

/** What the reference covers. */
export const VARIANTS = {
  llama: {},
  'llama, tied, bf16, in three shards': {
    config: { tie_word_embeddings: true },
    dtype: 'BF16',
    shards: 3,
  },
  'llama with heads of 8, f16': { config: { num_attention_heads: 8 }, dtype: 'F16' },
  'llama 3 rotary scaling': {
    config: {
      rope_scaling: {
        rope_type: 'llama3',
        factor: 8,
        low_freq_factor: 1,
        high_freq_factor: 4,
        original_max_position_embeddings: 64,
      },
    },
  },
  'linear rotary scaling': {
    config: {
      rope_parameters: { rope_type: 'linear', factor: 4, rope_theta: 500 },
      rope_theta: undefined,
    },
  },
  'mistral with a sliding window': {
    config: { ...family('mistral', 'Mistral'), sliding_window: 12 },
  },
  'qwen2, sliding in its upper layers': {
    config: {
      ...family('qwen2', 'Qwen2'),
      use_sliding_window: true,
      sliding_window: 20,
      max_window_layers: 3,
    },
  },
  qwen3: { config: { ...family('qwen3', 'Qwen3'), head_dim: 32 } },
};

const [LINEAR, FULL] = ['linear_attention', 'full_attention'];
const QWEN3_5 = {
  ...family('qwen3_5_text', 'Qwen3_5'),
  layer_types: [LINEAR, LINEAR, FULL, LINEAR, LINEAR, FULL],
  head_dim: 32,
  linear_conv_kernel_dim: 4,
  linear_num_key_heads: 2,
  linear_key_head_dim: 32,
  linear_num_value_heads: 4,
  linear_value_head_dim: 16,
  rope_theta: undefined,
  rope_parameters: {
    rope_type: 'default',
    rope_theta: 10000,
    partial_rotary_factor: 0.5,
    mrope_section: [3, 3, 2],
    mrope_interleaved: true,
  },
};
const LFM2 = {
  ...family('lfm2', 'Lfm2'),
  conv_L_cache: 3,
  rms_norm_eps: undefined,
  norm_eps: 1e-5,
};

/** Families with recurrent state. In each, layers 2 and 5 have attention and the others don't. */
export const HYBRIDS = {
  qwen3_5: { config: QWEN3_5 },
  // It rotates 8 values of each head, which fused attention can't.
  'qwen3_5 as published, beside a vision tower': {
    config: {
      ...QWEN3_5,
      tie_word_embeddings: true,
      linear_num_value_heads: 2,
      rope_parameters: { rope_type: 'default', rope_theta: 500, mrope_section: [2, 1, 1] },
    },
    dtype: 'BF16',
    shards: 2,
    edit(weights: Weights) {
      for (const [name, weight] of Object.entries(weights)) {
        delete weights[name];
        weights[name.replace('model.', 'model.language_model.')] = weight;
      }
      const values = new Float32Array(32).fill(1);
      weights['model.visual.patch_embed.proj.weight'] = { shape: [4, 1, 2, 2, 2], values };
      weights['mtp.norm.weight'] = { shape: [32], values };
    },
    publish: (config) => ({
      architectures: ['Qwen3_5ForConditionalGeneration'],
      model_type: 'qwen3_5',
      text_config: {
        ...config,
        architectures: undefined,
        layer_types: undefined,
        full_attention_interval: 3,
        attn_output_gate: true,
      },
      vision_config: { model_type: 'qwen3_5', depth: 1 },
      tie_word_embeddings: true,
    }),
  },
  lfm2: {
    config: {
      ...LFM2,
      layer_types: ['conv', 'conv', FULL, 'conv', 'conv', FULL],
      block_auto_adjust_ff_dim: false,
    },
  },
  'lfm2 in its first form, tied, with biases': {
    config: { ...LFM2, full_attn_idxs: [2, 5], conv_bias: true, tie_word_embeddings: true },
    dtype: 'BF16',
    publish: (config) => ({
      ...config,
      intermediate_size: undefined,
      // Two thirds of it, rounded up to a multiple of 32, are 128.
      block_ff_dim: 160,
      block_multiple_of: 32,
      tie_word_embeddings: undefined,
      tie_embedding: true,
    }),
  },
};

/** Their prompts have 5, 270 and 700 tokens: a stage's buffer of 24 + 256 fills in the second's answer. */
export const WINDOWED = {
  'a window in every layer': { config: { ...family('mistral', 'Mistral'), sliding_window: 24 } },
  'a window in the upper layers, with heads of 8': {
    config: {
      ...family('qwen2', 'Qwen2'),
      num_attention_heads: 8,
      use_sliding_window: true,
      sliding_window: 24,
      max_window_layers: 3,
    },
  },
};
