// Qwen2 is a Llama with biases on query, key and value. Its upper layers may have a sliding window.
import { z } from 'zod';
import { linear } from '../layers/linear.ts';
import { attentionOf, configSchema, family, layerType, QUERY_KEY_VALUE, size } from './family.ts';
import { llama, llamaDecoder } from './llama.ts';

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
  balanced: llama.balanced,
  gguf: { architectures: ['qwen2'] },
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    return llamaDecoder(graph, config, { epsilon: config.rms_norm_eps }, (x, index) => {
      const projected = attention.project(x, QUERY_KEY_VALUE, { bias: true });
      const attended = attention.attend(projected, windowOf(config, index));
      return linear(attended, 'self_attn.o_proj', x.width);
    });
  },
});
