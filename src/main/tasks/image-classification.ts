// The image classification task: a picture gets a score for each label.
import { z } from 'zod';
import { sum } from '../../shared/lists.ts';
import { numbersOf } from '../../shared/tensor-values.ts';
import { findTensor } from '../../shared/tensor.ts';
import { runPictures } from './run-pictures.ts';
import { bestLabels, classifierParameters, scoresOf } from './scores.ts';
import { hasTask, mediaFileSchema, task } from './task.ts';

/** As in transformers' pipeline. */
const USUAL_TOP_K = 5;

/** Many bare graphs end in a softmax, and a second one would flatten their scores. Logits never look so. */
function areProbabilities(values: readonly number[]): boolean {
  return values.every((value) => value >= 0) && Math.abs(sum(values) - 1) < 1e-3;
}

export const IMAGE_CLASSIFICATION = task({
  name: 'image-classification',
  takes: 'picture',
  input: mediaFileSchema,
  parameters: z.strictObject(classifierParameters),
  supports: hasTask('image-classification'),
  describe: ({ task: { labels } }) => ({ label_count: labels.length }),
  run(job, inputs, { top_k: count = USUAL_TOP_K, function_to_apply: asked }) {
    const { picture, output, labels, activation } = job.model.manifest.task;
    return runPictures(job, picture, inputs, (outputs) => {
      const values = numbersOf(findTensor(outputs, output));
      const scoring = asked ?? activation;
      const isScored = scoring === 'softmax' && areProbabilities(values);
      return bestLabels(scoresOf(values, isScored ? 'none' : scoring), labels, count);
    });
  },
});
