// The choices in a model's form. They hold for its batches too.
import type { ModelSummary } from '../../shared/status.ts';
import { typedAt, useTyped } from '../parts/typed.ts';

const DEFAULTS = {
  language: '',
  output: 'transcribe',
  timestamps: 'on',
  voice: '',
  speed: '1',
  prompt: '',
  threshold: '0.5',
};
type Choice = keyof typeof DEFAULTS;

export function useChoice({ id }: ModelSummary, choice: Choice): [string, (to: string) => void] {
  return useTyped(`${id}/${choice}`, DEFAULTS[choice]);
}

export function parametersOf({ id, task }: ModelSummary): Record<string, unknown> {
  const chosen = (choice: Choice): string => typedAt(`${id}/${choice}`) ?? DEFAULTS[choice];
  const ifChosen = (name: string, choice: Choice): Record<string, string> =>
    chosen(choice) === DEFAULTS[choice] ? {} : { [name]: chosen(choice) };
  if (task?.name === 'automatic-speech-recognition')
    return {
      return_timestamps: chosen('timestamps') === 'on',
      ...ifChosen('language', 'language'),
      ...ifChosen('task', 'output'),
    };
  if (task?.name === 'text-to-speech')
    return { speed: Number(chosen('speed')), ...ifChosen('voice', 'voice') };
  if (task?.name === 'object-detection') return { threshold: Number(chosen('threshold')) };
  // An encoder's prompt is chosen by its name, and a language model's is typed.
  return ifChosen(task ? 'prompt_name' : 'prompt', 'prompt');
}
