import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { ProgressLine } from '../parts/task-report.tsx';

/** What is being compiled in the background: of one of the owner's models, or of all and for peers. */
export function Compiles({ status, model }: { status: Status; model?: string }): ReactNode {
  const compiles = status.compiles.filter(
    (compile) => model === undefined || (compile.model === model && !compile.lent),
  );
  if (compiles.length === 0) return null;
  return (
    <div className="stack tight" role="group" aria-label="Compiling in the background">
      {compiles.map(({ progress }, index) => (
        <div key={index} className="row">
          <ProgressLine progress={progress} />
        </div>
      ))}
      <p className="small muted">
        You needn’t wait: the CPU answers meanwhile. If the device is better, it then takes over.
        {compiles.some(({ state }) => state === 'waiting') &&
          ' A compile that lacks memory starts when you raise the limit, or once the model has been unloaded for lack of use.'}
      </p>
    </div>
  );
}
