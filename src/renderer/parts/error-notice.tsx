import type { ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';

export function ErrorNotice({ error }: { error: ErrorBody }): ReactNode {
  return (
    <div className="notice bad" role="alert">
      <strong>{error.message}</strong>
      {error.remedy && <p>{error.remedy}</p>}
    </div>
  );
}
