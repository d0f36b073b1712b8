// The object detection task: each thing in a picture gets a label, a score and a box.
import { z } from 'zod';
import { at, greatest } from '../../shared/lists.ts';
import type { Box, Detection } from '../../shared/tasks.ts';
import { numbersOf } from '../../shared/tensor-values.ts';
import { findTensor, type Tensor } from '../../shared/tensor.ts';
import type { TaskNamed } from '../models/tasks/task.ts';
import type { Size } from './media/pictures/resample.ts';
import { runPictures } from './run-pictures.ts';
import { checkClasses, scoresOf } from './scores.ts';
import { hasTask, mediaFileSchema, task } from './task.ts';

/** From a centre, a width and a height in shares of the picture. transformers also cuts off the fractions. */
function boxOf([x = 0, y = 0, across = 0, down = 0]: number[], { width, height }: Size): Box {
  const pixel = (share: number, side: number): number => Math.trunc(share * side) || 0;
  return {
    xmin: pixel(x - across / 2, width),
    ymin: pixel(y - down / 2, height),
    xmax: pixel(x + across / 2, width),
    ymax: pixel(y + down / 2, height),
  };
}

/** The graph has a fixed number of queries, and gives a box and logits for each. */
function detectionsOf(
  { output, boxes, labels, activation }: TaskNamed<'object-detection'>,
  outputs: readonly Tensor[],
  size: Size,
  threshold: number,
): Detection[] {
  const logits = numbersOf(findTensor(outputs, output));
  const places = numbersOf(findTensor(outputs, boxes));
  const queries = Math.floor(places.length / 4);
  const classes = labels.length + Number(activation === 'softmax');
  checkClasses(logits.length, queries * classes);
  const found: Detection[] = [];
  for (let query = 0; query < queries; query++) {
    const own = logits.slice(query * classes, (query + 1) * classes);
    const scores = scoresOf(own, activation).slice(0, labels.length);
    const box = boxOf(places.slice(query * 4, query * 4 + 4), size);
    const candidates =
      activation === 'softmax' ? [scores.indexOf(greatest(scores))] : scores.keys();
    for (const index of candidates) {
      const score = scores[index] ?? 0;
      if (score > threshold) found.push({ label: at(labels, index), score, box });
    }
  }
  return found.sort((a, b) => b.score - a.score).slice(0, queries);
}

export const OBJECT_DETECTION = task({
  name: 'object-detection',
  takes: 'picture',
  input: mediaFileSchema,
  parameters: z.strictObject({
    threshold: z.number().min(0).max(1).default(0.5),
    top_k: z.int().positive().optional(),
  }),
  supports: hasTask('object-detection'),
  describe: ({ task: { labels } }) => ({ label_count: labels.length }),
  run(job, inputs, { threshold, top_k: count }) {
    const facts = job.model.manifest.task;
    return runPictures(job, facts.picture, inputs, (outputs, size) =>
      detectionsOf(facts, outputs, size, threshold).slice(0, count),
    );
  },
});
