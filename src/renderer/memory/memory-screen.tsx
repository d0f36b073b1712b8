import { useState, type ReactNode } from 'react';
import { sum } from '../../shared/lists.ts';
import type { MemoryItems, MemoryStatus, ReservationStatus } from '../../shared/memory.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { MEMORY_SETTINGS } from '../../shared/settings.ts';
import { formatSize, GIB } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { measuredBytesOf } from '../host/connection.ts';
import { useTask } from '../host/task.ts';
import { Dialog } from '../parts/dialog.tsx';
import { Bar, Chart, DeviceBadge, Figure, percentOf } from '../parts/figures.tsx';
import { Card, Screen } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { LimitControl } from './limit-control.tsx';
import './memory.css';

const ITEMS: readonly { key: keyof MemoryItems; name: string; purpose: string }[] = [
  { key: 'weights_bytes', name: 'Weights', purpose: 'The model’s own numbers' },
  { key: 'cache_bytes', name: 'Cache', purpose: 'What the layers remember of each sequence' },
  { key: 'runtime_bytes', name: 'Runtime', purpose: 'The worker and a run’s activations' },
  { key: 'compile_bytes', name: 'Compile peak', purpose: 'Held on top while it loads' },
  { key: 'transport_bytes', name: 'Transport', purpose: 'Tensors on their way in and out' },
];

const measuredOf = ({ measured_bytes: bytes }: ReservationStatus): string =>
  bytes === null ? '–' : formatSize(bytes);

const LABELS = { cpu: 'CPU stages', gpu: 'iGPU stages', npu: 'NPU stages' };

interface Segment {
  readonly tone: string;
  readonly label: string;
  readonly bytes: number;
  /** How much of a reservation the workers really hold. */
  readonly measuredBytes?: number;
}

const SERIES = [
  { key: 'reservedBytes', tone: 'other' },
  { key: 'measuredBytes', tone: 'own' },
] as const;

export function MemoryScreen({ status }: { status: Status }): ReactNode {
  const { memory } = status;
  const onDevices = status.stages.filter((stage) => stage.device_memory_bytes !== null);
  return (
    <Screen title="Memory" lead="The CPU, an integrated GPU and an NPU all draw on the same RAM">
      <Card title="Shared RAM" actions={<strong>{formatSize(memory.total_bytes)}</strong>}>
        <RamBar memory={memory} />
      </Card>
      <div className="columns wide-first">
        <Card title="Limits">
          {MEMORY_SETTINGS.map((key) => (
            <LimitControl key={key} limitKey={key} status={status} />
          ))}
        </Card>
        <Card title="Reserved and measured">
          <div className="figures">
            <Figure label="Reserved" tone="other" value={formatSize(memory.reserved_bytes)} />
            <Figure label="Measured" tone="own" value={formatSize(measuredBytesOf(memory))} />
          </div>
          <Chart
            label="Reserved and measured memory"
            series={SERIES}
            leastTop={GIB}
            format={formatSize}
          />
        </Card>
      </div>
      <Reservations reservations={memory.reservations} />
      {onDevices.length > 0 && (
        <Card title="GPU and NPU memory">
          <StageTable stages={onDevices} whenEmpty="" />
          <p className="small muted">
            What Windows counts on a device may be part of RSS too, so the two are not added.
          </p>
        </Card>
      )}
    </Screen>
  );
}

function segmentsOf(memory: MemoryStatus): Segment[] {
  const otherBytes = Math.max(memory.total_bytes - memory.free_bytes - measuredBytesOf(memory), 0);
  const devices = deviceSchema.options.map((device) => {
    const reservations = memory.reservations.filter((one) => one.device === device);
    return {
      tone: device,
      label: LABELS[device],
      bytes: sum(reservations.map((one) => one.bytes - one.own_memory_bytes)),
      measuredBytes: measuredBytesOf({ reservations }),
    };
  });
  const freeBytes = Math.max(memory.total_bytes - otherBytes - memory.reserved_bytes, 0);
  return [
    { tone: 'other', label: 'Other programs', bytes: otherBytes },
    ...devices,
    { tone: 'free', label: 'Free', bytes: freeBytes },
  ];
}

