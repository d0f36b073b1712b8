import type { TaskSummary } from '../../shared/tasks.ts';
import type { Manifest } from '../models/manifest.ts';
import { IMAGE_TEXT_TO_TEXT } from './chat-pictures.ts';
import { CHAT } from './chat.ts';
import * as registry from './registry.ts';
import type { Task } from './task.ts';

const TASKS: readonly Task[] = Object.values(registry);

/** What `TaskRunner` does with a model. A model has at most one such task. */
export function taskOf(manifest: Manifest): Task | undefined {
  return TASKS.find((task) => task.supports(manifest));
}

/** The tasks that a model's files support, by Hugging Face's names. A graph with none takes only tensors. */
export function tasksOf(manifest: Manifest): string[] {
  const task = taskOf(manifest);
  if (task) return [task.name];
  if (manifest.kind === 'adapter') return [CHAT.name];
  return [CHAT, IMAGE_TEXT_TO_TEXT]
    .filter(({ supports }) => supports(manifest))
    .map(({ name }) => name);
}

export function describeTask(manifest: Manifest): TaskSummary | undefined {
  const task = taskOf(manifest);
  return task && { name: task.name, takes: task.takes, ...task.describe?.(manifest) };
}
