import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { StageStatus } from '../../shared/status.ts';
import { DeviceBadge } from '../parts/device-badge.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { Placement } from './placement.tsx';

const COLUMNS: readonly Column<StageStatus>[] = [
  { title: 'Model', cell: ({ model }) => <strong>{model}</strong> },
  { title: 'Stage', cell: ({ name }) => name },
  { title: 'For', cell: ({ lent }) => (lent ? 'Peers' : 'You') },
  {
    title: 'Device',
    cell: (stage) => <DeviceBadge device={stage.device} title={stage.device_name} />,
  },
  {
    title: 'Placement',
    cell: (stage) => (
      <Placement
        label={`Nodes of ${stage.name} on its device`}
        device={stage.device}
        fraction={stage.fraction_on_target}
      />
    ),
  },
  { title: 'Runs', cell: ({ runs }) => runs.toLocaleString('en'), isNumber: true },
  { title: 'RSS', cell: (stage) => formatSize(stage.rss_bytes), isNumber: true },
];

const DEVICE_MEMORY: Column<StageStatus> = {
  title: 'On device',
  cell: ({ device_memory_bytes: bytes }) => (bytes === null ? '–' : formatSize(bytes)),
  isNumber: true,
};

interface Properties {
  /** Of this host. */
  readonly stages: readonly StageStatus[];
  readonly whenEmpty: string;
}

export function StageTable({ stages, whenEmpty }: Properties): ReactNode {
  const hasDeviceMemory = stages.some((stage) => stage.device_memory_bytes !== null);
  const columns = hasDeviceMemory ? [...COLUMNS, DEVICE_MEMORY] : COLUMNS;
  return <Table columns={columns} rows={stages} whenEmpty={whenEmpty} />;
}
