import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { useTask } from '../host/task.ts';
import { Entrance } from './entrance.tsx';
import { Membership } from './membership.tsx';

export function NetworkScreen({ status }: { status: Status }): ReactNode {
  const entering = useTask();
  // While an invite is tried the host counts as a member, and then it may be refused.
  return (
    <div className="screen">
      {status.network && !entering.isRunning ? (
        <Membership status={status} network={status.network} />
      ) : (
        <Entrance status={status} task={entering} />
      )}
    </div>
  );
}
