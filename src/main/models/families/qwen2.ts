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
  QUERY_KEY_VALUE,
  size,
  tablesOf,
  USUALLY_BALANCED,
} from './family.ts';

const schema = configSchema.extend({
  use_sliding_window: z.boolean().default(false),
  sliding_window: size.nullable().default(4096),
  max_window_layers: z.int().default(28),
});

/** Without `layer_types`, the layers from `max_window_layers` up have the window. */
export function windowOf(config: z.infer<typeof schema>, index: number): number | null {
  const type = layerType(config, index, 'full_attention', 'sliding_attention');
  const slides = type ? type === 'sliding_attention' : index >= config.max_window_layers;
  return config.use_sliding_window && slides ? config.sliding_window : null;
}

export const qwen2 = family({
  modelTypes: ['qwen2'],
  schema,
  balanced: USUALLY_BALANCED,
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    const norm = { epsilon: config.rms_norm_eps };
    const tables = tablesOf(config);
    const hidden = graph.layers(embed(graph, tables), config.num_hidden_layers, (x, index) => {
      const input = rmsNorm(x, 'input_layernorm', norm);
      const projected = attention.project(input, QUERY_KEY_VALUE, { bias: true });
      const attended = attention.attend(projected, windowOf(config, index));
      const mixed = linear(attended, 'self_attn.o_proj', x.width);
      const [stream, normed] = addAndNorm(x, mixed, 'post_attention_layernorm', norm);
      return add(stream, gatedMlp(normed, MLP, config.intermediate_size), 'output');
    });
    return head(rmsNorm(hidden, 'norm', norm), tables);
  },
});
