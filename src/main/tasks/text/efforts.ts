// What `reasoning_effort` can do for a model. It is found out by trying the template: a setting that
// changes no prompt can't be served.
import { EFFORTS, type Effort, type Reasoning } from '../../../shared/conversations.ts';
import { StagecoachError } from '../../../shared/errors.ts';

export type Variables = Readonly<Record<string, unknown>>;

/** Templates have two names for the switch. */
export function switched(isOn: boolean): Variables {
  return { enable_thinking: isOn, thinking: isOn };
}

export function variablesFor(effort: Effort): Variables {
  return { ...switched(effort !== 'none'), reasoning_effort: effort };
}

/** `render` returns undefined where the template fails. `known` are the efforts that the model's format has. */
export function reasoningOf(
  render: (variables: Variables) => string | undefined,
  readsEffort: boolean,
  known: readonly Effort[] = EFFORTS,
): Reasoning {
  const [on, off] = [render(switched(true)), render(switched(false))];
  const prompts = known.map((effort) =>
    readsEffort ? render({ ...switched(true), reasoning_effort: effort }) : on,
  );
  if (new Set(prompts).size === 1) return { efforts: on === off ? [] : known, has_levels: false };
  const isTaken = (effort: Effort, index: number): boolean =>
    (effort === 'none' ? render(variablesFor(effort)) : prompts[index]) !== undefined;
  return { efforts: known.filter(isTaken), has_levels: true };
}

export function effortRefused(effort: Effort, { efforts }: Reasoning): StagecoachError {
  const names = efforts.map((one) => `"${one}"`).join(', ');
  const lacking =
    effort === 'none'
      ? "its thoughts can't be turned off"
      : 'its chat template has no such setting for these messages';
  const why = efforts.length > 0 ? `it takes ${names}` : lacking;
  const message = `The "reasoning_effort" "${effort}" is not served by this model: ${why}.`;
  const remedy = efforts.length > 0 ? 'Choose one of those, or leave it out.' : 'Leave it out.';
  return new StagecoachError('unsupported_field', message, remedy, 'reasoning_effort');
}
