export { writeRandomCheckpoint } from '../src/main/models/checkpoint/random.ts';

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
