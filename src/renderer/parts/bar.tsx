import type { ReactNode } from 'react';

export function percentOf(value: number, total: number): number {
  return total > 0 ? Math.min((100 * value) / total, 100) : 0;
}

interface Properties {
  readonly label: string;
  readonly value: number;
  readonly total: number;
}

export function Bar({ label, value, total }: Properties): ReactNode {
  const percent = percentOf(value, total);
  return (
    <span className="bar" role="meter" aria-label={label} aria-valuenow={Math.floor(percent)}>
      <span style={{ width: `${percent}%` }} />
    </span>
  );
}
