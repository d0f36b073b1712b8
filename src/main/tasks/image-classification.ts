// The image classification task: a picture gets a score for each label.
import { z } from 'zod';
import { findTensor } from '../../shared/tensor.ts';
import { runPictures } from './run-pictures.ts';
import { bestLabels, classifierParameters, scoresIn } from './scores.ts';
import { hasTask, mediaFileSchema, task } from './task.ts';

/** As in transformers' pipeline. */
const USUAL_TOP_K = 5;

export const IMAGE_CLASSIFICATION = task({
  name: 'image-classification',
  takes: 'picture',
  input: mediaFileSchema,
  parameters: z.strictObject(classifierParameters),
  supports: hasTask('image-classification'),
  describe: ({ task: { labels } }) => ({ label_count: labels.length }),
  run(job, inputs, { top_k: count = USUAL_TOP_K, function_to_apply: asked }) {
    const { picture, output, labels, activation } = job.model.manifest.task;
    return runPictures(job, picture, inputs, (outputs) =>
      bestLabels(scoresIn(findTensor(outputs, output), asked ?? activation), labels, count),
    );
  },
});
