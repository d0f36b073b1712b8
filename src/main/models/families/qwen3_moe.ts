// Qwen3-MoE is a Qwen3 with routed experts in place of the MLP.
import { z } from 'zod';
import { routedExperts, router } from '../layers/experts.ts';
import { attentionOf, choiceOf, configSchema, expertCount, family, size, width } from './family.ts';
import { llama, llamaDecoder, llamaMlp } from './llama.ts';
import { normedAttention } from './qwen3.ts';

export const qwen3_moe = family({
  modelTypes: ['qwen3_moe'],
  schema: configSchema.extend({
    num_key_value_heads: width.default(4),
    intermediate_size: width.default(6144),
    use_sliding_window: z.boolean().default(false),
    sliding_window: size.nullable().default(4096),
    // Published configs have the first name, and transformers 5 saves the second.
    num_experts: expertCount.default(128),
    num_local_experts: expertCount.nullish(),
    num_experts_per_tok: size.default(8),
    moe_intermediate_size: width.default(768),
    norm_topk_prob: z.boolean().default(false),
    decoder_sparse_step: size.default(1),
    mlp_only_layers: z.array(z.int()).nullish(),
  }),
  // The router and all experts read one norm, so only layers without them balance their MLP.
  balanced: llama.balanced,
  gguf: {
    architectures: ['qwen3moe'],
    config(metadata) {
      // Qwen3-Coder's files say that they have no shared expert.
      metadata.allowOnly('expert_shared_feed_forward_length', 0);
      // Only Ollama writes this. llama.cpp always normalises.
      return { norm_topk_prob: metadata.read('norm_top_k_prob', z.boolean()) ?? true };
    },
  },
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    const window = config.use_sliding_window ? config.sliding_window : null;
    const count = config.num_local_experts ?? config.num_experts;
    const hasExperts = (index: number): boolean =>
      count > 0 &&
      (index + 1) % config.decoder_sparse_step === 0 &&
      !config.mlp_only_layers?.includes(index);
    return llamaDecoder(
      graph,
      config,
      { epsilon: config.rms_norm_eps },
      (x) => normedAttention(x, attention, config, window),
      (x, index) =>
        hasExperts(index)
          ? routedExperts(x, router(x, 'mlp.gate', count), 'mlp.experts', {
              ...choiceOf(count, config.num_experts_per_tok),
              width: config.moe_intermediate_size,
              renormalizes: config.norm_topk_prob,
            })
          : llamaMlp(x, config),
    );
  },
});
