import { useId, type ReactNode } from 'react';

interface ScreenProperties {
  readonly title: string;
  /** A line under the title. */
  readonly lead?: ReactNode;
  readonly actions?: ReactNode;
  readonly children: ReactNode;
}

interface CardProperties {
  readonly title: string;
  /** Shown beside the title. */
  readonly actions?: ReactNode;
  readonly children: ReactNode;
}

export function Card({ title, actions, children }: CardProperties): ReactNode {
  const titleId = useId();
  return (
    <section className="card stack" aria-labelledby={titleId}>
      <div className="row wrap title">
        <h2 id={titleId} className="grow">
          {title}
        </h2>
        {actions}
      </div>
      {children}
    </section>
  );
}

export function Screen({ title, lead, actions, children }: ScreenProperties): ReactNode {
  return (
    <div className="screen">
      <header className="row wrap">
        <div className="grow heading">
          <h1>{title}</h1>
          {lead && <p className="muted">{lead}</p>}
        </div>
        {actions}
      </header>
      {children}
    </div>
  );
}
