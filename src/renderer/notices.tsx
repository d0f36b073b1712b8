import type { ReactNode } from 'react';
import type { Notice } from '../shared/status.ts';
import { call } from './host/bridge.ts';
import { useTask } from './host/task.ts';

/** The host's notices, above every screen until the owner dismisses them. */
export function Notices({ notices }: { notices: readonly Notice[] }): ReactNode {
  const { start } = useTask();
  if (notices.length === 0) return null;
  return (
    <section className="notices" aria-label="Notices">
      {notices.map(({ id, text }) => (
        <div key={id} className="notice" role="status">
          <p>{text}</p>
          <button
            type="button"
            onClick={({ detail: clicks }) => {
              // The second click of a double click would hit the notice that has moved up.
              if (clicks < 2) start(() => call('notice_dismiss', { id }));
            }}
          >
            Dismiss
          </button>
        </div>
      ))}
    </section>
  );
}
