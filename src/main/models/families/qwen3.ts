// Qwen3 is a Qwen2 that normalises each head's query and key, in place of the biases.
import { linear } from '../layers/linear.ts';
import { headNorm } from '../layers/norms.ts';
import { attentionOf, family, QUERY_KEY_VALUE } from './family.ts';
import { llama, llamaDecoder } from './llama.ts';
import { qwen2, windowOf } from './qwen2.ts';

export const qwen3 = family({
  modelTypes: ['qwen3'],
  schema: qwen2.schema,
  balanced: llama.balanced,
  gguf: { architectures: ['qwen3'] },
  describe(graph, config) {
    const attention = attentionOf(graph, config, { headSize: 128 });
    const norm = { epsilon: config.rms_norm_eps };
    const bias = config.attention_bias;
    return llamaDecoder(graph, config, norm, (x, index) => {
      const projected = attention.project(x, QUERY_KEY_VALUE, {
        bias,
        query: (query) => headNorm(query, 'self_attn.q_norm', attention.heads.size, norm),
        key: (key) => headNorm(key, 'self_attn.k_norm', attention.heads.size, norm),
      });
      const attended = attention.attend(projected, windowOf(config, index));
      return linear(attended, 'self_attn.o_proj', x.width, { bias });
    });
  },
});
