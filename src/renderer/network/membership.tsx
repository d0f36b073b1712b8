import { useEffect, useState, type ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import { uniqueBy } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { NetworkStatus, PeerStatus } from '../../shared/network.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { ConfirmButton } from '../parts/confirm-button.tsx';
import { CopyField } from '../parts/copy.tsx';
import { DeviceBadge } from '../parts/device-badge.tsx';
import { ErrorNotice } from '../parts/error-notice.tsx';
import { Screen } from '../parts/screen.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { LayerMapView } from './layer-map.tsx';

const PEER_STATES: Record<PeerStatus['state'], ReactNode> = {
  online: <span className="dot good">Online</span>,
  joining: <span className="dot busy">Joining</span>,
  offline: <span className="dot muted">Offline</span>,
};

const PEER_COLUMNS: readonly Column<PeerStatus>[] = [
  { title: 'Name', cell: ({ name }) => <strong>{name}</strong> },
  { title: 'State', cell: ({ state }) => PEER_STATES[state] },
  {
    title: 'Devices',
    cell: ({ devices }) => (
      <div className="stack tight small">
        {uniqueBy(devices, ({ type, name }) => type + name).map(({ type, name }, index) => (
          <p key={index} className="clipped">
            <DeviceBadge device={type} /> {name}
          </p>
        ))}
        {devices.length === 0 && '–'}
      </div>
    ),
  },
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
        Open it as a link on that PC, or paste it under Network. Anyone who has it can join, and
        fetch your shared models.
      </p>
    </Card>
  );
}

export function Membership(properties: { status: Status; network: NetworkStatus }): ReactNode {
  const { status, network } = properties;
  const leaving = useTask();
  const address = network.address === null ? '' : ` · accepts links at ${network.address}`;
  return (
    <Screen
      title="Network"
      lead={`This PC is ${status.name}, ${network.is_founder ? 'the founder' : 'a member'}${address}`}
      actions={
        <ConfirmButton
          label="Leave"
          question="Leave this network?"
          consequence="Lending stops, and what peers stored here is deleted. To come back you need an invite."
          onConfirm={() => leaving.start(() => call('network_leave', {}))}
        />
      }
    >
      <TaskReport state={leaving.state} />
      <Card title="Peers">
        <Table columns={PEER_COLUMNS} rows={status.peers} whenEmpty="No other PC has joined yet." />
        {network.problems.map((problem) => (
          <ErrorNotice key={problem.address} error={withAddress(problem)} />
        ))}
      </Card>
      <div className="columns wide-first">
        <Card title="Who holds which layers">
          {network.layer_maps.map((map, index) => (
            <LayerMapView key={index} map={map} />
          ))}
          {network.layer_maps.length === 0 && (
            <p className="muted">Language models appear here once you add one, or lend to one.</p>
          )}
        </Card>
        <Invite />
      </div>
      <Card title="Stages lent to peers">
        <StageTable
          stages={status.stages.filter(({ lent }) => lent)}
          whenEmpty={`No peer is using this PC. ${status.contributing_reason}`}
        />
      </Card>
    </Screen>
  );
}
