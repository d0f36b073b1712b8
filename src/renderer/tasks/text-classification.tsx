import type { ReactNode } from 'react';
import { useTyped } from '../parts/typed.ts';
import { Scores, TextField, TextForm, type FormProperties } from './form-parts.tsx';
import { startRun, useRun } from './runs.ts';

export function TextClassificationForm({ model }: FormProperties): ReactNode {
  const typed = useTyped(`${model.id}/text`, 'The coach was on time, and the ride was lovely.');
  const [text] = typed;
  const [labels = []] = useRun<'text-classification'>(model).results;
  const classify = text.trim() ? (): void => startRun(model, [text]) : undefined;
  return (
    <>
      <TextForm model={model} action="Classify" onRun={classify}>
        <TextField label="Text" typed={typed} />
      </TextForm>
      <Scores title="Labels" labels={labels} />
    </>
  );
}
