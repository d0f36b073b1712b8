import { useState, type ReactNode } from 'react';
import { sum } from '../../shared/lists.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { Output } from './output.tsx';

const EXAMPLE =
  'The coach leaves at dawn.\nThe carriage departs early in the morning.\nI like strawberries.';

interface Row {
  readonly text: string;
  readonly similarity: number;
  /** How many tokens were read, if that was not all. */
  readonly cutTo?: number;
}

const COLUMNS: Column<Row>[] = [
  {
    title: 'Text',
    cell: ({ text, cutTo }) =>
      cutTo ? `(Only the first ${cutTo} tokens were read.) ${text}` : text,
  },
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

/** Embeds lines of text with an encoder, and shows how alike they are. */
export function TextTrial({ model }: { model: ModelSummary }): ReactNode {
  const { state, isRunning, start } = useTask();
  const [text, setText] = useState(EXAMPLE);
  const [rows, setRows] = useState<readonly Row[]>([]);
  const [vectors, setVectors] = useState<Tensor>();
  const [prompt, setPrompt] = useState('');
  const inputs = text.split('\n').filter((line) => line.trim() !== '');
  const compare = (): void =>
    start(async (options) => {
      setRows([]);
      setVectors(undefined);
      const request = { model: model.name, inputs, prompt_name: prompt || undefined };
      const { embeddings, truncated, max_tokens: most } = await call('embed', request, options);
      const shape = [embeddings.length, embeddings[0]?.length ?? 0];
      setVectors(tensorOf('embeddings', 'float32', shape, embeddings.flat()));
      setRows(
        embeddings.map((vector, index) => ({
          text: inputs[index] ?? '',
          similarity: cosine(vector, embeddings[0] ?? []),
          cutTo: truncated.includes(index) ? most : undefined,
        })),
      );
    });
  const action = (
    <>
      {model.prompts && (
        <select
          aria-label="Prompt"
          value={prompt}
          onChange={({ target }) => setPrompt(target.value)}
        >
          <option value="">Default prompt</option>
          {model.prompts.map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      )}
      <button className="primary" disabled={isRunning || inputs.length === 0} onClick={compare}>
        Compare
      </button>
    </>
  );
  return (
    <Card title="Try it on text" actions={action}>
      <textarea
        aria-label="Texts, one to a line"
        rows={3}
        value={text}
        onChange={({ target }) => setText(target.value)}
      />
      <TaskReport state={state} doing="Running" />
      <Table
        columns={COLUMNS}
        rows={rows}
        whenEmpty="Each line becomes a vector, as it does through /v1/embeddings."
      />
      {vectors && <Output tensor={vectors} />}
    </Card>
  );
}
