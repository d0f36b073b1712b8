// RoBERTa. XLM-R and CamemBERT are the same model with other tokenizers.
import { z } from 'zod';
import { ACTIVATIONS } from '../layers/encoder.ts';
import { BERT_NAMES } from './bert.ts';
import { statelessFamily } from './stateless.ts';
import {
  encoderSchema,
  identifyInEncoder,
  positionsAfterPadding,
  tableOf,
  textEncoder,
} from './text-encoder.ts';

export const roberta = statelessFamily({
  modelTypes: ['roberta', 'xlm-roberta', 'camembert'],
  schema: encoderSchema.extend({ pad_token_id: z.int().nonnegative().default(1) }),
  identify: identifyInEncoder,
  describe(graph, config) {
    const table = tableOf(graph, 'token_type', [config.type_vocab_size, config.hidden_size]);
    // Its tokenizers give no types, so every token has the first.
    const first = graph.constant('first_type', 'int64', [0], []);
    const type = graph.node('Gather', [table, first], ['token_type']);
    return textEncoder(graph, config, {
      names: BERT_NAMES,
      summands: [type, positionsAfterPadding(graph, config, config.pad_token_id)],
      classifier: ['classifier.dense', ACTIVATIONS.tanh, 'classifier.out_proj'],
    });
  },
});
