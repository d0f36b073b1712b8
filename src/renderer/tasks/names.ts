import type { TaskName } from '../../shared/tasks.ts';
import type { IconName } from '../parts/icon.tsx';

interface Described {
  readonly does: string;
  readonly icon: IconName;
}

const KNOWN: Record<TaskName | 'text-generation' | 'image-text-to-text', Described> = {
  'text-generation': { does: 'Writes text', icon: 'chat' },
  'image-text-to-text': { does: 'Sees pictures', icon: 'chat' },
  'feature-extraction': { does: 'Embeds texts', icon: 'text' },
  'text-ranking': { does: 'Ranks documents', icon: 'text' },
  'text-classification': { does: 'Classifies texts', icon: 'text' },
  'token-classification': { does: 'Finds entities in texts', icon: 'text' },
  'image-classification': { does: 'Classifies pictures', icon: 'picture' },
  'object-detection': { does: 'Finds things in pictures', icon: 'picture' },
  'automatic-speech-recognition': { does: 'Transcribes speech', icon: 'microphone' },
  'text-to-speech': { does: 'Reads texts aloud', icon: 'sound' },
};

/** A peer's model may have a task that is unknown here. */
const TASKS: ReadonlyMap<string, Described> = new Map(Object.entries(KNOWN));

/** What a model does, in plain words. Empty for one that takes only tensors. */
export function describeTasks(tasks: readonly string[]): string {
  return tasks.map((task) => TASKS.get(task)?.does ?? task).join(' · ');
}

export function iconOf([first = '']: readonly string[]): IconName {
  return TASKS.get(first)?.icon ?? 'models';
}
