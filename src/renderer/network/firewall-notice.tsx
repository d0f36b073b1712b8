import type { ReactNode } from 'react';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { TaskReport } from '../parts/task-report.tsx';

export function FirewallNotice(): ReactNode {
  const { state, isRunning, start } = useTask();
  return (
    <>
      <div className="notice row" role="note">
        <p className="grow">
          Windows Firewall keeps other PCs from reaching this one. To change that, Windows asks once
          for an administrator’s consent.
        </p>
        <button disabled={isRunning} onClick={() => start(() => call('network_firewall', {}))}>
          Let them in
        </button>
      </div>
      <TaskReport state={state} />
    </>
  );
}
