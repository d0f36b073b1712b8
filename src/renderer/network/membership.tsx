import { useEffect, useState, type ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { NetworkStatus, PeerStatus, StageStatus, Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { ConfirmButton } from '../parts/confirm-button.tsx';
import { CopyField } from '../parts/copy-field.tsx';
import { ErrorNotice } from '../parts/error-notice.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { Lending } from './lending.tsx';

const PEER_STATES: Record<PeerStatus['state'], ReactNode> = {
  online: <span className="dot good">Online</span>,
  joining: <span className="dot busy">Joining</span>,
  offline: <span className="dot muted">Offline</span>,
};

const PEER_COLUMNS: readonly Column<PeerStatus>[] = [
  { title: 'Name', cell: ({ name }) => <strong>{name}</strong> },
  { title: 'State', cell: ({ state }) => PEER_STATES[state] },
  {
    title: 'Lends',
    cell: (peer) => (peer.contributing ? `${formatSize(peer.free_bytes)} free` : 'Not now'),
  },
  {
    title: 'Ping',
    cell: ({ rtt_ms: pingMs }) => (pingMs === null ? '–' : `${pingMs.toFixed(1)} ms`),
    isNumber: true,
  },
];

/** This host's stages that serve none of its own routes. */
function lentStages({ stages, routes }: Status): StageStatus[] {
  return stages.filter(({ model, pid }) =>
    routes.every((route) =>
      route.state === 'loading'
        ? route.model !== model
        : !route.stages.some((own) => own.peer === null && own.pid === pid),
    ),
  );
}

function withAddress({ address, ...error }: NetworkStatus['problems'][number]): ErrorBody {
  if (error.message.includes(address)) return error;
  return { ...error, message: `No link to ${address}. ${error.message}` };
}

function Invite(): ReactNode {
  const { state, start } = useTask();
  const [invite, setInvite] = useState<string>();
  useEffect(() => start(async () => setInvite((await call('network_invite', {})).invite)), [start]);
  return (
    <Card title="Invite another PC">
      {invite !== undefined && <CopyField label="This network’s invite" text={invite} />}
      <TaskReport state={state} />
      <p className="muted small">
        Paste it under Network on that PC. Anyone who has it can join, and fetch your shared models.
      </p>
    </Card>
  );
}

export function Membership(properties: { status: Status; network: NetworkStatus }): ReactNode {
  const { status, network } = properties;
  const leaving = useTask();
  return (
    <>
      <header className="row">
        <div className="grow">
          <h1>Network</h1>
          <p className="muted">
            This PC is {status.name}, {network.is_founder ? 'the founder' : 'a member'}.
            {network.address !== null && ` It accepts links at ${network.address}.`}
          </p>
        </div>
        <ConfirmButton
          label="Leave"
          question="Leave this network?"
          consequence="Lending stops, and what peers stored here is deleted. To come back you need an invite."
          onConfirm={() => leaving.start(() => call('network_leave', {}))}
        />
      </header>
      <TaskReport state={leaving.state} />
      <div className="columns wide-first">
        <Card title="Peers">
          <Table
            columns={PEER_COLUMNS}
            rows={status.peers}
            whenEmpty="No other PC is linked yet."
          />
          {network.problems.map((problem) => (
            <ErrorNotice key={problem.address} error={withAddress(problem)} />
          ))}
        </Card>
        <Invite />
      </div>
      <Lending status={status} />
      <Card title="Stages lent to peers">
        <StageTable stages={lentStages(status)} whenEmpty="No peer is using this PC." namesModels />
      </Card>
    </>
  );
}
