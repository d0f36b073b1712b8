import { decoderOf, named, type Checkpoints } from '../tiny-family.ts';

const PHI3 = { ...named('phi3', 'Phi3'), num_hidden_layers: 3, pad_token_id: 0 };

/** The recorded prompts have 40 and 300 tokens, so one of their answers passes the trained length. */
const longRope = (type: string, pairs: number, trained: 46 | 305) => ({
  original_max_position_embeddings: trained,
  rope_scaling: {
    type,
    short_factor: Array.from({ length: pairs }, (_, pair) => 1 + pair / 10),
    long_factor: Array.from({ length: pairs }, (_, pair) => 1.5 + 2 * pair),
  },
});

const draw = decoderOf((drawing, layer, config) => {
  const { hidden_size: hidden, intermediate_size: width } = config;
  const keys = (config.num_key_value_heads * hidden) / config.num_attention_heads;
  // With flatter attention, both rotations would give the same tokens.
  drawing.matrix(`${layer}.self_attn.qkv_proj.weight`, [hidden + 2 * keys, hidden], 1.7);
  drawing.linear(`${layer}.self_attn.o_proj`, hidden, hidden);
  drawing.linear(`${layer}.mlp.gate_up_proj`, 2 * width, hidden);
  drawing.linear(`${layer}.mlp.down_proj`, hidden, width);
});

/** That sharper attention also magnifies rounding, about three times. */
const PHI = { draw, tolerance: { int8: 0.08, int4: 0.45 } };

export const CHECKPOINTS: Checkpoints = {
  'Phi-3 with a window': { ...PHI, config: { ...PHI3, sliding_window: 20 }, dtype: 'BF16' },
  'Phi-3 with LongRoPE': {
    ...PHI,
    config: { ...PHI3, ...longRope('su', 8, 305), sliding_window: 30 },
    shards: 2,
    gguf: {},
  },
  'Phi-4-mini, with partial rotary and LongRoPE': {
    isInBaseSuite: true,
    gguf: {},
    ...PHI,
    config: {
      ...PHI3,
      ...longRope('longrope', 12, 46),
      num_attention_heads: 2,
      num_key_value_heads: 1,
      partial_rotary_factor: 0.75,
      sliding_window: 262144,
      tie_word_embeddings: true,
    },
  },
};
