import fs from 'node:fs';
import path from 'node:path';
import { writeRandomCheckpoint } from '../src/main/models/families/random.ts';

export { writeRandomCheckpoint };

export const SMOLLM2_360M = {
  model_type: 'llama',
  hidden_size: 960,
  intermediate_size: 2560,
  num_hidden_layers: 32,
  num_attention_heads: 15,
  num_key_value_heads: 5,
  max_position_embeddings: 8192,
  rms_norm_eps: 1e-5,
  rope_theta: 100_000,
  vocab_size: 49_152,
  tie_word_embeddings: true,
};

export const SMOLLM2_1700M = {
  ...SMOLLM2_360M,
  hidden_size: 2048,
  intermediate_size: 8192,
  num_hidden_layers: 24,
  num_attention_heads: 32,
  num_key_value_heads: 32,
  rope_theta: 130_000,
};

const TEMPLATE =
  "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}<|end|>{% endfor %}" +
  '{% if add_generation_prompt %}assistant: {% endif %}';

/** A tiny chat model with a token for each ASCII letter, so that a grammar can spell JSON. */
export function writeChatCheckpoint(folder: string, layers: number): void {
  const write = (name: string, value: object): void =>
    fs.writeFileSync(path.join(folder, name), JSON.stringify(value));
  const visible = Array.from({ length: 94 }, (_, index) => String.fromCharCode(33 + index));
  // Byte-level tokenizers write a space so.
  const letters = [...visible, 'Ġ'];
  writeRandomCheckpoint(folder, {
    model_type: 'llama',
    hidden_size: 64,
    intermediate_size: 128,
    num_hidden_layers: layers,
    num_attention_heads: 4,
    num_key_value_heads: 2,
    max_position_embeddings: 1024,
    rms_norm_eps: 1e-5,
    rope_theta: 10_000,
    vocab_size: letters.length + 1,
    tie_word_embeddings: false,
  });
  const level = { type: 'ByteLevel', add_prefix_space: false, use_regex: false };
  write('tokenizer.json', {
    added_tokens: [{ id: letters.length, content: '<|end|>', special: true, normalized: false }],
    normalizer: null,
    pre_tokenizer: level,
    post_processor: null,
    decoder: level,
    model: {
      type: 'BPE',
      vocab: Object.fromEntries(letters.map((letter, id) => [letter, id])),
      merges: [],
    },
  });
  write('tokenizer_config.json', { eos_token: '<|end|>', chat_template: TEMPLATE });
}
