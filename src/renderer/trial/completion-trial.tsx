import { useEffect, useRef, useState, type ReactNode } from 'react';
import { COMPLETION_TOKENS, type BridgeEvent } from '../../shared/bridge.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/layout.tsx';
import { TaskReport } from '../parts/task-report.tsx';

/** Has a language model continue a text, which works without a chat template too. */
export function CompletionTrial({ name }: { name: string }): ReactNode {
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
        if (event.type !== 'text') return showProgress(event);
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
