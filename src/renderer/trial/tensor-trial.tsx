import { useMemo, useState, type ReactNode } from 'react';
import { describeTensor, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/layout.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { useTyped } from '../parts/typed.ts';
import { draftFor, roundingOf, tensorsOf, type Draft } from './drafts.ts';
import { Output } from './output.tsx';

function DraftEditor(properties: { draft: Draft; onChange: (draft: Draft) => void }): ReactNode {
  const { draft, onChange } = properties;
  const { info, mode } = draft;
  const rounding = useMemo(() => roundingOf(draft), [draft]);
  return (
    <div className="stack tight">
      <div className="row">
        <span className="grow">
          <strong>{info.name}</strong> <code className="muted">{describeTensor(info)}</code>
        </span>
        <button
          className="quiet small"
          onClick={() => onChange({ ...draft, mode: mode === 'shape' ? 'values' : 'shape' })}
        >
          {mode === 'shape' ? 'Type values instead' : 'Generate values instead'}
        </button>
      </div>
      {mode === 'shape' ? (
        <label className="row muted">
          Generated values, in the shape
          <input
            className="code grow"
            aria-label={`Generated values, in the shape of ${info.name}`}
            value={draft.shape}
            onChange={({ target }) => onChange({ ...draft, shape: target.value })}
          />
        </label>
      ) : (
        <textarea
          className="code"
          aria-label={`Values of ${info.name}`}
          placeholder={
            info.optional ? 'Optional: the graph has a default' : 'JSON, such as [[1, 2]]'
          }
          spellCheck={false}
          value={draft.values}
          onChange={({ target }) => onChange({ ...draft, values: target.value })}
        />
      )}
      {rounding && <p className="small warning">{rounding}</p>}
    </div>
  );
}

interface Properties {
  /** A model, or `MODEL.STAGE`. */
  readonly name: string;
  readonly inputs: readonly TensorInfo[];
  /** Chooses between the whole graph and its stages. */
  readonly chooser: ReactNode;
  readonly children?: ReactNode;
}

export function TensorTrial({ name, inputs, chooser, children }: Properties): ReactNode {
  const { state, isRunning, start } = useTask();
  const [typed, setTyped] = useTyped(
    `${name}/${JSON.stringify(inputs)}`,
    JSON.stringify(inputs.map(draftFor)),
  );
  const drafts = useMemo(() => JSON.parse(typed) as Draft[], [typed]);
  const [outputs, setOutputs] = useState<readonly Tensor[]>([]);
  const run = (): void =>
    start(async (options) => {
      setOutputs([]);
      const result = await call('run', { model: name, inputs: tensorsOf(drafts) }, options);
      setOutputs(result.outputs);
    });
  return (
    <Card
      title="Try it"
      actions={
        <>
          {chooser}
          <button className="primary" disabled={isRunning} onClick={run}>
            Run
          </button>
        </>
      }
    >
      {children}
      {drafts.map((draft, index) => (
        <DraftEditor
          key={draft.info.name}
          draft={draft}
          onChange={(changed) => setTyped(JSON.stringify(drafts.with(index, changed)))}
        />
      ))}
      <TaskReport state={state} doing="Running" />
      {outputs.map((output) => (
        <Output key={output.name} tensor={output} />
      ))}
    </Card>
  );
}
