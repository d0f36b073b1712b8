import type { Weights } from '../tiny-checkpoint.ts';
import { Drawing, named, type Checkpoints } from '../tiny-family.ts';

const [SLIDING, FULL] = ['sliding_attention', 'full_attention'];
const COMMON = { tie_word_embeddings: true, sliding_window: 20, head_dim: 16, pad_token_id: 0 };

/** Gemma 3's norms multiply by `1 + weight`, and Gemma 4's by the weight. */
function draw(config): Weights {
  const drawing = new Drawing();
  const { hidden_size: hidden, num_hidden_layers: layers, vocab_size: tokens } = config;
  const isFour = config.model_type.startsWith('gemma4');
  const norm = (name: string, size: number, centre = 1) =>
    drawing.values(`${name}.weight`, [size], centre - (isFour ? 0 : 1), 0.3 * centre);
  const input = config.hidden_size_per_layer_input;

  drawing.matrix('model.embed_tokens.weight', [tokens, hidden], 2);
  if (input) {
    drawing.matrix('model.embed_tokens_per_layer.weight', [tokens, layers * input], 2);
    drawing.linear('model.per_layer_model_projection', layers * input, hidden);
    norm('model.per_layer_projection_norm', input);
  }
  for (let index = 0; index < layers; index++) {
    const layer = `model.layers.${index}`;
    const isFull = isFour && config.layer_types[index] === FULL;
    const hasNoValues = isFull && config.attention_k_eq_v;
    const size = isFull ? config.global_head_dim : config.head_dim;
    const keyHeads = hasNoValues ? config.num_global_key_value_heads : config.num_key_value_heads;
    // As in the published files, a layer that shares keys and values has tensors for its own too.
    const heads = { ...config, head_dim: size, num_key_value_heads: keyHeads };
    drawing.attention(`${layer}.self_attn`, heads, config.attention_bias);
    if (hasNoValues) delete drawing.weights[`${layer}.self_attn.v_proj.weight`];
    // Gemma 4 doesn't divide its scores by the root of the heads' size.
    norm(`${layer}.self_attn.q_norm`, size, isFour ? 1 / Math.sqrt(size) : 1);
    norm(`${layer}.self_attn.k_norm`, size);
    const isWide = config.use_double_wide_mlp && index >= layers - config.num_kv_shared_layers;
    drawing.mlp(`${layer}.mlp`, hidden, (isWide ? 2 : 1) * config.intermediate_size);
    for (const name of ['input', 'pre_feedforward']) norm(`${layer}.${name}_layernorm`, hidden);
    for (const name of ['attention', 'feedforward'])
      norm(`${layer}.post_${name}_layernorm`, hidden, 0.5);
    if (isFour) drawing.values(`${layer}.layer_scalar`, [1], 0.9, 0.2);
    if (input) {
      drawing.linear(`${layer}.per_layer_input_gate`, input, hidden);
      drawing.linear(`${layer}.per_layer_projection`, hidden, input);
      norm(`${layer}.post_per_layer_input_norm`, hidden, 0.5);
    }
    if (!config.enable_moe_block) continue;
    const { num_experts: count, moe_intermediate_size: width } = config;
    drawing.linear(`${layer}.router.proj`, count, hidden);
    drawing.values(`${layer}.router.scale`, [hidden], 16, 8);
    drawing.values(`${layer}.router.per_expert_scale`, [count], 1, 0.5);
    drawing.matrix(`${layer}.experts.gate_up_proj`, [count, 2 * width, hidden]);
    drawing.matrix(`${layer}.experts.down_proj`, [count, hidden, width]);
    norm(`${layer}.pre_feedforward_layernorm_2`, hidden);
    norm(`${layer}.post_feedforward_layernorm_1`, hidden);
    norm(`${layer}.post_feedforward_layernorm_2`, hidden, 0.7);
  }
  // It has either sign, or a tied head would only repeat the last token.
  drawing.values('model.norm.weight', [hidden], isFour ? 0 : -1, 1);
  if (!config.tie_word_embeddings) drawing.matrix('lm_head.weight', [tokens, hidden], 2);
  return drawing.weights;
}

/** Moves the text model's tensors to where a published checkpoint has them, beside these others. */
const under =
  (prefix: string, ...others: string[]) =>
  (weights: Weights) => {
    for (const name of Object.keys(weights)) {
      weights[name.replace('model.', prefix)] = weights[name];
      delete weights[name];
    }
    for (const name of others) weights[name] = { shape: [2], values: new Float32Array(2) };
  };

