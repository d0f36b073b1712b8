import { toMxfp4 } from '../published-weights.ts';
import { decoderOf, named, type Checkpoints } from '../tiny-family.ts';

const GPT_OSS = {
  ...named('gpt_oss', 'GptOss'),
  num_hidden_layers: 3,
  head_dim: 32,
  num_local_experts: 6,
  num_experts_per_tok: 3,
  sliding_window: 12,
  rope_theta: 150000,
  rope_scaling: {
    rope_type: 'yarn',
    factor: 16,
    original_max_position_embeddings: 64,
    beta_fast: 32,
    beta_slow: 1,
    truncate: false,
  },
};

const draw = decoderOf((drawing, layer, config) => {
  const { hidden_size: hidden, intermediate_size: width, num_local_experts: count } = config;
  drawing.attention(`${layer}.self_attn`, config, true);
  drawing.values(`${layer}.self_attn.sinks`, [config.num_attention_heads], 2, 2);
  drawing.linear(`${layer}.mlp.router`, count, hidden, true);
  const experts = `${layer}.mlp.experts`;
  drawing.matrix(`${experts}.gate_up_proj`, [count, hidden, 2 * width], 2);
  // Some of these take gate and up past the usual limit of 7.
  const biases = drawing.values(`${experts}.gate_up_proj_bias`, [count, 2 * width], 0, 0.5);
  for (let index = 0; index < biases.length; index += 23) biases[index] *= 18;
  drawing.matrix(`${experts}.down_proj`, [count, width, hidden], 0.2);
  drawing.values(`${experts}.down_proj_bias`, [count, hidden], 0, 0.3);
});

export const CHECKPOINTS: Checkpoints = {
  'gpt-oss as published, in MXFP4': {
    isInBaseSuite: true,
    gguf: { types: ['F32', 'MXFP4_MOE', 'Q4_0'] },
    draw,
    config: { ...GPT_OSS, intermediate_size: 96, quantization_config: { quant_method: 'mxfp4' } },
    edit: toMxfp4,
    shards: 3,
  },
  // As in the published models, the experts' matrices are square, so no shape shows a transposition.
  'gpt-oss in floats, with its own limit and the default rotation': {
    draw,
    config: {
      ...GPT_OSS,
      intermediate_size: 64,
      swiglu_limit: 1.5,
      layer_types: ['full_attention', 'sliding_attention', 'sliding_attention'],
      max_position_embeddings: 131072,
      head_dim: 8,
      rope_scaling: undefined,
    },
    dtype: 'BF16',
  },
};
