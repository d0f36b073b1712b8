// The tiny Llama of tiny-checkpoint.ts as a GGUF file, so that transformers' recorded answers hold for it.
import { ggufBytes, type WrittenTensor } from '../../bench/gguf-bytes.ts';
import { halfFromFloat } from '../../src/shared/tensor-values.ts';
import { TEMPLATE, tinyCheckpoint, type Weights } from './tiny-checkpoint.ts';

const NAMES = {
  'model.embed_tokens': 'token_embd',
  'model.norm': 'output_norm',
  lm_head: 'output',
  'model.layers': 'blk',
  input_layernorm: 'attn_norm',
  post_attention_layernorm: 'ffn_norm',
  'self_attn.o_proj': 'attn_output',
  'self_attn.': 'attn_',
  'mlp.': 'ffn_',
  _proj: '',
};

export const ggufName = (name: string) =>
  Object.entries(NAMES).reduce((text, [from, to]) => text.replace(from, to), name);

/** In a head of the file, rows 0, 1, 2, 3 are rows 0, size / 2, 1, size / 2 + 1 of the checkpoint. */
export function inGgufOrder(name: string, { shape, values }: Weights[string], size: number) {
  const interleave = (_, index: number) => {
    const place = Math.floor(index / shape[1]) % size;
    return values[index + ((place >> 1) + (place % 2) * (size / 2) - place) * shape[1]];
  };
  return /[qk]_proj/.test(name) ? values.map(interleave) : values;
}

/** A block has a float16 scale, and then 32 signed bytes. */
function q8_0(values: Float32Array) {
  const bytes = Buffer.alloc((values.length / 32) * 34);
  for (let block = 0; 32 * block < values.length; block++) {
    const own = values.subarray(32 * block, 32 * block + 32);
    const scale = Math.max(...own.map(Math.abs)) / 127;
    bytes.writeUInt16LE(halfFromFloat(scale), 34 * block);
    own.forEach((value, at) => bytes.writeInt8(Math.round(value / scale), 34 * block + 2 + at));
  }
  return bytes;
}

export function floatTensor(shape: number[], values: ArrayLike<number>): WrittenTensor {
  return { shape, type: 0, bytes: new Uint8Array(Float32Array.from(values).buffer) };
}

export interface TinyGguf {
  metadata: Record<string, unknown>;
  tensors: Record<string, WrittenTensor>;
}

/** What the file holds. Its matrices are Q8_0 or float32. */
export function tinyGgufContents({
  config: changes = {},
  isQuantized = false,
  draw = undefined as (() => Weights) | undefined,
} = {}): TinyGguf {
  let weights: Weights = {};
  const files = tinyCheckpoint({ config: changes, draw, edit: (drawn) => void (weights = drawn) });
  const config = files['config.json'] as Record<string, number>;
  const size = config.hidden_size / config.num_attention_heads;
  const tensors = Object.entries(weights).map(([name, { shape, values }]) => {
    const stored = inGgufOrder(name, { shape, values }, size);
    return [
      ggufName(name),
      isQuantized && shape.length > 1
        ? { shape, type: 8, bytes: q8_0(stored) }
        : floatTensor(shape, stored),
    ];
  });
  const { vocab } = (files['tokenizer.json'] as { model: { vocab: object } }).model;
  const bytes = Object.keys(vocab).sort((a, b) => vocab[a] - vocab[b]);
  const metadata = {
    'general.architecture': 'llama',
    'general.name': 'Tiny Llama',
    'llama.block_count': config.num_hidden_layers,
    'llama.context_length': config.max_position_embeddings,
    'llama.embedding_length': config.hidden_size,
    'llama.feed_forward_length': config.intermediate_size,
    'llama.attention.head_count': config.num_attention_heads,
    'llama.attention.head_count_kv': config.num_key_value_heads,
    'llama.attention.layer_norm_rms_epsilon': config.rms_norm_eps,
    'llama.rope.freq_base': config.rope_theta,
    'tokenizer.ggml.model': 'gpt2',
    'tokenizer.ggml.pre': 'smollm',
    'tokenizer.ggml.tokens': [...bytes, '<|start|>', '<|end|>', '[PAD258]', '[PAD259]'],
    'tokenizer.ggml.token_type': [...bytes.map(() => 1), 3, 3, 5, 5],
    'tokenizer.ggml.merges': [],
    'tokenizer.ggml.eos_token_id': 257,
    'tokenizer.chat_template': TEMPLATE,
  };
  return { metadata, tensors: Object.fromEntries(tensors) };
}

/** The file, with some keys and tensors added, replaced, or left out where they are undefined. */
export function ggufFile(contents: TinyGguf, metadata = {}, tensors = {}) {
  return ggufBytes({ ...contents.metadata, ...metadata }, { ...contents.tensors, ...tensors });
}

/** The parts of a split file, by their names. As llama.cpp splits, only the first has the metadata. */
export function splitGguf({ metadata, tensors }: TinyGguf, stem: string, count: number) {
  const all = Object.entries(tensors);
  const parts = Array.from({ length: count }, (_, part) => {
    const split = { 'split.no': part, 'split.count': count, 'split.tensors.count': all.length };
    // Dealt out in turn, so that a layer's query, key and value lie in different parts.
    const own = Object.fromEntries(all.filter((_, index) => index % count === part));
    const bytes = ggufBytes({ ...(part === 0 && metadata), ...split }, own);
    return [`${stem}-0000${part + 1}-of-0000${count}.gguf`, bytes] as const;
  });
  return Object.fromEntries(parts);
}

/** The change that gives the first layer's gate a type that Stagecoach doesn't read: NVFP4. */
export function withUnreadType({ tensors }: TinyGguf) {
  return { 'blk.0.ffn_gate.weight': { ...tensors['blk.0.ffn_gate.weight'], type: 40 } };
}
