import { z } from 'zod';
import { ACTIVATIONS } from '../layers/encoder.ts';
import { activationOf, checkHeads, headSchema, statelessFamily } from './stateless.ts';
import {
  encoderSchema,
  identifyInEncoder,
  positionsFromZero,
  textEncoder,
  type LayerNames,
} from './text-encoder.ts';

const NAMES: LayerNames = {
  attention: ['attention.q_lin', 'attention.k_lin', 'attention.v_lin', 'attention.out_lin'],
  mlp: ['ffn.lin1', 'ffn.lin2'],
  norms: ['sa_layer_norm', 'output_layer_norm'],
};
const { shape } = encoderSchema;

export const distilbert = statelessFamily({
  modelTypes: ['distilbert'],
  schema: headSchema.extend({
    vocab_size: shape.vocab_size,
    max_position_embeddings: shape.max_position_embeddings,
    dim: shape.hidden_size,
    hidden_dim: shape.intermediate_size,
    n_layers: shape.num_hidden_layers.unwrap().default(6),
    n_heads: shape.num_attention_heads,
    activation: z.string().default('gelu'),
    is_causal: shape.is_causal,
  }),
  identify: identifyInEncoder,
  describe(graph, own) {
    // These are refused here, under the names that its config has for them.
    activationOf('activation', own.activation);
    checkHeads(own.n_heads, own.dim, 'n_heads');
    const config = encoderSchema.parse({
      ...own,
      hidden_size: own.dim,
      intermediate_size: own.hidden_dim,
      num_hidden_layers: own.n_layers,
      num_attention_heads: own.n_heads,
      hidden_act: own.activation,
    });
    // With "sinusoidal_pos_embds" too, the checkpoint holds the table.
    return textEncoder(graph, config, {
      names: NAMES,
      summands: [positionsFromZero(graph, config)],
      classifier: ['pre_classifier', ACTIVATIONS.relu, 'classifier'],
    });
  },
});
