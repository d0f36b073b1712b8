// gpt-oss has biased and clamped experts, attention with sinks, and a window in every other layer.
import { z } from 'zod';
import { routedExperts, router } from '../layers/experts.ts';
import { linear } from '../layers/linear.ts';
import {
  attentionOf,
  choiceOf,
  configSchema,
  expertCount,
  family,
  layerType,
  positions,
  QUERY_KEY_VALUE,
  size,
  width,
} from './family.ts';
import { llamaDecoder } from './llama.ts';
import { ropeSchema } from './rope.ts';

const YARN = { rope_type: 'yarn', factor: 32, original_max_position_embeddings: 4096 };

export const gpt_oss = family({
  modelTypes: ['gpt_oss'],
  schema: configSchema.extend({
    num_key_value_heads: width.nullable().default(8),
    max_position_embeddings: positions.default(131_072),
    rope_parameters: z.preprocess((rope) => rope ?? { ...YARN, truncate: false }, ropeSchema),
    rms_norm_eps: z.number().positive().default(1e-5),
    attention_bias: z.boolean().default(true),
    sliding_window: size.nullable().default(128),
    num_local_experts: expertCount.min(1).default(128),
    num_experts: expertCount.min(1).nullish(),
    num_experts_per_tok: size.default(4),
    swiglu_alpha: z.number().positive().default(1.702),
    swiglu_limit: z.number().positive().default(7),
  }),
  interleavesExperts: true,
  // The router and all experts read one norm, which therefore stays as it is.
  balanced: ['self_attn.v_proj'],
  gguf: {
    // The second is Ollama's, whose files don't say that their factor is YaRN's.
    architectures: ['gpt-oss', 'gptoss'],
    config(metadata, usual) {
      const rope = ropeSchema.parse(usual.rope_parameters);
      const trained = metadata.number('rope.scaling.original_context_length');
      const isUnnamed = rope.factor && !metadata.read('rope.scaling.type', z.string());
      const yarn = { rope_type: 'yarn', original_max_position_embeddings: trained };
      return {
        sliding_window: metadata.number('attention.sliding_window'),
        rope_parameters: { ...rope, ...(isUnnamed && yarn) },
      };
    },
    tensors: () => ({
      attn_sinks: 'self_attn.sinks',
      'attn_sinks.weight': 'self_attn.sinks',
      attn_out: 'self_attn.o_proj',
      post_attention_norm: 'post_attention_layernorm',
      ffn_gate_inp: 'mlp.router',
    }),
    tokenizer: () => ({ pre: 'gpt-4o' }),
  },
  describe(graph, config) {
    const attention = attentionOf(graph, config, { headSize: 64, theta: 150_000 });
    const bias = config.attention_bias;
    const experts = {
      ...choiceOf(config.num_experts ?? config.num_local_experts, config.num_experts_per_tok),
      width: config.intermediate_size,
      renormalizes: true,
      activation: { alpha: config.swiglu_alpha, limit: config.swiglu_limit },
      bias: true,
    };
    return llamaDecoder(
      graph,
      config,
      { epsilon: config.rms_norm_eps },
      (x, index) => {
        const type = layerType(config, index, 'full_attention', 'sliding_attention');
        const slides = type ? type === 'sliding_attention' : index % 2 === 0;
        const projected = attention.project(x, QUERY_KEY_VALUE, { bias });
        const window = slides ? config.sliding_window : null;
        const attended = attention.attend(projected, window, 'self_attn.sinks');
        return linear(attended, 'self_attn.o_proj', x.width, { bias });
      },
      (x) => {
        const logits = router(x, 'mlp.router', experts.count, { bias: true });
        return routedExperts(x, logits, 'mlp.experts', experts);
      },
    );
  },
});
