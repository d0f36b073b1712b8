import type { ReactNode } from 'react';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { TaskReport } from '../parts/task-report.tsx';

const WORDS = {
  blocked: {
    problem: 'Windows Firewall keeps other PCs from reaching this one.',
    action: 'Let them in',
  },
  too_wide: {
    problem:
      'A rule that Stagecoach once added to Windows Firewall opens every port, though other PCs need only the peer port and mDNS.',
    action: 'Replace the rule',
  },
};

export function FirewallNotice({ firewall }: { firewall: keyof typeof WORDS }): ReactNode {
  const { problem, action } = WORDS[firewall];
  const { state, isRunning, start } = useTask();
  return (
    <>
      <div className="notice row" role="note">
        <p className="grow">
          {problem} To change that, Windows asks once for an administrator’s consent.
        </p>
        <button disabled={isRunning} onClick={() => start(() => call('network_firewall', {}))}>
          {action}
        </button>
      </div>
      <TaskReport state={state} />
    </>
  );
}
