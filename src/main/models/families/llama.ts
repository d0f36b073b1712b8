import { z } from 'zod';
import { add, type Graph, type Value } from '../layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../layers/linear.ts';
import { addAndNorm, rmsNorm, type Norm } from '../layers/norms.ts';
import {
  attentionOf,
  configSchema,
  family,
  layerType,
  positions,
  QUERY_KEY_VALUE,
  tablesOf,
  type Config,
} from './family.ts';
import { interleavedHeads } from './gguf.ts';

const MLP = { gate: 'mlp.gate_proj', up: 'mlp.up_proj', down: 'mlp.down_proj' };
/** These ids tell vocabularies apart: Llama 3's, and those of Mistral 7B before and since v0.3. */
const LLAMA_3_END_OF_TURN = 128_009;
const MISTRAL_SPACES = [28_705, 29_473];

export const llama = family({
  modelTypes: ['llama'],
  schema: configSchema.extend({
    max_position_embeddings: positions.default(2048),
    mlp_bias: z.boolean().nullish(),
  }),
  // Of the matrices that read one input, value and up were better to measure than a mean of all.
  balanced: ['self_attn.v_proj', MLP.up, MLP.down],
  gguf: {
    // Most Mistrals have this architecture too, and llama.cpp gives those no window.
    architectures: ['llama'],
    config: (metadata) => ({ mlp_bias: metadata.shapeOf('blk.0.ffn_up.bias') !== undefined }),
    tensors: interleavedHeads,
    tokenizer: (tokens) => ({
      pre: tokens[LLAMA_3_END_OF_TURN] === '<|eot_id|>' ? 'llama-bpe' : undefined,
      addsSpace: MISTRAL_SPACES.some((id) => tokens[id] === '▁') ? 'if it has none' : 'always',
    }),
  },
  describe(graph, config) {
    const attention = attentionOf(graph, config);
    const bias = config.attention_bias;
    return llamaDecoder(graph, config, { epsilon: config.rms_norm_eps }, (x, index) => {
      // transformers gives a Llama no window, whichever of these two its config says.
      layerType(config, index, 'full_attention', 'sliding_attention');
      const attended = attention.attend(attention.project(x, QUERY_KEY_VALUE, { bias }));
      return linear(attended, 'self_attn.o_proj', x.width, { bias });
    });
  },
});

type MlpConfig = Config & { mlp_bias?: boolean | null };
/** One of a layer's two branches. */
export type Branch = (normed: Value, layer: number) => Value;

export function llamaMlp(x: Value, config: MlpConfig): Value {
  return gatedMlp(x, MLP, config.intermediate_size, { bias: config.mlp_bias });
}

/** All of Llama but its attention. A family gives its own as `mixTokens`, and may give its own MLP too. */
export function llamaDecoder(
  graph: Graph,
  config: MlpConfig,
  norm: Norm,
  mixTokens: Branch,
  mlp: Branch = (x) => llamaMlp(x, config),
): Value {
  const tables = tablesOf(config);
  const hidden = graph.layers(embed(graph, tables), config.num_hidden_layers, (x, index) => {
    const mixed = mixTokens(rmsNorm(x, 'input_layernorm', norm), index);
    const [stream, normed] = addAndNorm(x, mixed, 'post_attention_layernorm', norm);
    return add(stream, mlp(normed, index), 'output');
  });
  return head(rmsNorm(hidden, 'norm', norm), tables);
}
