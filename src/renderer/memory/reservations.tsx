import { useState, type ReactNode } from 'react';
import type { MemoryItems, ReservationStatus } from '../../shared/memory.ts';
import { formatSize } from '../../shared/sizes.ts';
import { call } from '../host/bridge.ts';
import { useTask } from '../host/task.ts';
import { Dialog } from '../parts/dialog.tsx';
import { Bar, DeviceBadge, Figure } from '../parts/figures.tsx';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';

const ITEMS: readonly { key: keyof MemoryItems; name: string; purpose: string }[] = [
  { key: 'weights_bytes', name: 'Weights', purpose: 'The model’s own numbers' },
  { key: 'cache_bytes', name: 'Cache', purpose: 'What the layers remember of each sequence' },
  { key: 'runtime_bytes', name: 'Runtime', purpose: 'The worker and a run’s activations' },
  { key: 'compile_bytes', name: 'Compile peak', purpose: 'Held on top while it loads' },
  { key: 'transport_bytes', name: 'Transport', purpose: 'Tensors on their way in and out' },
];

const measuredOf = ({ measured_bytes: bytes }: ReservationStatus): string =>
  bytes === null ? '–' : formatSize(bytes);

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

export function Reservations({
  reservations,
}: {
  reservations: readonly ReservationStatus[];
}): ReactNode {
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
