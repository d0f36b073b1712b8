// LFM2 and LFM2.5 have gated short convolutions between their attention layers.
import { z } from 'zod';
import type { Attention } from '../layers/attention.ts';
import { add, multiply, split, type Value } from '../layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../layers/linear.ts';
import { addAndNorm, headNorm, rmsNorm, type Norm } from '../layers/norms.ts';
import { causalConvolution } from '../layers/recurrent.ts';
import {
  allowOnly,
  attentionOf,
  configSchema,
  family,
  layerType,
  positions,
  QUERY_KEY_VALUE,
  size,
  tablesOf,
  width,
} from './family.ts';

const MLP = { gate: 'feed_forward.w1', up: 'feed_forward.w3', down: 'feed_forward.w2' };

const schema = configSchema
  .extend({
    num_key_value_heads: width.default(8),
    max_position_embeddings: positions.default(128_000),
    norm_eps: z.number().positive().default(1e-5),
    conv_L_cache: size.min(2).max(64).default(3),
    conv_bias: z.boolean().default(false),
    intermediate_size: width.default(12_288),
    block_auto_adjust_ff_dim: z.boolean().default(true),
    block_ffn_dim_multiplier: z.number().positive().nullable().default(1),
    block_multiple_of: size.default(256),
    block_use_swiglu: z.boolean().nullish(),
    tie_word_embeddings: z.boolean().default(true),
    // The first configs have these in place of layer_types and of the two settings below.
    full_attn_idxs: z.array(z.int()).nullish(),
    block_ff_dim: width.nullish(),
    tie_embedding: z.boolean().nullish(),
  })
  .transform((config) => ({
    ...config,
    intermediate_size: config.block_ff_dim ?? config.intermediate_size,
    tie_word_embeddings: config.tie_embedding ?? config.tie_word_embeddings,
  }));
type Config = z.infer<typeof schema>;

export const lfm2 = family({
  modelTypes: ['lfm2'],
  schema,
  balanced: ['self_attn.v_proj', 'conv.in_proj', MLP.up, MLP.down],
  gguf: {
    architectures: ['lfm2'],
    config: (metadata, usual) => ({
      norm_eps: usual.rms_norm_eps,
      conv_L_cache: metadata.number('shortconv.l_cache'),
      // Ollama's files may give the width from before `mlpWidthOf`.
      intermediate_size: metadata.shapeOf('blk.0.ffn_gate.weight')?.[0],
      block_auto_adjust_ff_dim: false,
      conv_bias: metadata.shapeOf('blk.0.shortconv.conv.bias') !== undefined,
      layer_types: metadata
        .perLayer('attention.head_count_kv')
        ?.map((heads) => (heads > 0 ? 'full_attention' : 'conv')),
    }),
    tensors: () => ({
      token_embd_norm: 'embedding_norm',
      output_norm: 'embedding_norm',
      attn_norm: 'operator_norm',
      attn_q_norm: 'self_attn.q_layernorm',
      attn_k_norm: 'self_attn.k_layernorm',
      attn_output: 'self_attn.out_proj',
      'shortconv.in_proj': 'conv.in_proj',
      'shortconv.conv': 'conv.conv',
      'shortconv.out_proj': 'conv.out_proj',
      ffn_norm: 'ffn_norm',
      ffn_gate: MLP.gate,
      ffn_up: MLP.up,
      ffn_down: MLP.down,
    }),
    tokenizer: () => ({ pre: 'lfm2' }),
  },
  describe(graph, config) {
    allowOnly('block_use_swiglu', config.block_use_swiglu, true);
    const attention = attentionOf(graph, config, { theta: 1_000_000 });
    const norm = { epsilon: config.norm_eps };
    const tables = tablesOf(config);
    const hidden = graph.layers(embed(graph, tables), config.num_hidden_layers, (x, index) => {
      const type = layerType(config, index, 'full_attention', 'conv');
      const attends = type
        ? type === 'full_attention'
        : (config.full_attn_idxs?.includes(index) ?? true);
      const input = rmsNorm(x, 'operator_norm', norm);
      const mixed = attends
        ? selfAttention(input, attention, norm)
        : shortConvolution(input, config);
      const [stream, normed] = addAndNorm(x, mixed, 'ffn_norm', norm);
      return add(stream, gatedMlp(normed, MLP, mlpWidthOf(config)), 'output');
    });
    return head(rmsNorm(hidden, 'embedding_norm', norm), tables);
  },
});

function selfAttention(x: Value, attention: Attention, norm: Norm): Value {
  const projected = attention.project(x, QUERY_KEY_VALUE, {
    query: (query) => headNorm(query, 'self_attn.q_layernorm', attention.heads.size, norm),
    key: (key) => headNorm(key, 'self_attn.k_layernorm', attention.heads.size, norm),
  });
  return linear(attention.attend(projected), 'self_attn.out_proj', x.width);
}

function shortConvolution(x: Value, { conv_L_cache: kernel, conv_bias: bias }: Config): Value {
  // Its three outputs are multiplied with each other, so their errors add up.
  const projected = linear(x, 'conv.in_proj', 3 * x.width, { bias, precision: 'sensitive' });
  const [inputGate, outputGate, input] = split(projected, [x.width, x.width, x.width]);
  const mixed = causalConvolution(multiply(inputGate, input), 'conv.conv', kernel, { bias });
  return linear(multiply(outputGate, mixed), 'conv.out_proj', x.width, { bias });
}

/** The config may give the width of an MLP with two matrices, of which a gated one has two thirds. */
function mlpWidthOf(config: Config): number {
  const { block_ffn_dim_multiplier: multiplier, block_multiple_of: multiple } = config;
  if (!config.block_auto_adjust_ff_dim) return config.intermediate_size;
  const twoThirds = Math.floor((2 * config.intermediate_size) / 3);
  if (multiplier === null) return twoThirds;
  return multiple * Math.ceil(Math.floor(multiplier * twoThirds) / multiple);
}
