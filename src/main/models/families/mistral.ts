// Mistral is a Llama whose attention has a sliding window.
import { linear } from '../layers/linear.ts';
import {
  attentionOf,
  configSchema,
  family,
  layerType,
  positions,
  QUERY_KEY_VALUE,
  size,
} from './family.ts';
import { interleavedHeads } from './gguf.ts';
import { llama, llamaDecoder } from './llama.ts';

export const mistral = family({
  // transformers 5 saves a Mistral that has layer_types as "ministral".
  modelTypes: ['mistral', 'ministral'],
  schema: configSchema.extend({
    max_position_embeddings: positions.default(131_072),
    sliding_window: size.nullable().default(4096),
  }),
  balanced: llama.balanced,
  gguf: {
    architectures: ['mistral3'],
    config(metadata) {
      metadata.allowOnly('attention.temperature_scale', 0);
      metadata.allowOnly('attention.sliding_window', 0);
      // Ollama writes these even where there is no scaling.
      metadata.allowOnly('rope.scaling.beta_fast', 0);
      metadata.allowOnly('rope.scaling.beta_slow', 0);
      metadata.ignore('spatial_merge_size');
      return { sliding_window: null };
    },
    tensors: interleavedHeads,
    tokenizer: () => ({ pre: 'tekken' }),
  },
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    return llamaDecoder(graph, config, { epsilon: config.rms_norm_eps }, (x, index) => {
      const type = layerType(config, index, 'full_attention', 'sliding_attention');
      const window = type === 'full_attention' ? null : config.sliding_window;
      const attended = attention.attend(attention.project(x, QUERY_KEY_VALUE), window);
      return linear(attended, 'self_attn.o_proj', x.width);
    });
  },
});
