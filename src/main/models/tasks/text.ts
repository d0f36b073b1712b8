// What a manifest says of the tasks that score a text, a pair of texts, or each token.
import { z } from 'zod';
import { labelsSchema } from '../../../shared/task-settings.ts';
import { blobSchema } from '../blob-ref.ts';

export const scoringSchema = z.enum(['softmax', 'sigmoid', 'none']);
export type Scoring = z.infer<typeof scoringSchema>;

const common = {
  tokenizer: blobSchema,
  tokenizer_config: blobSchema,
  max_tokens: z.int().positive(),
  /** The output that has the logits. */
  output: z.string(),
};

export const textRanking = z.object({
  name: z.literal('text-ranking'),
  ...common,
  activation: scoringSchema,
});

export const textClassification = z.object({
  name: z.literal('text-classification'),
  ...common,
  labels: labelsSchema,
  activation: scoringSchema,
});

export const tokenClassification = z.object({
  name: z.literal('token-classification'),
  ...common,
  labels: labelsSchema,
});
