import { useEffect, useRef, useState, type ReactNode } from 'react';
import { COMPLETION_TOKENS, type BridgeEvent } from '../../shared/bridge.ts';
import { generatesText, type ModelSummary } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { useDropTarget } from '../parts/drop.tsx';
import { Card } from '../parts/layout.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { useTyped } from '../parts/typed.ts';
import { FORMS } from '../tasks/forms.ts';
import { dropTargetOf } from '../tasks/give.ts';
import { SayTaskButton } from '../tasks/say-task.tsx';
import { SampleTrial } from './sample-trial.tsx';
import { isSample } from './sample.ts';
import { TensorTrial } from './tensor-trial.tsx';

/** Tries a model on its page, with its task's form or with tensors; or one of its stages alone. */
export function Trial({ model }: { model: ModelSummary }): ReactNode {
  const [stageName, setStageName] = useState('');
  const stage = model.stages.find(({ name }) => name === stageName);
  useDropTarget(isSample(model) && !stage ? undefined : dropTargetOf(model));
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
  if (isSample(model)) return <SampleTrial model={model} chooser={chooser} />;
  const canSay = !model.borrowed && (model.task_settings !== undefined || !model.task);
  const sayTask = canSay && model.kind !== 'adapter' && <SayTaskButton model={model} />;
  if (!model.task)
    return (
      <TensorTrial name={model.name} inputs={model.inputs} chooser={chooser}>
        {sayTask && (
          <div className="row wrap">
            <p className="grow heading muted">
              Its files don’t say what it does, so it takes tensors. Say that once, and it takes
              pictures or texts.
            </p>
            {sayTask}
          </div>
        )}
      </TensorTrial>
    );
  const { title, Form } = FORMS[model.task.name];
  const actions = (
    <>
      {chooser}
      {sayTask}
    </>
  );
  return (
    <Card title={title} actions={actions}>
      <Form model={model} />
    </Card>
  );
}

/** Has a language model continue a text, which works without a chat template too. */
function CompletionTrial({ name }: { name: string }): ReactNode {
  const { state, start } = useTask();
  const [prompt, setPrompt] = useTyped(`${name}/start`, 'Once upon a time');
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
