import { Fragment, type ReactNode } from 'react';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { HISTORY_SECONDS, useHistory, type Sample } from '../host/connection.ts';

interface ChartProperties {
  readonly label: string;
  readonly series: readonly { readonly key: keyof Sample; readonly tone: string }[];
  /** The top of the scale is this, doubled until all values fit. */
  readonly leastTop: number;
  readonly format: (value: number) => string;
}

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

/** The last two minutes, with now at the right. */
export function Chart({ label, series, leastTop, format }: ChartProperties): ReactNode {
  const { samples } = useHistory();
  const peak = Math.max(0, ...samples.flatMap((sample) => series.map(({ key }) => sample[key])));
  const top = leastTop * 2 ** Math.max(Math.ceil(Math.log2(peak / leastTop)), 0);
  const start = HISTORY_SECONDS + 1 - samples.length;
  return (
    <div className="chart">
      <svg
        viewBox={`0 0 ${HISTORY_SECONDS} 100`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`${label} in the last two minutes: at most ${format(peak)}`}
      >
        <path
          className="grid"
          d="M0 25h120M0 50h120M0 75h120M15 0v100M30 0v100M45 0v100M60 0v100M75 0v100M90 0v100M105 0v100"
        />
        {series.map(({ key, tone }) => {
          const points = samples
            .map((sample, index) => `${start + index},${99 - (97 * sample[key]) / top}`)
            .join(' ');
          return (
            <g key={key} className={tone}>
              <polygon points={`${start},100 ${points} ${HISTORY_SECONDS},100`} />
              <polyline points={points} />
            </g>
          );
        })}
      </svg>
      <p className="row small muted" aria-hidden>
        <span className="grow">Last 2 minutes</span>
        <span>0 to {format(top)}</span>
      </p>
    </div>
  );
}
