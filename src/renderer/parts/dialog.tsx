import { useId, useLayoutEffect, useRef, useState, type ReactNode } from 'react';
import { IconButton, type IconName } from './icon.tsx';

interface ConfirmButtonProperties {
  readonly label: string;
  /** Shown in place of the label. */
  readonly icon?: IconName;
  readonly question: string;
  readonly consequence: string;
  readonly onConfirm: () => void;
}

interface DialogProperties {
  readonly title: string;
  readonly isWide?: boolean;
  readonly onClose: () => void;
  /** The buttons at its foot, which stay in view when the rest scrolls. */
  readonly actions?: ReactNode;
  readonly children: ReactNode;
}

/** Open for as long as it is mounted. A child with `data-autofocus` gets the focus first. */
export function Dialog({ title, isWide, onClose, actions, children }: DialogProperties): ReactNode {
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

/** A button for what can't be undone. */
export function ConfirmButton(properties: ConfirmButtonProperties): ReactNode {
  const { label, icon, question, consequence, onConfirm } = properties;
  const [isAsking, setAsking] = useState(false);
  const ask = (): void => setAsking(true);
  const close = (): void => setAsking(false);
  const confirm = (): void => {
    close();
    onConfirm();
  };
  const actions = (
    <>
      <button data-autofocus onClick={close}>
        Cancel
      </button>
      <button className="danger" onClick={confirm}>
        {label}
      </button>
    </>
  );
  return (
    <>
      {icon ? (
        <IconButton icon={icon} label={label} onClick={ask} />
      ) : (
        <button onClick={ask}>{label}</button>
      )}
      {isAsking && (
        <Dialog title={question} onClose={close} actions={actions}>
          <p className="muted">{consequence}</p>
        </Dialog>
      )}
    </>
  );
}
