import type { ReactNode } from 'react';
import { uniqueBy } from '../../shared/lists.ts';
import type { PeerStatus } from '../../shared/network.ts';
import { formatSize } from '../../shared/sizes.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { ConfirmButton } from '../parts/confirm-button.tsx';
import { DeviceBadge } from '../parts/device-badge.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';

function stateOf({ state, link, ban }: PeerStatus): ReactNode {
  if (ban?.dropped) return <span className="dot bad">Dropped</span>;
  if (state === 'offline') return <span className="dot muted">Offline</span>;
  if (state === 'joining') return <span className="dot busy">Joining</span>;
  if (ban) return <span className="dot busy">Unreliable</span>;
  return <span className="dot good">{link === 'relayed' ? 'Online, by relay' : 'Online'}</span>;
}

const COLUMNS: readonly Column<PeerStatus>[] = [
  { title: 'Name', cell: ({ name }) => <strong>{name}</strong> },
  { title: 'State', cell: stateOf },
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
  { title: 'Checks passed', cell: (peer) => peer.checks_passed, isNumber: true },
  {
    title: 'Ping',
    cell: ({ rtt_ms: pingMs }) => (pingMs === null ? '–' : `${pingMs.toFixed(1)} ms`),
    isNumber: true,
  },
];

interface Properties {
  readonly peers: readonly PeerStatus[];
  readonly isFounder: boolean;
  readonly onRemoved: () => void;
}

export function PeerTable({ peers, isFounder, onRemoved }: Properties): ReactNode {
  const { state, start } = useTask();
  const removal: Column<PeerStatus> = {
    title: 'Remove',
    isUntitled: true,
    isNumber: true,
    cell: ({ id, name }) => (
      <ConfirmButton
        icon="trash"
        label={`Remove ${name}`}
        question={`Remove ${name} from the network?`}
        consequence="Its links end, and every invite so far stops working. The other members stay."
        onConfirm={() => start(() => call('network_remove', { peer: id }).then(onRemoved))}
      />
    ),
  };
  return (
    <>
      <Table
        columns={isFounder ? [...COLUMNS, removal] : COLUMNS}
        rows={peers}
        keyOf={({ id }) => id}
        whenEmpty="No other PC has joined yet."
      />
      <TaskReport state={state} />
      {peers.map(
        ({ id, name, ban }) =>
          ban?.dropped && (
            <div key={id} className="notice bad row" role="alert">
              <p className="grow">
                {ban.reason} It gets no work until {new Date(ban.until).toLocaleString()}.
              </p>
              <button onClick={() => start(() => call('network_pardon', { peer: id }))}>
                Use {name} again
              </button>
            </div>
          ),
      )}
    </>
  );
}
