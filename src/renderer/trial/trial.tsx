import { useEffect, useRef, useState, type ReactNode } from 'react';
import { COMPLETION_TOKENS, type BridgeEvent } from '../../shared/bridge.ts';
import { sum } from '../../shared/lists.ts';
import { generatesText, type ModelSummary } from '../../shared/status.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { Output } from './output.tsx';
import { PictureTrial } from './picture-trial.tsx';
import { pictureInputOf } from './picture.ts';
import { TensorTrial } from './tensor-trial.tsx';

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

/** Tries a model on its page, in the way that suits its tasks and inputs, or one of its stages alone. */
export function Trial({ model }: { model: ModelSummary }): ReactNode {
  const [stageName, setStageName] = useState('');
  const stage = model.stages.find(({ name }) => name === stageName);
  const chooser = model.stages.length > 1 && (
    <select
      aria-label="What to run"
      value={stageName}
      onChange={({ target }) => setStageName(target.value)}
    >
      <option value="">All stages</option>
      {model.stages.map(({ name }) => (
        <option key={name} value={name}>
          Only {name}
        </option>
      ))}
    </select>
  );
  if (stage)
    return (
      <TensorTrial
        key={stage.name}
        name={`${model.name}.${stage.name}`}
        inputs={stage.inputs}
        chooser={chooser}
      />
    );
  if (generatesText(model)) return <CompletionTrial name={model.name} />;
  if (model.tasks.includes('feature-extraction')) return <TextTrial model={model} />;
  const picture = pictureInputOf(model);
  if (picture) return <PictureTrial model={model} input={picture} chooser={chooser} />;
  return <TensorTrial name={model.name} inputs={model.inputs} chooser={chooser} />;
}

function cosine(a: readonly number[], b: readonly number[]): number {
  return (
    sum(a.map((value, index) => value * (b[index] ?? 0))) / (Math.hypot(...a) * Math.hypot(...b))
  );
}

/** Embeds lines of text with an encoder, and shows how alike they are. */
function TextTrial({ model }: { model: ModelSummary }): ReactNode {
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

/** Has a language model continue a text, which works without a chat template too. */
function CompletionTrial({ name }: { name: string }): ReactNode {
  const { state, start } = useTask();
  const [prompt, setPrompt] = useState('Once upon a time');
  const [shown, setShown] = useState<{ prompt: string; text: string }>();
  const cancel = useRef<() => void>(undefined);
  useEffect(() => void (cancel.current = state.phase === 'running' ? state.cancel : undefined));
  // Nobody would see the text after the page is left.
  useEffect(() => () => cancel.current?.(), []);
  const complete = (): void =>
    start(({ signal, onEvent: showProgress }) => {
      let text = '';
      setShown({ prompt, text });
      const onEvent = (event: BridgeEvent): void => {
        showProgress(event);
        if (event.type !== 'text') return;
        if (text === '') showProgress({ type: 'progress', progress: { text: 'Writing' } });
        text += event.text;
        setShown({ prompt, text });
      };
      const request = { model: name, prompt, max_tokens: COMPLETION_TOKENS };
      return call('complete', request, { signal, onEvent });
    });
  const action = (
    <button disabled={state.phase === 'running' || prompt === ''} onClick={complete}>
      Continue
    </button>
  );
  return (
    <Card title="Have it continue a text" actions={action}>
      <textarea
        aria-label="The start of a text"
        rows={2}
        value={prompt}
        onChange={({ target }) => setPrompt(target.value)}
      />
      <TaskReport state={state} doing="Reading the text" />
      {shown && (
        <p className="completion" role="log" aria-label="The continued text">
          <span className="muted">{shown.prompt}</span>
          {shown.text}
        </p>
      )}
    </Card>
  );
}
