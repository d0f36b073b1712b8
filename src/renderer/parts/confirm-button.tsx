import { useRef, type ReactNode } from 'react';

interface Properties {
  readonly label: string;
  readonly question: string;
  readonly consequence: string;
  readonly onConfirm: () => void;
}

/** A button for what can't be undone. */
export function ConfirmButton({ label, question, consequence, onConfirm }: Properties): ReactNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const close = (): void => dialog.current?.close();
  return (
    <>
      <button onClick={() => dialog.current?.showModal()}>{label}</button>
      <dialog ref={dialog} className="card" aria-label={question}>
        <div className="stack">
          <h2>{question}</h2>
          <p className="muted">{consequence}</p>
          <div className="row end">
            <button onClick={close}>Cancel</button>
            <button
              className="danger"
              onClick={() => {
                close();
                onConfirm();
              }}
            >
              {label}
            </button>
          </div>
        </div>
      </dialog>
    </>
  );
}
