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
  size,
  tablesOf,
  USUALLY_BALANCED,
} from './family.ts';

export const mistral = family({
  // transformers 5 saves a Mistral that has layer_types as "ministral".
  modelTypes: ['mistral', 'ministral'],
  schema: configSchema.extend({
    max_position_embeddings: positions.default(131_072),
    sliding_window: size.nullable().default(4096),
  }),
  balanced: USUALLY_BALANCED,
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    const norm = { epsilon: config.rms_norm_eps };
    const tables = tablesOf(config);
    const hidden = graph.layers(embed(graph, tables), config.num_hidden_layers, (x, index) => {
      const type = layerType(config, index, 'full_attention', 'sliding_attention');
      const window = type === 'full_attention' ? null : config.sliding_window;
      const input = rmsNorm(x, 'input_layernorm', norm);
      const attended = attention.attend(attention.project(input, QUERY_KEY_VALUE), window);
      const mixed = linear(attended, 'self_attn.o_proj', x.width);
      const [stream, normed] = addAndNorm(x, mixed, 'post_attention_layernorm', norm);
      return add(stream, gatedMlp(normed, MLP, config.intermediate_size), 'output');
    });
    return head(rmsNorm(hidden, 'norm', norm), tables);
  },
});
