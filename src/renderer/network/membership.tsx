import { useEffect, useState, type ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import type { NetworkStatus } from '../../shared/network.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { ConfirmButton } from '../parts/confirm-button.tsx';
import { CopyField } from '../parts/copy.tsx';
import { ErrorNotice } from '../parts/error-notice.tsx';
import { Screen } from '../parts/screen.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { LayerMapView } from './layer-map.tsx';
import { PeerTable } from './peer-table.tsx';
import { SharedModels } from './shared-models.tsx';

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

export function Membership(properties: { status: Status; network: NetworkStatus }): ReactNode {
  const { status, network } = properties;
  const leaving = useTask();
  // Each makes another invite. One that the founder makes elsewhere shows in the number of peers.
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
