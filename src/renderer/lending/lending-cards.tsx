import { useEffect, type ReactNode } from 'react';
import { settingsSchema } from '../../shared/settings.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useSetting, useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { Icon } from '../parts/icon.tsx';
import { Segmented, Switch } from '../parts/inputs.tsx';
import { Card } from '../parts/layout.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { LENDING_MODES } from '../settings/fields.ts';
import './lending.css';
import { ScheduleEditor } from './schedule-editor.tsx';

/** The host stores "never" in its place, so the page remembers what the switch turns back on. */
const LAST_MODE = 'last-lending-mode';

/** Whether this PC lends and why, with the switch and the pause. */
export function LendingSwitch({ status }: { status: Status }): ReactNode {
  const { contributing, lending, network } = status;
  const mode = useSetting('contribute', status.settings.contribute);
  const pausing = useTask();
  const isOn = mode.value !== 'never';
  const isPaused = lending.paused_until !== null;
  useEffect(() => {
    if (isOn) localStorage.setItem(LAST_MODE, mode.value);
  }, [isOn, mode.value]);
  const turn = (on: boolean): void => {
    const last = settingsSchema.shape.contribute.safeParse(localStorage.getItem(LAST_MODE)).data;
    mode.set(on ? (last ?? 'idle') : 'never');
  };
  const pause = (): void => pausing.start(() => call('pause', { minutes: isPaused ? 0 : 60 }));
  return (
    <section className="card stack" aria-label="Lending">
      <div className="row wrap lending">
        <span className={contributing ? 'emblem good' : 'emblem'}>
          <Icon name={contributing ? 'network' : isPaused ? 'pause' : 'moon'} />
        </span>
        <div className="grow heading" role="status">
          <h2>{contributing ? 'Lending this PC' : 'Not lending'}</h2>
          <p className="muted">
            {status.contributing_reason}
            {lending.keeps_awake && ' This PC is kept awake.'}
          </p>
        </div>
        {!network && (
          <button className="primary" onClick={() => goTo({ screen: 'network' })}>
            Set up a network
          </button>
        )}
        {network && isOn && (
          <button onClick={pause}>{isPaused ? 'Resume now' : 'Pause for an hour'}</button>
        )}
        <label className="row">
          Allow lending
          <Switch label="Allow lending" isOn={isOn} onChange={turn} />
        </label>
      </div>
      <TaskReport state={mode.state} />
      <TaskReport state={pausing.state} />
    </section>
  );
}

export function LendingTimes({ status: { settings, lending } }: { status: Status }): ReactNode {
  const mode = useSetting('contribute', settings.contribute);
  const explanations: typeof LENDING_MODES = {
    idle: `After ${counted(settings.idle_minutes, 'minute')} without input, on mains power, while other programs use under ${settings.idle_cpu_percent}% of the CPU. It stops as soon as you are back.`,
    schedule: 'When you are away, but only within these hours.',
    always: 'Also while you work, and on battery, at low priority.',
    never: 'You can still use what the others lend.',
  };
  return (
    <Card
      title="When to lend"
      actions={
        <Segmented
          label="When to lend"
          options={LENDING_MODES}
          value={mode.value}
          onChange={mode.set}
        />
      }
    >
      <p className="muted">{explanations[mode.value]}</p>
      {mode.value === 'idle' && !lending.sees_input && (
        <p className="notice">
          Stagecoach can’t see keyboard or mouse input here, so it can’t tell when you are away.
        </p>
      )}
      {mode.value === 'schedule' && <ScheduleEditor stored={settings.schedule} />}
      <TaskReport state={mode.state} />
    </Card>
  );
}
