import { folderWith } from './folders.ts';
import { tinyCheckpoint } from './tiny-checkpoint.ts';

/** A folder with a tiny random Llama checkpoint, called "tiny", that has a chat template. */
export function tinyLlama(changes: Record<string, string | object> = {}) {
  return folderWith({ ...tinyCheckpoint(), ...changes }, 'tiny');
}
