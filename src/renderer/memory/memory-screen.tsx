import type { ReactNode } from 'react';
import { sum, uniqueBy } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { ReservationStatus, StageStatus, Status } from '../../shared/status.ts';
import { Bar, percentOf } from '../parts/bar.tsx';
import { Card } from '../parts/card.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { MEMORY_COLUMNS } from '../stages/stage-table.tsx';
import { LimitControl } from './limit-control.tsx';

const RESERVATION_COLUMNS: readonly Column<ReservationStatus>[] = [
  {
    title: 'For',
    cell: ({ owner, state }) => (
      <>
        {owner}
        {state === 'quarantined' && <span className="dot busy">Held until its worker is gone</span>}
      </>
    ),
  },
  { title: 'Device', cell: ({ device }) => <span className="badge">{device.toUpperCase()}</span> },
  { title: 'Reserved', cell: ({ bytes }) => formatSize(bytes), isNumber: true },
];

const WORKER_COLUMNS: readonly Column<StageStatus>[] = [
  { title: 'Stage', cell: ({ model, name }) => `${model}: ${name}` },
  ...MEMORY_COLUMNS,
];

function Use({ status: { memory, stages } }: { status: Status }): ReactNode {
  const { capacity_bytes: limitBytes, reserved_bytes: reservedBytes, reservations } = memory;
  // Stages that share a worker each report all of its RSS.
  const measuredBytes = sum(uniqueBy(stages, ({ pid }) => pid).map((stage) => stage.rss_bytes));
  return (
    <Card title="In use">
      <div className="stack tight">
        <p className="row">
          <span className="grow">
            <strong>{formatSize(reservedBytes)}</strong> reserved
          </span>
          <span className="muted">{formatSize(Math.max(limitBytes - reservedBytes, 0))} free</span>
        </p>
        <span className="bar thick" aria-hidden>
          {reservations.map(({ owner, bytes, state }, index) => (
            <span
              key={index}
              className={state}
              title={`${owner}: ${formatSize(bytes)}`}
              style={{ width: `${percentOf(bytes, limitBytes)}%` }}
            />
          ))}
        </span>
      </div>
      <div className="stack tight">
        <p>
          <strong>{formatSize(measuredBytes)}</strong> measured in the workers (RSS)
        </p>
        <Bar label="Memory measured" value={measuredBytes} total={limitBytes} />
      </div>
      <p className="muted small">
        Memory is reserved before a worker starts, for its stage at its fullest.
      </p>
    </Card>
  );
}

export function MemoryScreen({ status }: { status: Status }): ReactNode {
  return (
    <div className="screen">
      <h1>Memory</h1>
      <div className="columns">
        <LimitControl status={status} />
        <Use status={status} />
        <Card title="Reservations">
          <Table
            columns={RESERVATION_COLUMNS}
            rows={status.memory.reservations}
            whenEmpty="Nothing is reserved."
          />
        </Card>
        <Card title="Workers">
          <Table columns={WORKER_COLUMNS} rows={status.stages} whenEmpty="No worker is running." />
        </Card>
      </div>
    </div>
  );
}
