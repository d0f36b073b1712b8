import { useId, type ReactNode } from 'react';

interface Properties {
  readonly title: string;
  /** Shown beside the title. */
  readonly actions?: ReactNode;
  readonly children: ReactNode;
}

export function Card({ title, actions, children }: Properties): ReactNode {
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
