import type { ReactNode } from 'react';
import { describeKernels } from '../../shared/devices.ts';
import type { Device } from '../../shared/protocol/providers.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { StageStatus } from '../../shared/status.ts';
import { Bar, DeviceBadge } from '../parts/figures.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { formatFraction } from '../parts/words.ts';

interface PlacementProperties {
  readonly label: string;
  readonly device: Device;
  readonly fraction: number | null;
}

export const ROLES = { prefill: 'Reads prompts', decode: 'Writes answers' };

const COLUMNS: readonly Column<StageStatus>[] = [
  { title: 'Model', cell: ({ model }) => <strong>{model}</strong> },
  {
    title: 'Stage',
    cell: ({ name, role }) => (
      <>
        {name}
        {role !== 'both' && <span className="muted"> ({ROLES[role].toLowerCase()})</span>}
      </>
    ),
  },
  { title: 'For', cell: ({ lent }) => (lent ? 'Peers' : 'You') },
  {
    title: 'Device',
    cell: (stage) => <DeviceBadge device={stage.device} title={stage.device_name} />,
  },
  {
    title: 'Kernels',
    cell: ({ kernels }) => <span title={describeKernels(kernels)}>{kernels}</span>,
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

interface StageTableProperties {
  /** This host's own stages. */
  readonly stages: readonly StageStatus[];
  readonly whenEmpty: string;
}

export function StageTable({ stages, whenEmpty }: StageTableProperties): ReactNode {
  const hasDeviceMemory = stages.some((stage) => stage.device_memory_bytes !== null);
  const columns = hasDeviceMemory ? [...COLUMNS, DEVICE_MEMORY] : COLUMNS;
  return <Table columns={columns} rows={stages} whenEmpty={whenEmpty} />;
}

/** The share of a stage that really is on its device. */
export function Placement({ label, device, fraction }: PlacementProperties): ReactNode {
  if (fraction === null) return <span className="muted">Not reported</span>;
  return (
    <span className={`placement ${device}`}>
      <Bar label={label} value={fraction} total={1} />
      {formatFraction(fraction)}
    </span>
  );
}
