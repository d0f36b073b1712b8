// Checkpoints with random weights, for the self-test and the benchmark.
import fs from 'node:fs';
import path from 'node:path';
import { bytesOf, elementCount } from '../../../shared/tensor.ts';
import { architectureOf } from './architecture.ts';

/** The config.json of a decoder that has the operators of a real one, and takes a second to make. */
export const SMALL_DECODER = {
  model_type: 'llama',
  hidden_size: 256,
  // Four groups of weights and a part of a fifth, which some devices take only after a rewrite.
  intermediate_size: 608,
  num_hidden_layers: 4,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  max_position_embeddings: 256,
  rms_norm_eps: 1e-5,
  rope_theta: 10_000,
  vocab_size: 1024,
  tie_word_embeddings: true,
};
/** Any family's config.json will do, if it has these settings. */
export type Shape = typeof SMALL_DECODER;

/** One layer with the sizes of Qwen3-1.7B's 28. Compilers that take a small layer may fail on this. */
export const REAL_LAYER = {
  ...SMALL_DECODER,
  model_type: 'qwen3',
  hidden_size: 2048,
  intermediate_size: 6144,
  num_hidden_layers: 1,
  num_attention_heads: 16,
  num_key_value_heads: 8,
  head_dim: 128,
  max_position_embeddings: 40_960,
  rms_norm_eps: 1e-6,
  rope_theta: 1_000_000,
};

const BFLOAT16_ONE = 0x3f80;

/** Writes a bfloat16 checkpoint with seeded random weights. Speed does not depend on their values. */
export function writeRandomCheckpoint(folder: string, shape: Shape): void {
  const write = (name: string, value: object): void =>
    fs.writeFileSync(path.join(folder, name), JSON.stringify(value));
  fs.mkdirSync(folder, { recursive: true });
  write('config.json', shape);
  const vocab = Object.fromEntries(
    Array.from({ length: shape.vocab_size }, (_, id) => [`t${id}`, id]),
  );
  const parts = { normalizer: null, pre_tokenizer: null, post_processor: null };
  write('tokenizer.json', {
    ...parts,
    decoder: { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true },
    added_tokens: [],
    model: { type: 'BPE', vocab, merges: [] },
  });

  const tensors = [...architectureOf(shape).shapes];
  let offset = 0;
  const entries = tensors.map(([name, sizes]) => {
    const range = [offset, (offset += 2 * elementCount(sizes))];
    const stored = name.startsWith('lm_head.') ? name : `model.${name}`;
    return [stored, { dtype: 'BF16', shape: sizes, data_offsets: range }] as const;
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const file = path.join(folder, 'model.safetensors');
  fs.writeFileSync(
    file,
    Buffer.concat([bytesOf(BigUint64Array.of(BigInt(header.length))), header]),
  );
  let state = 1;
  for (const [, sizes] of tensors) {
    const values = new Uint16Array(elementCount(sizes)).fill(BFLOAT16_ONE);
    for (let index = 0; sizes.length > 1 && index < values.length; index++) {
      state = (Math.imul(state, 1664525) + 1013904223) | 0;
      // Either sign, and a magnitude from 1/128 to 1/32.
      values[index] = 0x3c00 | ((state >>> 16) & 0x80ff);
    }
    fs.appendFileSync(file, bytesOf(values));
  }
}
