import { ACTIVATIONS } from '../layers/encoder.ts';
import { statelessFamily } from './stateless.ts';
import {
  encoderSchema,
  identifyInEncoder,
  positionsFromZero,
  tableOf,
  textEncoder,
  type LayerNames,
} from './text-encoder.ts';

export const BERT_NAMES: LayerNames = {
  attention: [
    'attention.self.query',
    'attention.self.key',
    'attention.self.value',
    'attention.output.dense',
  ],
  mlp: ['intermediate.dense', 'output.dense'],
  norms: ['attention.output.LayerNorm', 'output.LayerNorm'],
};

export const bert = statelessFamily({
  modelTypes: ['bert'],
  schema: encoderSchema,
  identify: (stored, config) => identifyInEncoder(stored, config, { poolsFirst: true }),
  describe(graph, config) {
    const table = tableOf(graph, 'token_type', [config.type_vocab_size, config.hidden_size]);
    const types = graph.node('Gather', [table, 'token_type_ids'], ['token_types']);
    return textEncoder(graph, config, {
      names: BERT_NAMES,
      summands: [types, positionsFromZero(graph, config)],
      takesTypes: true,
      classifier: ['pooler.dense', ACTIVATIONS.tanh, 'classifier'],
    });
  },
});
