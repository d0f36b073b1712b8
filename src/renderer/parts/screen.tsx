import type { ReactNode } from 'react';

interface Properties {
  readonly title: string;
  /** A line under the title. */
  readonly lead?: ReactNode;
  readonly actions?: ReactNode;
  readonly children: ReactNode;
}

export function Screen({ title, lead, actions, children }: Properties): ReactNode {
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
