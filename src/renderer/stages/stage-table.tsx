import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { StageStatus } from '../../shared/status.ts';
import { Bar } from '../parts/bar.tsx';
import { Table, type Column } from '../parts/table.tsx';

export function hostNameOf({ peer }: StageStatus): string {
  return peer?.name ?? 'This PC';
}

function Placement({ stage }: { stage: StageStatus }): ReactNode {
  const fraction = stage.fraction_on_target;
  if (fraction === null) return <span className="muted">Not reported</span>;
  // Rounded down, so that 100% means every node.
  return (
    <span className="placement">
      <Bar label={`Share of ${stage.name} on its device`} value={fraction} total={1} />
      {Math.floor(fraction * 100)}%
    </span>
  );
}

function describeNodes({ node_counts: counts }: StageStatus): string {
  return Object.entries(counts)
    .map(([provider, count]) => `${count} on ${provider.replace(/ExecutionProvider$/, '')}`)
    .join(', ');
}

export const MEMORY_COLUMNS: readonly Column<StageStatus>[] = [
  { title: 'RSS', cell: (stage) => formatSize(stage.rss_bytes), isNumber: true },
  { title: 'Peak', cell: (stage) => formatSize(stage.peak_rss_bytes), isNumber: true },
];

const COLUMNS: readonly Column<StageStatus>[] = [
  {
    title: 'Device',
    cell: ({ device, provider }) => (
      <span className="badge" title={provider}>
        {device.toUpperCase()}
      </span>
    ),
  },
  { title: 'Placement', cell: (stage) => <Placement stage={stage} /> },
  { title: 'Nodes', cell: describeNodes },
  ...MEMORY_COLUMNS,
  { title: 'Runs', cell: ({ runs }) => runs, isNumber: true },
];

interface Properties {
  readonly stages: readonly StageStatus[];
  readonly whenEmpty: string;
  /** For this host's stages of several models, which have their model in place of their host. */
  readonly namesModels?: boolean;
}

export function StageTable({ stages, whenEmpty, namesModels }: Properties): ReactNode {
  const columns: readonly Column<StageStatus>[] = [
    { title: 'Stage', cell: ({ name }) => <strong>{name}</strong> },
    namesModels
      ? { title: 'Model', cell: ({ model }) => model }
      : { title: 'Host', cell: hostNameOf },
    ...COLUMNS,
  ];
  return (
    <>
      <Table columns={columns} rows={stages} whenEmpty={whenEmpty} />
      {stages.flatMap(({ name, refusals }, index) =>
        refusals.map(({ device, message, remedy }, order) => (
          <div key={`${index}/${order}`} className="notice small">
            <strong>
              {name} is not on the {device.toUpperCase()}.
            </strong>{' '}
            {message} {remedy}
          </div>
        )),
      )}
    </>
  );
}
