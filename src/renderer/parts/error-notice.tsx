import type { ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';

interface Properties {
  readonly error: ErrorBody;
  /** What it means for the owner. With one, it is a standing warning rather than an alarm. */
  readonly headline?: string;
}

export function ErrorNotice({ error, headline }: Properties): ReactNode {
  return (
    <div className={headline ? 'notice' : 'notice bad'} role={headline ? 'note' : 'alert'}>
      <code className="error-code">{error.code}</code>
      <strong>{headline ?? error.message}</strong>
      {headline && <p>{error.message}</p>}
      {error.remedy && <p>{error.remedy}</p>}
    </div>
  );
}
