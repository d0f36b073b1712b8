import { separateExperts, toFp8 } from '../published-weights.ts';
import type { Weights } from '../tiny-checkpoint.ts';
import { decoderOf, named, type Checkpoints } from '../tiny-family.ts';

const EXPERTS = { num_experts_per_tok: 3, moe_intermediate_size: 32, num_hidden_layers: 3 };
const QWEN3_MOE = { ...named('qwen3_moe', 'Qwen3Moe'), ...EXPERTS, head_dim: 32 };
const QWEN3_5_MOE = {
  ...named('qwen3_5_moe_text', 'Qwen3_5Moe'),
  ...EXPERTS,
  num_experts: 6,
  intermediate_size: undefined,
  shared_expert_intermediate_size: 96,
  layer_types: ['linear_attention', 'full_attention', 'linear_attention'],
  head_dim: 64,
  linear_conv_kernel_dim: 4,
  linear_num_key_heads: 2,
  linear_key_head_dim: 32,
  linear_num_value_heads: 4,
  linear_value_head_dim: 32,
  rope_theta: undefined,
  rope_parameters: {
    rope_type: 'default',
    rope_theta: 10000,
    partial_rotary_factor: 0.25,
    mrope_section: [3, 3, 2],
    mrope_interleaved: true,
  },
};
const FP8 = { quant_method: 'fp8', activation_scheme: 'dynamic', weight_block_size: [16, 32] };
const toBlocks = (weights: Weights) =>
  toFp8(weights, /_proj(_qkv|_z)?\.weight$/, '_scale_inv', { rows: 16, columns: 32 });

const qwen3 = decoderOf((drawing, layer, config, index) => {
  const { hidden_size: hidden, moe_intermediate_size: width } = config;
  drawing.attention(`${layer}.self_attn`, config, config.attention_bias);
  for (const part of ['q', 'k']) drawing.norm(`${layer}.self_attn.${part}_norm`, config.head_dim);
  if (config.mlp_only_layers?.includes(index))
    return drawing.mlp(`${layer}.mlp`, hidden, config.intermediate_size);
  const count = config.num_experts ?? config.num_local_experts;
  drawing.linear(`${layer}.mlp.gate`, count, hidden);
  drawing.matrix(`${layer}.mlp.experts.gate_up_proj`, [count, 2 * width, hidden]);
  drawing.matrix(`${layer}.mlp.experts.down_proj`, [count, hidden, width]);
});

const qwen3_5 = decoderOf((drawing, layer, config, index) => {
  const { hidden_size: hidden, moe_intermediate_size: width, num_experts: count } = config;
  if (config.layer_types[index] === 'full_attention') {
    const name = `${layer}.self_attn`;
    drawing.attention(name, config);
    drawing.linear(`${name}.q_proj`, 2 * config.num_attention_heads * config.head_dim, hidden);
    for (const part of ['q', 'k']) drawing.norm(`${name}.${part}_norm`, config.head_dim, 0);
  } else {
    const name = `${layer}.linear_attn`;
    const heads = config.linear_num_value_heads;
    const values = heads * config.linear_value_head_dim;
    const channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values;
    for (const [part, rows] of Object.entries({ qkv: channels, z: values, a: heads, b: heads }))
      drawing.linear(`${name}.in_proj_${part}`, rows, hidden);
    drawing.values(`${name}.conv1d.weight`, [channels, 1, 4], 0, 0.8);
    drawing.values(`${name}.A_log`, [heads], -5, 2);
    drawing.values(`${name}.dt_bias`, [heads], 0, 0.5);
    drawing.norm(`${name}.norm`, config.linear_value_head_dim);
    drawing.linear(`${name}.out_proj`, hidden, values);
  }
  drawing.linear(`${layer}.mlp.gate`, count, hidden);
  drawing.matrix(`${layer}.mlp.experts.gate_up_proj`, [count, 2 * width, hidden]);
  drawing.matrix(`${layer}.mlp.experts.down_proj`, [count, hidden, width]);
  drawing.mlp(`${layer}.mlp.shared_expert`, hidden, config.shared_expert_intermediate_size);
  drawing.linear(`${layer}.mlp.shared_expert_gate`, 1, hidden);
}, 0);

/** As published: beside a vision tower and a head that predicts further tokens. */
function nest(weights: Weights) {
  for (const [name, weight] of Object.entries(weights)) {
    delete weights[name];
    weights[name.replace('model.', 'model.language_model.')] = weight;
  }
  const values = new Float32Array(32).fill(1);
  weights['model.visual.patch_embed.proj.weight'] = { shape: [4, 1, 2, 2, 2], values };
  weights['mtp.layers.0.mlp.experts.0.down_proj.weight'] = { shape: [4, 8], values };
}
const nested = (config) => ({
  architectures: ['Qwen3_5MoeForConditionalGeneration'],
  model_type: 'qwen3_5_moe',
  text_config: { ...config, architectures: undefined },
  vision_config: { model_type: 'qwen3_5_moe', depth: 1 },
  tie_word_embeddings: false,
});

export const CHECKPOINTS: Checkpoints = {
  'Qwen3-MoE as published, its experts one by one in three files': {
    draw: qwen3,
    config: { ...QWEN3_MOE, num_experts: 12, norm_topk_prob: true },
    edit: separateExperts,
    dtype: 'BF16',
    shards: 3,
  },
  'Qwen3-MoE, wide enough for K-quants': {
    draw: qwen3,
    config: {
      ...QWEN3_MOE,
      ...{ hidden_size: 256, moe_intermediate_size: 256, head_dim: 64 },
      ...{ num_experts: 5, norm_topk_prob: true },
    },
    gguf: { types: ['F32', 'Q8_0', 'Q4_K_M'] },
  },
  'Qwen3-MoE with fused experts, a dense layer, biases and a window': {
    draw: qwen3,
    config: {
      ...QWEN3_MOE,
      num_local_experts: 6,
      mlp_only_layers: [1],
      attention_bias: true,
      use_sliding_window: true,
      sliding_window: 20,
    },
  },
  'Qwen3-MoE in FP8, with its scales in other files': {
    isInBaseSuite: true,
    draw: qwen3,
    config: { ...QWEN3_MOE, num_experts: 5, norm_topk_prob: true, quantization_config: FP8 },
    edit(weights) {
      separateExperts(weights);
      toBlocks(weights);
    },
    shards: 3,
  },
  'Qwen3.5-MoE as published, beside a vision tower': {
    isInBaseSuite: true,
    draw: qwen3_5,
    config: QWEN3_5_MOE,
    edit: nest,
    gguf: {},
    publish: nested,
    dtype: 'BF16',
    shards: 2,
  },
  'Qwen3.5-MoE in FP8, with YaRN': {
    draw: qwen3_5,
    config: {
      ...QWEN3_5_MOE,
      // YaRN's factor makes the context longer than this.
      max_position_embeddings: 128,
      rope_parameters: {
        ...QWEN3_5_MOE.rope_parameters,
        rope_type: 'yarn',
        factor: 4,
        original_max_position_embeddings: 128,
      },
      quantization_config: {
        ...FP8,
        modules_to_not_convert: ['lm_head', 'in_proj_a', 'in_proj_b', 'shared_expert_gate'],
      },
    },
    edit(weights) {
      separateExperts(weights);
      toBlocks(weights);
    },
  },
};
