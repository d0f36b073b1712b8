// What becomes of files that are given to a model: one picture or recording is tried, and all else is a batch.
import type { ModelSummary } from '../../shared/status.ts';
import { startBatch } from '../batches/starts.ts';
import type { Picked } from '../host/picked.ts';
import { goTo } from '../navigation.ts';
import type { DropTarget } from '../parts/drop.tsx';
import { parametersOf } from './parameters.ts';
import { startRun } from './runs.ts';

const HINTS = {
  picture: 'One picture is tried. Several, or a folder, start a batch.',
  sound: 'One recording is transcribed. Several, or a folder, start a batch.',
  text: 'A .txt or .jsonl file starts a batch of its lines, and a folder one of its files.',
};

export function giveTo(model: ModelSummary, picked: Picked): void {
  const [file] = picked.loose;
  const isOne = picked.entries.length === 1 && file && !/\.(txt|jsonl)$/i.test(file.name);
  if (isOne && model.task && model.task.takes !== 'text') startRun(model, [file]);
  else startBatch(model, picked.entries, parametersOf(model));
  goTo({ screen: 'models', model: model.name });
}

export function dropTargetOf(model: ModelSummary): DropTarget {
  return {
    title: `Drop on ${model.name}`,
    hint:
      model.tasks.length === 0
        ? 'It takes only tensors, until you say its task.'
        : HINTS[model.task?.takes ?? 'text'],
    onDrop(picked) {
      giveTo(model, picked);
      return true;
    },
  };
}
