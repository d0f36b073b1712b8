import { decoderOf, named, type Checkpoints } from '../tiny-family.ts';

const SMOLLM3 = { ...named('smollm3', 'SmolLM3'), num_hidden_layers: 4, pad_token_id: 0 };

const draw = decoderOf((drawing, layer, config) => {
  drawing.attention(`${layer}.self_attn`, config, config.attention_bias);
  drawing.mlp(`${layer}.mlp`, config.hidden_size, config.intermediate_size, config.mlp_bias);
});

export const CHECKPOINTS: Checkpoints = {
  'SmolLM3 with YaRN': {
    isInBaseSuite: true,
    gguf: {},
    draw,
    config: {
      ...SMOLLM3,
      rope_scaling: { type: 'yarn', factor: 4, original_max_position_embeddings: 256 },
    },
  },
  'SmolLM3 with biases, heads of 8 and a window where it does not rotate': {
    draw,
    config: {
      ...SMOLLM3,
      num_attention_heads: 8,
      attention_bias: true,
      mlp_bias: true,
      no_rope_layers: [1, 0, 1, 0],
      use_sliding_window: true,
      sliding_window: 20,
      rope_theta: undefined,
      rope_parameters: {
        rope_type: 'yarn',
        factor: 8,
        original_max_position_embeddings: 128,
        beta_fast: 8,
        beta_slow: 2,
        mscale: 1,
        mscale_all_dim: 0.5,
      },
    },
  },
};
