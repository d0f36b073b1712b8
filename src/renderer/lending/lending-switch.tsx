import { useEffect, type ReactNode } from 'react';
import { settingsSchema } from '../../shared/settings.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useSetting } from '../host/setting.ts';
import { useTask } from '../host/task.ts';
import { goTo } from '../navigation.ts';
import { Switch } from '../parts/choices.tsx';
import { Icon } from '../parts/icon.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import './lending.css';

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
