import { Component, useId, type ReactNode } from 'react';
import { messageOf } from '../../shared/errors.ts';

interface BoundaryProperties {
  readonly fallback: (message: string) => ReactNode;
  readonly children: ReactNode;
}

/** Keeps a failure to draw from blanking the whole window. */
export class Boundary extends Component<BoundaryProperties, { message?: string }> {
  override state: { message?: string } = {};

  static getDerivedStateFromError(error: unknown): { message: string } {
    return { message: messageOf(error) };
  }

  override render(): ReactNode {
    const { message } = this.state;
    return message === undefined ? this.props.children : this.props.fallback(message);
  }
}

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

/** A choice with its name and help at the left, and its controls at the right. */
export function Option({
  title,
  help,
  children,
}: Pick<CardProperties, 'title' | 'children'> & { help: string }): ReactNode {
  return (
    <div className="option">
      <div className="about">
        <h3>{title}</h3>
        <p>{help}</p>
      </div>
      {children}
    </div>
  );
}
