import { decoderOf, named, type Checkpoints } from '../tiny-family.ts';

const GRANITE = {
  num_hidden_layers: 3,
  embedding_multiplier: 0.6,
  attention_multiplier: 0.125,
  residual_multiplier: 0.45,
  logits_scaling: 0.8,
  tie_word_embeddings: true,
};
const GRANITE_4 = {
  ...GRANITE,
  ...named('granitemoehybrid', 'GraniteMoeHybrid'),
  layer_types: ['attention', 'attention', 'attention'],
  shared_intermediate_size: 96,
  mamba_n_heads: 4,
};
const EXPERTS = { num_local_experts: 6, num_experts_per_tok: 3, intermediate_size: 32 };

const draw = decoderOf((drawing, layer, config) => {
  const { hidden_size: hidden, intermediate_size: width, num_local_experts: count } = config;
  drawing.attention(`${layer}.self_attn`, config, config.attention_bias);
  if (config.model_type === 'granite') drawing.mlp(`${layer}.mlp`, hidden, width, config.mlp_bias);
  if (count) {
    const name = `${layer}.block_sparse_moe`;
    drawing.linear(`${name}.router.layer`, count, hidden);
    drawing.matrix(`${name}.input_linear.weight`, [count, 2 * width, hidden]);
    drawing.matrix(`${name}.output_linear.weight`, [count, hidden, width]);
  }
  const shared = config.shared_intermediate_size;
  if (!shared) return;
  drawing.linear(`${layer}.shared_mlp.input_linear`, 2 * shared, hidden);
  drawing.linear(`${layer}.shared_mlp.output_linear`, hidden, shared);
});

export const CHECKPOINTS: Checkpoints = {
  'Granite 3, with biases': {
    draw,
    gguf: {},
    config: { ...GRANITE, ...named('granite', 'Granite'), attention_bias: true, mlp_bias: true },
  },
  'Granite 3 MoE': {
    draw,
    gguf: {},
    config: { ...GRANITE, ...named('granitemoe', 'GraniteMoe'), ...EXPERTS },
    dtype: 'BF16',
  },
  'Granite 4 without Mamba': {
    isInBaseSuite: true,
    draw,
    gguf: {},
    config: {
      ...GRANITE_4,
      num_local_experts: 0,
      num_experts_per_tok: 0,
      position_embedding_type: 'rope',
    },
  },
  'Granite 4 with experts and a shared MLP, and no positions': {
    draw,
    gguf: {},
    config: { ...GRANITE_4, ...EXPERTS, position_embedding_type: 'nope' },
  },
};
