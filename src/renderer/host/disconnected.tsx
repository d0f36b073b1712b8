import type { ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import { ErrorNotice } from '../parts/error-notice.tsx';
import { Icon } from '../parts/icon.tsx';
import { ownerToken } from './bridge.ts';

export function Disconnected({ error }: { error: ErrorBody }): ReactNode {
  return (
    <main className="empty whole-window">
      <Icon name="wheel" />
      {error.code === 'unauthorized' ? (
        <>
          <h1>
            {ownerToken ? 'This token is not the owner’s' : 'This page needs the owner’s token'}
          </h1>
          <p>
            Open the whole address that <code>stagecoach serve</code> prints after “UI”. It ends in{' '}
            <code>#token=…</code>
          </p>
        </>
      ) : (
        <>
          <h1>Stagecoach is not answering</h1>
          <ErrorNotice error={error} />
          <p>This page reconnects by itself as soon as the host is back.</p>
        </>
      )}
    </main>
  );
}
