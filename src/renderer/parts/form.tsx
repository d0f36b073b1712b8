import type { ReactNode } from 'react';

interface Properties {
  readonly className: string;
  readonly onSubmit: () => void;
  readonly children: ReactNode;
}

/** A form that Enter submits to the page's own code. */
export function Form({ className, onSubmit, children }: Properties): ReactNode {
  return (
    <form
      className={className}
      onSubmit={(event) => {
        event.preventDefault();
        onSubmit();
      }}
    >
      {children}
    </form>
  );
}
