// From a classifier's logits to its labels.
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { greatest, sum } from '../../shared/lists.ts';
import type { Label } from '../../shared/tasks.ts';
import { numbersOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { scoringSchema, type Scoring } from '../models/tasks/text.ts';

/** The parameters that Hugging Face's classifiers share. */
export const classifierParameters = {
  top_k: z.int().positive().optional(),
  function_to_apply: scoringSchema.optional(),
};

export function scoresOf(logits: readonly number[], scoring: Scoring): number[] {
  if (logits.some(Number.isNaN)) {
    const remedy = 'Try another --device, or another export of the model.';
    throw new StagecoachError('runtime_error', "The model's scores are not numbers.", remedy);
  }
  if (scoring === 'none') return [...logits];
  if (scoring === 'sigmoid') return logits.map((logit) => 1 / (1 + Math.exp(-logit)));
  const most = greatest(logits);
  const powers = logits.map((logit) => Math.exp(logit - most));
  const total = sum(powers);
  return powers.map((power) => power / total);
}

/**
 * Many bare graphs end in a softmax, and a second one would flatten their scores. An output that is
 * called logits is taken at its word, since two of those may add up to 1 by chance.
 */
export function scoresIn(output: Tensor, scoring: Scoring): number[] {
  const values = numbersOf(output);
  const areShares = values.every((value) => value >= 0) && Math.abs(sum(values) - 1) < 1e-3;
  const isScored = scoring === 'softmax' && output.name !== 'logits' && areShares;
  return scoresOf(values, isScored ? 'none' : scoring);
}

/** Throws unless a graph gave as many scores as its task expects. A graph need not declare that number. */
export function checkClasses(given: number, expected: number): void {
  if (given === expected) return;
  const message = `The model gave ${given} scores, where its task expects ${expected}.`;
  const remedy = 'Say its task and its labels again, with "stagecoach task".';
  throw new StagecoachError('manifest_invalid', message, remedy);
}

/** The best `count` labels, best first. */
export function bestLabels(
  scores: readonly number[],
  labels: readonly string[],
  count = Infinity,
): Label[] {
  checkClasses(scores.length, labels.length);
  return labels
    .map((label, index) => ({ label, score: scores[index] ?? 0 }))
    .sort((a, b) => b.score - a.score)
    .slice(0, count);
}
