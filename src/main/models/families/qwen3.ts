// Qwen3 is a Qwen2 that normalises each head's query and key, in place of the biases.
import type { Attention } from '../layers/attention.ts';
import type { Value } from '../layers/graph.ts';
import { linear } from '../layers/linear.ts';
import { headNorm } from '../layers/norms.ts';
import { attentionOf, family, QUERY_KEY_VALUE, type Config } from './family.ts';
import { llama, llamaDecoder } from './llama.ts';
import { qwen2, windowOf } from './qwen2.ts';

export const qwen3 = family({
  modelTypes: ['qwen3'],
  schema: qwen2.schema,
  balanced: llama.balanced,
  gguf: { architectures: ['qwen3'] },
  describe(graph, config) {
    const attention = attentionOf(graph, config, { headSize: 128 });
    return llamaDecoder(graph, config, { epsilon: config.rms_norm_eps }, (x, index) =>
      normedAttention(x, attention, config, windowOf(config, index)),
    );
  },
});

export function normedAttention(
  x: Value,
  attention: Attention,
  { rms_norm_eps: epsilon, attention_bias: bias }: Config,
  window: number | null,
): Value {
  const projected = attention.project(x, QUERY_KEY_VALUE, {
    bias,
    query: (query) => headNorm(query, 'self_attn.q_norm', attention.heads.size, { epsilon }),
    key: (key) => headNorm(key, 'self_attn.k_norm', attention.heads.size, { epsilon }),
  });
  return linear(attention.attend(projected, window), 'self_attn.o_proj', x.width, { bias });
}
