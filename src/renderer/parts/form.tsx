import type { ReactNode } from 'react';

interface Properties {
  readonly id?: string;
  readonly className: string;
  readonly onSubmit: (fields: FormData) => void;
  readonly children: ReactNode;
}

/** A form that Enter submits to the page's own code. */
export function Form({ id, className, onSubmit, children }: Properties): ReactNode {
  return (
    <form
      id={id}
      className={className}
      onSubmit={(event) => {
        event.preventDefault();
        onSubmit(new FormData(event.currentTarget));
      }}
    >
      {children}
    </form>
  );
}
