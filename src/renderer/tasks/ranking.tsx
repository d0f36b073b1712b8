import type { ReactNode } from 'react';
import { useTyped } from '../parts/typed.ts';
import { linesOf, Scores, TextField, TextForm, type FormProperties } from './form-parts.tsx';
import { startRun, useRun } from './runs.ts';

const EXAMPLE =
  'Strawberries ripen in June.\nThe coach has four horses.\nThe coach leaves the inn at six in the morning.';

export function RankingForm({ model }: FormProperties): ReactNode {
  const [query, setQuery] = useTyped(`${model.id}/query`, 'When does the coach leave?');
  const typed = useTyped(`${model.id}/text`, EXAMPLE);
  const documents = linesOf(typed[0]);
  const { inputs, results } = useRun<'text-ranking'>(model);
  const ranked = (results[0] ?? []).map(({ index, score }) => ({
    label: inputs[0]?.documents[index] ?? '',
    score,
  }));
  const isComplete = query.trim() !== '' && documents.length > 0;
  const rank = isComplete ? (): void => startRun(model, [{ query, documents }]) : undefined;
  return (
    <>
      <TextForm model={model} action="Rank" onRun={rank}>
        <label className="field">
          Query
          <input dir="auto" value={query} onChange={({ target }) => setQuery(target.value)} />
        </label>
        <TextField label="Documents, one to a line" typed={typed} />
      </TextForm>
      <Scores title="Documents, the best first" labels={ranked} />
    </>
  );
}
