import type { ReactNode } from 'react';

interface Properties {
  readonly className?: string;
  /** Unlike `disabled`, this keeps the focus. */
  readonly isBusy?: boolean;
  readonly onClick: () => void;
  readonly children: ReactNode;
}

/** A button on which a double click is one action, even if the first click changes what it does. */
export function OnceButton({ className, isBusy, onClick, children }: Properties): ReactNode {
  return (
    <button
      type="button"
      className={className}
      aria-disabled={isBusy}
      onClick={({ detail: clicks }) => {
        if (clicks < 2 && !isBusy) onClick();
      }}
    >
      {children}
    </button>
  );
}
