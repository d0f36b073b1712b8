import type { ReactNode } from 'react';
import { sum } from '../../shared/lists.ts';
import type { MemoryStatus } from '../../shared/memory.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { formatSize } from '../../shared/sizes.ts';
import { measuredBytesOf } from '../host/history.ts';
import { percentOf } from '../parts/bar.tsx';
import { Figure } from '../parts/facts.tsx';
import './memory.css';

const LABELS = { cpu: 'CPU stages', gpu: 'iGPU stages', npu: 'NPU stages' };

interface Segment {
  readonly tone: string;
  readonly label: string;
  readonly bytes: number;
  /** Of a reservation, what the workers really hold. */
  readonly measuredBytes?: number;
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
export function RamBar({ memory }: { memory: MemoryStatus }): ReactNode {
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
