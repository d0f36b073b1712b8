import { add } from '../layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../layers/linear.ts';
import { addAndNorm, headNorm, rmsNorm } from '../layers/norms.ts';
import { attentionOf, family, MLP, QUERY_KEY_VALUE, tablesOf, USUALLY_BALANCED } from './family.ts';
import { qwen2, windowOf } from './qwen2.ts';

export const qwen3 = family({
  modelTypes: ['qwen3'],
  schema: qwen2.schema,
  balanced: USUALLY_BALANCED,
  describe(graph, config) {
    const attention = attentionOf(graph, config, { headSize: 128 });
    const norm = { epsilon: config.rms_norm_eps };
    const bias = config.attention_bias;
    const tables = tablesOf(config);
    const hidden = graph.layers(embed(graph, tables), config.num_hidden_layers, (x, index) => {
      const projected = attention.project(rmsNorm(x, 'input_layernorm', norm), QUERY_KEY_VALUE, {
        bias,
        query: (query) => headNorm(query, 'self_attn.q_norm', attention.heads.size, norm),
        key: (key) => headNorm(key, 'self_attn.k_norm', attention.heads.size, norm),
      });
      const attended = attention.attend(projected, windowOf(config, index));
      const mixed = linear(attended, 'self_attn.o_proj', x.width, { bias });
      const [stream, normed] = addAndNorm(x, mixed, 'post_attention_layernorm', norm);
      return add(stream, gatedMlp(normed, MLP, config.intermediate_size), 'output');
    });
    return head(rmsNorm(hidden, 'norm', norm), tables);
  },
});
