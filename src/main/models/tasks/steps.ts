import type { TaskSteps } from '../../../shared/status.ts';
import type { ManifestTask } from './task.ts';

/** The names of a task's own steps, for a drawing. `isPerItem` says that its input is part of another's. */
export function stepsOf(task: ManifestTask, isPerItem: boolean): TaskSteps {
  const picture = 'picture' in task ? task.picture : undefined;
  const before = {
    [isPerItem ? 'crop' : 'decode']: picture,
    resize: picture?.resize,
    normalise: picture && picture.dtype !== 'uint8',
    tokenize: 'tokenizer' in task,
  };
  const after = { boxes: 'boxes' in task, labels: 'labels' in task };
  const taken = (steps: Record<string, unknown>): string[] =>
    Object.keys(steps).filter((step) => steps[step]);
  return { before: taken(before), after: taken(after) };
}
