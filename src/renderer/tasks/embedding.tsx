import { useMemo, type ReactNode } from 'react';
import { sum } from '../../shared/lists.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { Table, type Column } from '../parts/table.tsx';
import { useTyped } from '../parts/typed.ts';
import { Output } from '../trial/output.tsx';
import { linesOf, SelectField, TextField, TextForm, type FormProperties } from './form-parts.tsx';
import { useChoice } from './parameters.ts';
import { startRun, useRun } from './runs.ts';

const EXAMPLE =
  'The coach leaves at dawn.\nThe carriage departs early in the morning.\nI like strawberries.';

const COLUMNS: Column<{ text: string | undefined; similarity: number }>[] = [
  { title: 'Text', cell: ({ text }) => text },
  {
    title: 'Similarity to the first',
    isNumber: true,
    cell: ({ similarity }) => similarity.toFixed(3),
  },
];

function cosine(a: readonly number[], b: readonly number[]): number {
  return (
    sum(a.map((value, index) => value * (b[index] ?? 0))) / (Math.hypot(...a) * Math.hypot(...b))
  );
}

function Similarities({ model }: FormProperties): ReactNode {
  const { inputs, results } = useRun<'feature-extraction'>(model);
  const [rows, vectors] = useMemo(() => {
    const [first = []] = results;
    return [
      results.map((vector, index) => ({ text: inputs[index], similarity: cosine(vector, first) })),
      tensorOf('embeddings', 'float32', [results.length, first.length], results.flat()),
    ] as const;
  }, [inputs, results]);
  return (
    <>
      <Table
        columns={COLUMNS}
        rows={rows}
        whenEmpty="Each line becomes a vector, as it does through /v1/embeddings."
      />
      {results.length > 0 && <Output tensor={vectors} />}
    </>
  );
}

export function EmbeddingForm({ model }: FormProperties): ReactNode {
  const typed = useTyped(`${model.id}/text`, EXAMPLE);
  const prompt = useChoice(model, 'prompt');
  const texts = linesOf(typed[0]);
  const compare = texts.length > 0 ? (): void => startRun(model, texts) : undefined;
  const choices = model.prompts && (
    <SelectField
      label="Prompt"
      typed={prompt}
      options={[['', 'Default'], ...model.prompts.map((name) => [name, name] as const)]}
    />
  );
  return (
    <>
      <TextForm model={model} action="Compare" onRun={compare} choices={choices}>
        <TextField label="Texts, one to a line" typed={typed} />
      </TextForm>
      <Similarities model={model} />
    </>
  );
}
