import type { ReactNode } from 'react';
import { MEMORY_SETTINGS } from '../../shared/settings.ts';
import { formatSize, GIB } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { measuredBytesOf } from '../host/history.ts';
import { Card } from '../parts/card.tsx';
import { Chart } from '../parts/chart.tsx';
import { Figure } from '../parts/facts.tsx';
import { Screen } from '../parts/screen.tsx';
import { StageTable } from '../stages/stage-table.tsx';
import { LimitControl } from './limit-control.tsx';
import { RamBar } from './ram-bar.tsx';
import { Reservations } from './reservations.tsx';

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
