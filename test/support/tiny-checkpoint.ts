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
function byteTokenizer() {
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

export type Weights = Record<string, { shape: number[]; values: Float32Array }>;

export function safetensors(weights: Weights, dtype = 'F32') {
  const header: Record<string, object> = { __metadata__: { format: 'pt' } };
  let offset = 0;
  const data = Object.entries(weights).map(([name, { shape, values }]) => {
    const words = new Uint32Array(values.buffer);
    const halves = () =>
      Uint16Array.from(words, (word, index) =>
        dtype === 'BF16' ? word >>> 16 : halfFromFloat(values[index]),
      );
    const bytes = Buffer.from(dtype === 'F32' ? values.buffer : halves().buffer);
    header[name] = { dtype, shape, data_offsets: [offset, (offset += bytes.length)] };
    return bytes;
  });
  const text = Buffer.from(JSON.stringify(header));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(text.length));
  return Buffer.concat([length, text, ...data]);
}

function randomWeights(config: typeof BASE & { head_dim?: number }) {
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
  const norm = (name: string, size: number) => add(`${name}.weight`, [size], 1, 0.3);
  const { hidden_size: hidden, intermediate_size: mlp, num_attention_heads: heads } = config;
  const headSize = config.head_dim ?? hidden / heads;
  const keySize = config.num_key_value_heads * headSize;

  matrix('model.embed_tokens', config.vocab_size, hidden);
  for (let index = 0; index < config.num_hidden_layers; index++) {
    const layer = `model.layers.${index}`;
    for (const [name, rows] of Object.entries({ q: heads * headSize, k: keySize, v: keySize })) {
      matrix(`${layer}.self_attn.${name}_proj`, rows, hidden);
      if (config.model_type === 'qwen2')
        add(`${layer}.self_attn.${name}_proj.bias`, [rows], 0, 0.5);
      if (config.model_type === 'qwen3' && name !== 'v')
        norm(`${layer}.self_attn.${name}_norm`, headSize);
    }
    matrix(`${layer}.self_attn.o_proj`, hidden, heads * headSize);
    matrix(`${layer}.mlp.gate_proj`, mlp, hidden);
    matrix(`${layer}.mlp.up_proj`, mlp, hidden);
    matrix(`${layer}.mlp.down_proj`, hidden, mlp);
    norm(`${layer}.input_layernorm`, hidden);
    norm(`${layer}.post_attention_layernorm`, hidden);
  }
  norm('model.norm', hidden);
  if (!config.tie_word_embeddings) matrix('lm_head', config.vocab_size, hidden);
  return weights;
}

/** The files of a checkpoint, by name. */
export function tinyCheckpoint({
  config: changes = {},
  dtype = 'F32',
  shards = 1,
  edit = undefined as ((weights: Weights) => void) | undefined,
} = {}) {
  const config = { ...BASE, ...changes };
  const weights = randomWeights(config);
  edit?.(weights);
  const entries = Object.entries(weights);
  const shardName = (shard: number) =>
    shards === 1 ? 'model.safetensors' : `model-0000${shard + 1}-of-0000${shards}.safetensors`;
  const files: Record<string, Uint8Array | object> = {
    'config.json': config,
    'tokenizer.json': byteTokenizer(),
    'tokenizer_config.json': {
      tokenizer_class: 'PreTrainedTokenizerFast',
      eos_token: '<|end|>',
      chat_template: TEMPLATE,
    },
  };
  // Dealt out in turn, so that a layer's query, key and value lie in different shards.
  for (let shard = 0; shard < shards; shard++) {
    files[shardName(shard)] = safetensors(
      Object.fromEntries(entries.filter((_, index) => index % shards === shard)),
      dtype,
    );
  }
  if (shards > 1) {
    const map = Object.fromEntries(
      entries.map(([name], index) => [name, shardName(index % shards)]),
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
