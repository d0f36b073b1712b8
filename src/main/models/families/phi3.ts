// Phi-3, Phi-3.5 and Phi-4 are Mistrals with fused projections, which may rotate only a part of each head.
import { z } from 'zod';
import { linear } from '../layers/linear.ts';
import {
  attentionOf,
  configSchema,
  family,
  positions,
  QUERY_KEY_VALUE,
  size,
  type Config,
} from './family.ts';
import { rowRange } from './gguf.ts';
import { llama, llamaDecoder } from './llama.ts';

const GATE_AND_UP = ['mlp.gate_proj', 'mlp.up_proj'];
/** Its other added tokens swallow the white space after them. */
const STRIPS_RIGHT = /^(?!(<unk>|<s>|<\|endoftext\|>|<\|endofprompt\|>)$)/;

/** The first configs call LongRoPE "su" or "yarn". */
function withTodaysName(rope: Config['rope_scaling']): Config['rope_scaling'] {
  const isLong = rope?.long_factor && ['su', 'yarn'].includes(rope.rope_type ?? rope.type ?? '');
  return isLong ? { ...rope, rope_type: 'longrope' } : rope;
}

export const phi3 = family({
  modelTypes: ['phi3'],
  schema: configSchema
    .extend({
      max_position_embeddings: positions.default(4096),
      rms_norm_eps: z.number().positive().default(1e-5),
      sliding_window: size.nullish(),
    })
    .transform((config) => ({
      ...config,
      rope_parameters: withTodaysName(config.rope_parameters),
      rope_scaling: withTodaysName(config.rope_scaling),
    })),
  // Once they are cut apart, they are balanced and multiplied as a Llama's are.
  fused: { 'self_attn.qkv_proj': QUERY_KEY_VALUE },
  balanced: llama.balanced,
  gguf: {
    architectures: ['phi3'],
    config(metadata) {
      // llama.cpp gives Phi no window, whatever its file says.
      metadata.ignore('attention.sliding_window');
      return {};
    },
    tensors: ({ intermediate_size: width }) => ({
      ffn_up: GATE_AND_UP.map((name, half) => ({
        name,
        rows: () => rowRange(half * width, width),
      })),
    }),
    tokenizer: (tokens) => ({
      stripsRight: STRIPS_RIGHT,
      stripsLeft: tokens.includes('<|im_sep|>') ? /^<\|im_(start|sep|end)\|>$/ : undefined,
    }),
  },
  describe(graph, config) {
    const attention = attentionOf(graph, config, { rotatedShare: 1 });
    // Most configs name a window that is wider than their context.
    const { sliding_window: stated, max_position_embeddings: context } = config;
    const window = stated && stated < context ? stated : null;
    return llamaDecoder(graph, config, { epsilon: config.rms_norm_eps }, (x) => {
      const attended = attention.attend(attention.project(x, QUERY_KEY_VALUE), window);
      return linear(attended, 'self_attn.o_proj', x.width);
    });
  },
});
