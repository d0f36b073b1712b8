import type { ReactNode } from 'react';
import type { LendingStatus } from '../../shared/lending.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { WrongBuild } from '../devices/providers.tsx';
import { LendingSwitch, LendingTimes } from '../lending/lending-cards.tsx';
import { Chart, Figure } from '../parts/figures.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { Table } from '../parts/table.tsx';
import { counted, formatDuration } from '../parts/words.ts';
import { Compiles } from '../stages/compiles.tsx';
import { StageTable } from '../stages/stage-table.tsx';

const SPEEDS = [
  { key: 'lentTokensPerS', tone: 'lent' },
  { key: 'ownTokensPerS', tone: 'own' },
] as const;

function Balance({
  lending: { given, used, disk_bytes: diskBytes },
}: {
  lending: LendingStatus;
}): ReactNode {
  const count = (value: number): string => value.toLocaleString('en');
  const rows = [
    { name: 'Tokens', given: count(given.tokens), used: count(used.tokens) },
    { name: 'Stage runs', given: count(given.runs), used: count(used.runs) },
    {
      name: 'Computing',
      given: formatDuration(given.compute_s),
      used: formatDuration(used.compute_s),
    },
  ];
  return (
    <Card title="Given and used">
      <Table
        rows={rows}
        whenEmpty=""
        columns={[
          { title: 'In total', cell: (row) => row.name },
          { title: 'Given to peers', isNumber: true, cell: (row) => <strong>{row.given}</strong> },
          { title: 'Used of theirs', isNumber: true, cell: (row) => <strong>{row.used}</strong> },
        ]}
      />
      <p className="small muted">Peers’ models take {formatSize(diskBytes)} of this PC’s disk.</p>
    </Card>
  );
}

export function OverviewScreen({ status }: { status: Status }): ReactNode {
  const online = status.peers.filter(({ state }) => state === 'online').length;
  const company = status.network ? `${counted(online, 'peer')} online` : 'in no network';
  return (
    <Screen title="Overview" lead={`${status.name} · ${company}`}>
      <WrongBuild hardware={status.hardware} />
      <LendingSwitch status={status} />
      <div className="columns wide-first">
        <Card title="Tokens per second">
          <div className="figures">
            <Figure label="For you" tone="own" value={status.tokens_per_s.toFixed(1)} />
            <Figure label="For peers" tone="lent" value={status.lending.tokens_per_s.toFixed(1)} />
          </div>
          <Chart
            label="Tokens per second"
            series={SPEEDS}
            leastTop={10}
            format={(top) => top.toFixed(0)}
          />
        </Card>
        <Balance lending={status.lending} />
      </div>
      <Card title="Running on this PC">
        <StageTable
          stages={status.stages}
          whenEmpty="Nothing is loaded. A model loads when you or a peer first use it."
        />
        <Compiles status={status} />
      </Card>
      <LendingTimes status={status} />
    </Screen>
  );
}
