import { useId, useLayoutEffect, useRef, type ReactNode } from 'react';
import { IconButton } from './icon.tsx';

interface Properties {
  readonly title: string;
  readonly isWide?: boolean;
  readonly onClose: () => void;
  /** The buttons at its foot, which stay in view when the rest scrolls. */
  readonly actions?: ReactNode;
  readonly children: ReactNode;
}

/** Open for as long as it is mounted. A child with `data-autofocus` gets the focus first. */
export function Dialog({ title, isWide, onClose, actions, children }: Properties): ReactNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  useLayoutEffect(() => {
    const element = dialog.current;
    element?.showModal();
    element?.querySelector<HTMLElement>('[data-autofocus]')?.focus();
    // Closing, unlike removal, gives the focus back to what had it.
    return () => element?.close();
  }, []);
  return (
    <dialog
      ref={dialog}
      className={isWide ? 'wide' : undefined}
      aria-labelledby={titleId}
      onCancel={(event) => {
        event.preventDefault();
        event.stopPropagation();
        onClose();
      }}
    >
      <div className="row head">
        <h2 id={titleId} className="grow">
          {title}
        </h2>
        <IconButton icon="close" label="Close" onClick={onClose} />
      </div>
      <div className="stack body" tabIndex={0}>
        {children}
      </div>
      {actions && <div className="row end foot">{actions}</div>}
    </dialog>
  );
}
