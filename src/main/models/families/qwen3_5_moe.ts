// The MoEs of Qwen3.5 and 3.6 have routed experts, and one that is shared, in place of the MLP.
import { routedExperts, router, withSharedExpert } from '../layers/experts.ts';
import { choiceOf, expertCount, family, maybeNested, size, width } from './family.ts';
import { describeQwen3_5, qwen3_5, qwen3_5Gguf, textSchema } from './qwen3_5.ts';

const SHARED = { name: 'mlp.shared_expert', gate: 'mlp.shared_expert_gate' };

export const qwen3_5_moe = family({
  modelTypes: ['qwen3_5_moe', 'qwen3_5_moe_text'],
  schema: maybeNested(
    textSchema.extend({
      num_key_value_heads: width.default(2),
      // Its configs have none, and no layer reads it.
      intermediate_size: width.catch(1),
      num_experts: expertCount.min(1).default(256),
      num_experts_per_tok: size.default(8),
      moe_intermediate_size: width.default(512),
      shared_expert_intermediate_size: width.default(512),
    }),
  ),
  prefix: qwen3_5.prefix,
  unneeded: qwen3_5.unneeded,
  tower: qwen3_5.tower,
  // The router and all experts read one norm, which therefore stays as it is.
  balanced: ['self_attn.v_proj', 'linear_attn.in_proj_qkv', `${SHARED.name}.down_proj`],
  gguf: {
    ...qwen3_5Gguf,
    architectures: ['qwen35moe'],
    config(metadata) {
      // Only Ollama writes this.
      metadata.allowOnly('norm_top_k_prob', true);
      return {
        ...qwen3_5Gguf.config(metadata),
        shared_expert_intermediate_size:
          metadata.number('expert_shared_feed_forward_length') ??
          metadata.shapeOf('blk.0.ffn_up_shexp.weight')?.[0],
      };
    },
    tensors: (config) => ({
      ...qwen3_5Gguf.tensors(config),
      ffn_gate_inp_shexp: SHARED.gate,
      ffn_gate_shexp: `${SHARED.name}.gate_proj`,
      ffn_up_shexp: `${SHARED.name}.up_proj`,
      ffn_down_shexp: `${SHARED.name}.down_proj`,
    }),
  },
  describe(graph, config) {
    const choice = choiceOf(config.num_experts, config.num_experts_per_tok);
    const experts = { ...choice, width: config.moe_intermediate_size, renormalizes: true };
    return describeQwen3_5(graph, config, (x) => {
      const routed = routedExperts(x, router(x, 'mlp.gate', choice.count), 'mlp.experts', experts);
      const shared = { ...SHARED, width: config.shared_expert_intermediate_size };
      return withSharedExpert(routed, x, shared);
    });
  },
});
