import { z } from 'zod';
import { add } from '../layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../layers/linear.ts';
import { addAndNorm, rmsNorm } from '../layers/norms.ts';
import {
  attentionOf,
  configSchema,
  family,
  layerType,
  MLP,
  positions,
  QUERY_KEY_VALUE,
  tablesOf,
  USUALLY_BALANCED,
} from './family.ts';

export const llama = family({
  modelTypes: ['llama'],
  schema: configSchema.extend({
    max_position_embeddings: positions.default(2048),
    mlp_bias: z.boolean().nullish(),
  }),
  balanced: USUALLY_BALANCED,
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    const norm = { epsilon: config.rms_norm_eps };
    const bias = config.attention_bias;
    const tables = tablesOf(config);
    const hidden = graph.layers(embed(graph, tables), config.num_hidden_layers, (x, index) => {
      // transformers gives a Llama no window, whichever of the two its config says.
      layerType(config, index, 'full_attention', 'sliding_attention');
      const input = rmsNorm(x, 'input_layernorm', norm);
      const attended = attention.attend(attention.project(input, QUERY_KEY_VALUE, { bias }));
      const mixed = linear(attended, 'self_attn.o_proj', x.width, { bias });
      const [stream, normed] = addAndNorm(x, mixed, 'post_attention_layernorm', norm);
      const mlp = gatedMlp(normed, MLP, config.intermediate_size, { bias: config.mlp_bias });
      return add(stream, mlp, 'output');
    });
    return head(rmsNorm(hidden, 'norm', norm), tables);
  },
});
