import type { ReactNode } from 'react';
import type { Device } from '../../shared/protocol/providers.ts';
import { Bar } from '../parts/bar.tsx';
import { formatFraction } from '../parts/words.ts';

interface Properties {
  readonly label: string;
  readonly device: Device;
  readonly fraction: number | null;
}

/** The share of a stage that really is on its device. */
export function Placement({ label, device, fraction }: Properties): ReactNode {
  if (fraction === null) return <span className="muted">Not reported</span>;
  return (
    <span className={`placement ${device}`}>
      <Bar label={label} value={fraction} total={1} />
      {formatFraction(fraction)}
    </span>
  );
}
