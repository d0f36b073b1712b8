// SmolLM3 is a Llama in which every fourth layer is told nothing of positions.
import { z } from 'zod';
import { linear } from '../layers/linear.ts';
import {
  attentionOf,
  configSchema,
  family,
  layerType,
  QUERY_KEY_VALUE,
  size,
  unsupported,
  width,
} from './family.ts';
import { interleavedHeads } from './gguf.ts';
import { llama, llamaDecoder } from './llama.ts';

export const smollm3 = family({
  modelTypes: ['smollm3'],
  schema: configSchema.extend({
    num_key_value_heads: width.nullable().default(4),
    tie_word_embeddings: z.boolean().default(true),
    mlp_bias: z.boolean().nullish(),
    /** Despite its name, this has a 1 for each layer that does rotate. */
    no_rope_layers: z.array(z.int()).nullish(),
    no_rope_layer_interval: size.default(4),
    use_sliding_window: z.boolean().default(false),
    sliding_window: size.nullish(),
  }),
  balanced: llama.balanced,
  gguf: { architectures: ['smollm3'], tensors: interleavedHeads },
  describe(graph, config) {
    const { no_rope_layers: listed, attention_bias: bias } = config;
    if (listed && listed.length < config.num_hidden_layers)
      throw unsupported('no_rope_layers', listed, 'only what has a number for every layer');
    const rotating = attentionOf(graph, config, { theta: 2_000_000 });
    const still = attentionOf(graph, config, { rotates: false });
    return llamaDecoder(graph, config, { epsilon: config.rms_norm_eps }, (x, index) => {
      const rotates = (listed?.[index] ?? (index + 1) % config.no_rope_layer_interval) !== 0;
      const type = layerType(config, index, 'full_attention', 'sliding_attention');
      const slides = type ? type === 'sliding_attention' : config.use_sliding_window && !rotates;
      const attention = rotates ? rotating : still;
      const projected = attention.project(x, QUERY_KEY_VALUE, { bias });
      const attended = attention.attend(projected, slides ? config.sliding_window : null);
      return linear(attended, 'self_attn.o_proj', x.width, { bias });
    });
  },
});
