import { useEffect, useState, type ReactNode } from 'react';
import type { Effort, Reasoning } from '../../shared/conversations.ts';
import { ignore } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';

const LEVELS: Readonly<Record<Effort, string>> = {
  none: 'Off',
  minimal: 'Minimal',
  low: 'Low',
  medium: 'Medium',
  high: 'High',
  xhigh: 'Very high',
  max: 'Highest',
};

interface Properties {
  readonly model: string;
  readonly value: string | undefined;
  readonly onChange: (effort: string | undefined) => void;
}

/** How much the model thinks. It shows nothing for a model that has no such setting. */
export function EffortField({ model, value, onChange }: Properties): ReactNode {
  const [reasoning, setReasoning] = useState<Reasoning>();
  useEffect(() => {
    const leaving = new AbortController();
    // Whatever fails here fails the chat's next question too, which then shows it.
    call('conversation_efforts', { model }, { signal: leaving.signal }).then(setReasoning, ignore);
    return () => leaving.abort();
  }, [model]);
  if (!reasoning?.efforts.length) return null;
  const { efforts, has_levels: hasLevels } = reasoning;
  const chosen = efforts.find((effort) => effort === value);
  // Any effort turns thoughts on, so one that was chosen for another model stays.
  const on = chosen === undefined || chosen === 'none' ? 'medium' : chosen;
  const labels = hasLevels
    ? Object.fromEntries(efforts.map((effort) => [effort, LEVELS[effort]]))
    : { none: LEVELS.none, [on]: 'On' };
  return (
    <label className="field">
      {hasLevels ? 'Reasoning effort' : 'Thinking'}
      <select value={chosen ?? ''} onChange={({ target }) => onChange(target.value || undefined)}>
        <option value="">The model’s own</option>
        {Object.entries(labels).map(([effort, label]) => (
          <option key={effort} value={effort}>
            {label}
          </option>
        ))}
      </select>
    </label>
  );
}
