import type { Manifest } from '../models/manifest.ts';
import { CHAT } from './chat.ts';
import { COMPLETION } from './completion.ts';
import { EMBEDDING } from './embedding.ts';

const TASKS = [CHAT, COMPLETION, EMBEDDING];

export type TaskName = (typeof TASKS)[number]['name'];

/** The tasks that a model's files support, by Hugging Face's names. A graph with none takes only tensors. */
export function tasksOf(manifest: Manifest): TaskName[] {
  if (manifest.kind === 'adapter') return [CHAT.name];
  return [...new Set(TASKS.filter(({ supports }) => supports(manifest)).map(({ name }) => name))];
}
