import { useState, type ReactNode } from 'react';
import { Dialog } from './dialog.tsx';
import { IconButton, type IconName } from './icon.tsx';

interface Properties {
  readonly label: string;
  /** Shown in place of the label. */
  readonly icon?: IconName;
  readonly question: string;
  readonly consequence: string;
  readonly onConfirm: () => void;
}

/** A button for what can't be undone. */
export function ConfirmButton(properties: Properties): ReactNode {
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
