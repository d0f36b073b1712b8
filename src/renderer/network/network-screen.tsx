import { useEffect, useState, type ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import { uniqueBy } from '../../shared/lists.ts';
import type { NetworkStatus, PeerStatus } from '../../shared/network.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { CopyField } from '../parts/copy.tsx';
import { ConfirmButton } from '../parts/dialog.tsx';
import { DeviceBadge } from '../parts/figures.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { ErrorNotice, TaskReport } from '../parts/task-report.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { askToCreate, askToJoin, WhatPeersSee } from './join-dialog.tsx';
import { LayerMapView } from './layer-map.tsx';
import { SharedModels } from './shared-models.tsx';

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

interface PeerTableProperties {
  readonly peers: readonly PeerStatus[];
  readonly isFounder: boolean;
  readonly onRemoved: () => void;
}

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

const REACHES: Record<NetworkStatus['discovery'], string> = {
  lan: 'finds PCs in this building',
  internet: 'finds PCs anywhere',
  off: 'dials only known addresses',
};

export const NETWORK_PURPOSE =
  'PCs in a network lend each other idle hardware, and together run models that none holds alone';

export function NetworkScreen({ status }: { status: Status }): ReactNode {
  if (status.network) return <Membership status={status} network={status.network} />;
  return (
    <Screen title="Network" lead={NETWORK_PURPOSE}>
      <div className="columns">
        <Card title="Start one">
          <p className="muted grow">
            This PC becomes the founder, and you get an invite to pass to the other PCs.
          </p>
          <div className="row">
            <button className="primary" onClick={askToCreate}>
              Create a network
            </button>
          </div>
        </Card>
        <Card title="Have an invite?">
          <p className="muted grow">
            Paste the stagecoach:// link that a member gave you. You choose what this PC gives.
          </p>
          <div className="row">
            <button className="primary" onClick={() => askToJoin()}>
              Join a network
            </button>
          </div>
        </Card>
      </div>
      <WhatPeersSee />
      <p className="muted">
        Without a network nothing is lent, and no other PC can reach this one. Links between members
        are encrypted.
      </p>
    </Screen>
  );
}

function withAddress({ address, ...error }: NetworkStatus['problems'][number]): ErrorBody {
  if (address === 'this PC' || error.message.includes(address.split(',')[0] ?? '')) return error;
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

function Membership(properties: { status: Status; network: NetworkStatus }): ReactNode {
  const { status, network } = properties;
  const leaving = useTask();
  // A removal changes the invite. A removal on another PC is noticed by the number of peers.
  const [removals, setRemovals] = useState(0);
  const address = network.address === null ? '' : ` · accepts links at ${network.address}`;
  return (
    <Screen
      title="Network"
      lead={`This PC is ${status.name}, ${network.is_founder ? 'the founder' : 'a member'} · ${REACHES[network.discovery]}${address}`}
      actions={
        <ConfirmButton
          label="Leave"
          question="Leave this network?"
          consequence={`Lending stops, and what was fetched from peers is deleted. ${network.is_founder ? 'No member can be removed until this PC is back. ' : ''}To come back you need an invite.`}
          onConfirm={() => leaving.start(() => call('network_leave', {}))}
        />
      }
    >
      <TaskReport state={leaving.state} />
      {network.firewall && network.firewall !== 'open' && (
        <FirewallNotice firewall={network.firewall} />
      )}
      <Card title="Peers">
        <PeerTable
          peers={status.peers}
          isFounder={network.is_founder}
          onRemoved={() => setRemovals(removals + 1)}
        />
        {network.problems.slice(0, 5).map((problem, index) => (
          <ErrorNotice key={index} error={withAddress(problem)} />
        ))}
      </Card>
      <SharedModels status={status} />
      <div className="columns wide-first">
        <Card title="Who holds which layers">
          {network.layer_maps.map((map, index) => (
            <LayerMapView key={index} map={map} />
          ))}
          {network.layer_maps.length === 0 && (
            <p className="muted">Language models appear here once you add one, or lend to one.</p>
          )}
        </Card>
        <Invite key={`${removals} ${status.peers.length}`} />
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

function FirewallNotice({ firewall }: { firewall: keyof typeof WORDS }): ReactNode {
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

function stateOf({ state, link, ban }: PeerStatus): ReactNode {
  if (ban?.dropped) return <span className="dot bad">Dropped</span>;
  if (state === 'offline') return <span className="dot muted">Offline</span>;
  if (state === 'joining') return <span className="dot busy">Joining</span>;
  if (ban) return <span className="dot busy">Unreliable</span>;
  return <span className="dot good">{link === 'relayed' ? 'Online, by relay' : 'Online'}</span>;
}

function PeerTable({ peers, isFounder, onRemoved }: PeerTableProperties): ReactNode {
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
