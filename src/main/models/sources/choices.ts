// What can be chosen from a source, and the question that is put to the owner if it holds several models.
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import type { ImportChoice } from '../../../shared/model-sources.ts';
import type { GgufHeader } from './gguf/header.ts';
import type { GgufModel } from './gguf/model.ts';

export type Choice =
  | { readonly kind: 'stage_graph' | 'artifact' | 'checkpoint'; readonly file: string }
  /** `file` is its genai_config.json. */
  | { readonly kind: 'pipeline'; readonly file: string }
  /** `header` is that of a GGUF adapter. */
  | { readonly kind: 'adapter'; readonly file: string; readonly header?: GgufHeader }
  /** Graphs that have no manifest yet. `file` is where it would be. */
  | { readonly kind: 'several'; readonly file: string; readonly graphs: readonly string[] }
  /** `variants` are all the graphs among which `file` was chosen. */
  | { readonly kind: 'onnx'; readonly file: string; readonly variants?: readonly string[] }
  /** `variants` are the files of all the model's variants, and `note` says why this one was chosen. */
  | {
      readonly kind: 'gguf';
      readonly file: string;
      readonly gguf: GgufModel;
      readonly variants?: readonly string[];
      readonly note?: string;
    };

export const MAX_CHOICES = 100;
export const NAMES_IN_A_MESSAGE = 5;

export function inWords(names: readonly string[]): string {
  const more = names.length - NAMES_IN_A_MESSAGE;
  return names.slice(0, NAMES_IN_A_MESSAGE).join(', ') + (more > 0 ? ` and ${more} more` : '');
}

export function adapterChoice(pick: string): ImportChoice {
  return { pick, label: `The adapter ${pick} alone` };
}

export function severalModels(
  models: readonly ImportChoice[],
  adapters: readonly ImportChoice[] = [],
  all?: ImportChoice,
): StagecoachError {
  const further =
    adapters.length > 0
      ? ` It also holds adapters: ${inWords(adapters.map(({ pick = '' }) => pick))}.`
      : '';
  return new StagecoachError(
    'choice_needed',
    `The source holds ${models.length} models: ${inWords(models.map(({ label }) => label))}.${further}`,
    `Say which one to add, as with --pick ${JSON.stringify(at(models, 0).pick)}.`,
    undefined,
    { choices: [...models, ...adapters, ...(all ? [all] : [])].slice(0, MAX_CHOICES) },
  );
}
