import { useState, type ReactNode } from 'react';
import type { Settings } from '../../shared/settings.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { TaskReport } from '../parts/task-report.tsx';

const CHOICES: readonly { value: Settings['contribute']; label: string; detail: string }[] = [
  { value: 'idle', label: 'When I’m away', detail: 'Stops when you come back, and on battery.' },
  { value: 'always', label: 'Always', detail: 'Goes on at low priority while you work.' },
  { value: 'never', label: 'Never', detail: 'You can still use what the others lend.' },
];

export function Lending({ status }: { status: Status }): ReactNode {
  const { state, isRunning, start } = useTask();
  const [wanted, setWanted] = useState(status.settings.contribute);
  const choose = (value: Settings['contribute']): void => {
    setWanted(value);
    start(() => call('config_set', { key: 'contribute', value }));
  };
  return (
    <Card title="Lend this PC">
      <div className="choices" role="radiogroup" aria-label="When to lend">
        {CHOICES.map(({ value, label, detail }) => (
          <label key={value} className="choice">
            <input
              type="radio"
              name="contribute"
              checked={value === (isRunning ? wanted : status.settings.contribute)}
              onChange={() => choose(value)}
            />
            <span>
              {label}
              <small>{detail}</small>
            </span>
          </label>
        ))}
      </div>
      <p role="status">
        <strong className={status.contributing ? 'dot good' : 'dot'}>
          {status.contributing ? 'Lending now.' : 'Not lending.'}
        </strong>{' '}
        <span className="muted">{status.contributing_reason}</span>
      </p>
      <TaskReport state={state} />
    </Card>
  );
}