const nested =
  (type: string, name: string, leftOut: string[] = []) =>
  (text: object) => ({
    model_type: type,
    architectures: [`${name}ForConditionalGeneration`],
    text_config: Object.fromEntries(
      Object.entries(text).filter(
        ([key]) => !['architectures', 'rope_theta', ...leftOut].includes(key),
      ),
    ),
  });

const GEMMA_3 = { ...named('gemma3_text', 'Gemma3'), ...COMMON };
const GEMMA_4 = {
  ...named('gemma4_text', 'Gemma4'),
  ...COMMON,
  global_head_dim: 64,
  final_logit_softcapping: 4.5,
  hidden_size_per_layer_input: 0,
  layer_types: [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL],
};
const KEYS_AS_VALUES = { attention_k_eq_v: true, num_global_key_value_heads: 1 };
/** llama.cpp looks its GELU up in a table of float16, so it is less exact than usual. */
const gguf = { tolerance: { floats: 6e-4 } };
const GEMMA = { draw, exceedsFloat16: true };

export const CHECKPOINTS: Checkpoints = {
  'Gemma 3': {
    ...GEMMA,
    isInBaseSuite: true,
    gguf,
    config: {
      ...GEMMA_3,
      sliding_window_pattern: 3,
      query_pre_attn_scalar: 24,
      rope_theta: 5000,
      rope_local_base_freq: 300,
      rope_scaling: { rope_type: 'linear', factor: 8 },
    },
  },
  'Gemma 3 with defaults left out, and a stream beyond float16': {
    ...GEMMA,
    config: {
      ...GEMMA_3,
      tie_word_embeddings: false,
      attention_bias: true,
      final_logit_softcapping: 3.5,
      rope_theta: undefined,
      rms_norm_eps: undefined,
      rope_parameters: { full_attention: { rope_type: 'linear', factor: 2 } },
    },
    edit(weights) {
      for (const [name, { values }] of Object.entries(weights)) {
        if (name.includes('embed_tokens')) values.set(values.map((value) => value * 4e4));
        if (name.includes('.post_')) values.set(values.map((value) => (1 + value) * 4e4));
      }
    },
  },
  'Gemma 4 with inputs for each layer, and shared keys and values': {
    ...GEMMA,
    isInBaseSuite: true,
    gguf: { ...gguf, types: ['F32', 'BF16', 'Q8_0', 'Q4_0'] },
    config: {
      ...GEMMA_4,
      num_hidden_layers: 7,
      layer_types: [SLIDING, SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
      hidden_size_per_layer_input: 32,
      vocab_size_per_layer_input: 260,
      num_kv_shared_layers: 4,
      use_double_wide_mlp: true,
    },
    shards: 2,
    edit: under('model.language_model.', 'model.vision_tower.std_bias', 'model.audio_tower.bias'),
    publish: nested('gemma4', 'Gemma4', ['tie_word_embeddings']),
  },
  'Gemma 4 with keys as values, and heads by layer': {
    ...GEMMA,
    config: {
      ...GEMMA_4,
      ...KEYS_AS_VALUES,
      ...named('gemma4_unified_text', 'Gemma4Unified'),
      global_head_dim: 32,
      rope_parameters: {
        [SLIDING]: { rope_type: 'default', rope_theta: 300 },
        [FULL]: {
          rope_type: 'proportional',
          rope_theta: 50,
          partial_rotary_factor: 0.4,
          factor: 2,
        },
      },
    },
    publish(config) {
      const heads = { head_dim: 32, num_key_value_heads: 1 };
      const leftOut = [
        'global_head_dim',
        'num_global_key_value_heads',
        'hidden_size_per_layer_input',
      ];
      const kept = Object.entries(config).filter(([key]) => !leftOut.includes(key));
      return { ...Object.fromEntries(kept), per_layer_config: { '02': heads, '05': heads } };
    },
  },
  'Gemma 4 with experts': {
    ...GEMMA,
    gguf,
    config: {
      ...GEMMA_4,
      ...KEYS_AS_VALUES,
      enable_moe_block: true,
      num_experts: 6,
      top_k_experts: 2,
      moe_intermediate_size: 32,
    },
    edit: under('model.language_model.', 'model.embed_vision.embedding_projection.weight'),
    publish: nested('gemma4', 'Gemma4'),
  },
};
