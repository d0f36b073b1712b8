import { Fragment, type ReactNode } from 'react';
import { deviceSchema } from '../../shared/protocol/providers.ts';

interface BarProperties {
  readonly label: string;
  readonly value: number;
  readonly total: number;
}

/** Names and values, in two columns. A fact whose value is null or false is left out. */
export function Facts({ facts }: { facts: Readonly<Record<string, ReactNode>> }): ReactNode {
  return (
    <dl className="facts">
      {Object.entries(facts)
        .filter(([, value]) => value !== null && value !== undefined && value !== false)
        .map(([name, value]) => (
          <Fragment key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </Fragment>
        ))}
    </dl>
  );
}

interface FigureProperties {
  readonly label: string;
  readonly value: string;
  /** The class of its colour in a chart or a bar. */
  readonly tone?: string;
}

export function Figure({ label, value, tone }: FigureProperties): ReactNode {
  return (
    <p className="figure">
      <span className={tone ? `small muted key ${tone}` : 'small muted'}>{label}</span>{' '}
      <strong>{value}</strong>
    </p>
  );
}

export function percentOf(value: number, total: number): number {
  return total > 0 ? Math.min((100 * value) / total, 100) : 0;
}

export function Bar({ label, value, total }: BarProperties): ReactNode {
  const percent = percentOf(value, total);
  return (
    <span className="bar" role="meter" aria-label={label} aria-valuenow={Math.floor(percent)}>
      <span style={{ width: `${percent}%` }} />
    </span>
  );
}

export function DeviceBadge({ device, title }: { device: string; title?: string }): ReactNode {
  return (
    <span className={`badge ${deviceSchema.safeParse(device).data ?? ''}`} title={title}>
      {device.toUpperCase()}
    </span>
  );
}
