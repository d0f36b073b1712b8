import { useEffect, useId, useState, type ReactNode } from 'react';
import { create } from 'zustand';
import { describeHubAccess, type HubAccess } from '../../shared/hub.ts';
import { ignore } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Form } from '../parts/inputs.tsx';
import { TaskReport } from '../parts/task-report.tsx';

export const TOKEN_LABEL = 'Hugging Face token';

const useAccess = create<{ access?: HubAccess }>(() => ({}));
const show = (access: HubAccess): void => useAccess.setState({ access });

interface Properties {
  /** What the button says. */
  readonly action?: string;
  readonly onSaved?: () => void;
}

/** The field for the hub's token. The host never gives a token back, so the field starts empty. */
export function HubToken({ action = 'Save', onSaved }: Properties): ReactNode {
  const { access } = useAccess();
  const [token, setToken] = useState('');
  const task = useTask();
  const id = useId();
  useEffect(() => {
    // The owner may come back from "hf auth login", or from another tab.
    const look = (): void => void call('hub', {}).then(show, ignore);
    look();
    window.addEventListener('focus', look);
    return () => window.removeEventListener('focus', look);
  }, []);
  const save = (): void =>
    task.start(async (options) => {
      show(await call('hub_login', { token }, options));
      setToken('');
      onSaved?.();
    });
  return (
    <Form className="option" onSubmit={save}>
      <div className="about">
        <label htmlFor={id}>{TOKEN_LABEL}</label>
        <p role="status">{access && describeHubAccess(access)}</p>
        {access?.token_source === null && (
          <p>Make one of the type “Read” at {access.url}/settings/tokens.</p>
        )}
      </div>
      <input
        id={id}
        type="password"
        autoComplete="off"
        placeholder="hf_…"
        value={token}
        onChange={({ target }) => {
          setToken(target.value);
          if (!task.isRunning) task.reset();
        }}
      />
      <button disabled={token.trim() === '' || task.isRunning}>{action}</button>
      {access?.typed && (
        <button
          type="button"
          className="quiet"
          disabled={task.isRunning}
          onClick={() => task.start(() => call('hub_logout', {}).then(show))}
        >
          Forget it
        </button>
      )}
      {task.state.phase !== 'idle' && (
        <div className="whole">
          <TaskReport state={task.state} doing="Checking" />
        </div>
      )}
    </Form>
  );
}