/** The PC's RAM as one bar, with the span that the owner's limit allows under it. */
function RamBar({ memory }: { memory: MemoryStatus }): ReactNode {
  const segments = segmentsOf(memory);
  const allBytes = sum(segments.map(({ bytes }) => bytes));
  const otherPercent = percentOf(segments[0]?.bytes ?? 0, allBytes);
  const limitPercent = Math.min(percentOf(memory.capacity_bytes, allBytes), 100 - otherPercent);
  return (
    <>
      <div className="figures spread">
        {segments.map(({ tone, label, bytes }) => (
          <Figure key={tone} tone={tone} label={label} value={formatSize(bytes)} />
        ))}
      </div>
      <div className="ram" aria-hidden>
        <div className="segments">
          {segments.map(({ tone, label, bytes, measuredBytes = bytes }) =>
            bytes === 0 ? null : (
              <span
                key={tone}
                className={tone}
                title={`${label}: ${formatSize(bytes)}`}
                style={{ width: `${percentOf(bytes, allBytes)}%` }}
              >
                <span style={{ width: `${percentOf(measuredBytes, bytes)}%` }} />
              </span>
            ),
          )}
        </div>
        <div
          className="bracket"
          style={{ marginLeft: `${otherPercent}%`, width: `${limitPercent}%` }}
        />
      </div>
      <p className="small muted">
        The bracket is your limit of {formatSize(memory.capacity_bytes)}. In a reservation, the
        solid part is measured, and the striped part is held for when its stage is at its fullest.
      </p>
    </>
  );
}

function Details(properties: { reservation: ReservationStatus; onClose: () => void }): ReactNode {
  const { reservation, onClose } = properties;
  const { id, owner, model, device, items, bytes, own_memory_bytes: ownBytes } = reservation;
  const { state, isRunning, start } = useTask();
  const isQuarantined = reservation.state === 'quarantined';
  const actions = (
    <>
      <p className="grow small muted">
        {reservation.lent
          ? 'Releasing ends this loan. The peer has to find another place.'
          : `Releasing unloads all of ${model}. It loads again when it is used.`}
      </p>
      <button
        className="danger"
        disabled={isRunning || isQuarantined}
        onClick={() => start(() => call('release', { reservation: id }))}
      >
        Release
      </button>
    </>
  );
  return (
    <Dialog title={owner} isWide actions={actions} onClose={onClose}>
      <div className="figures">
        <Figure label={`Reserved for the ${device.toUpperCase()}`} value={formatSize(bytes)} />
        {ownBytes > 0 && <Figure label="Of that, in its own memory" value={formatSize(ownBytes)} />}
        <Figure label="Measured (RSS)" value={measuredOf(reservation)} />
      </div>
      {isQuarantined && (
        <p className="notice">
          Its worker was told to end, but may still be there. The memory stays charged until that is
          certain.
        </p>
      )}
      <div className={device}>
        <Table
          rows={ITEMS}
          whenEmpty=""
          columns={[
            { title: 'Item', cell: ({ name }) => <strong>{name}</strong> },
            { title: 'What for', cell: ({ purpose }) => <span className="muted">{purpose}</span> },
            {
              title: 'Share',
              cell: ({ key, name }) => <Bar label={name} value={items[key]} total={bytes} />,
            },
            { title: 'Size', isNumber: true, cell: ({ key }) => formatSize(items[key]) },
          ]}
        />
      </div>
      <TaskReport state={state} />
    </Dialog>
  );
}

function Reservations({ reservations }: { reservations: readonly ReservationStatus[] }): ReactNode {
  const [openId, setOpenId] = useState<string>();
  const open = reservations.find(({ id }) => id === openId);
  const columns: Column<ReservationStatus>[] = [
    {
      title: 'For',
      cell: ({ owner, state }) => (
        <>
          {owner} {state === 'quarantined' && <strong className="warning">Quarantined</strong>}
        </>
      ),
    },
    { title: 'Device', cell: ({ device }) => <DeviceBadge device={device} /> },
    {
      title: 'In use',
      cell: ({ owner, device, bytes, measured_bytes: measured }) => (
        <div className={device}>
          <Bar label={`Measured of ${owner}`} value={measured ?? 0} total={bytes} />
        </div>
      ),
    },
    { title: 'Measured', cell: measuredOf, isNumber: true },
    { title: 'Reserved', cell: ({ bytes }) => formatSize(bytes), isNumber: true },
    {
      title: 'Details',
      isNumber: true,
      isUntitled: true,
      cell: ({ id, owner }) => (
        <button className="small" aria-label={`Open ${owner}`} onClick={() => setOpenId(id)}>
          Open
        </button>
      ),
    },
  ];
  return (
    <Card title="Reservations">
      <Table
        columns={columns}
        rows={reservations}
        whenEmpty="Nothing is reserved. A stage reserves its memory before its worker starts."
      />
      {open && <Details reservation={open} onClose={() => setOpenId(undefined)} />}
    </Card>
  );
}
