import { Fragment, type ReactNode } from 'react';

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
