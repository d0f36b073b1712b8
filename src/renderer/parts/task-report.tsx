import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { Progress } from '../../shared/status.ts';
import type { TaskState } from '../host/task.ts';
import { ErrorNotice } from './error-notice.tsx';
import { formatFraction } from './words.ts';

export function ProgressLine({ progress }: { progress: Progress }): ReactNode {
  const { text, done_bytes: done = 0, total_bytes: total } = progress;
  const fraction = total ? done / total : progress.fraction;
  const percent = fraction === undefined ? '…' : `: ${formatFraction(fraction)}`;
  return (
    <div className="stack tight grow">
      <span className="small muted">
        {text}
        {total ? `: ${formatSize(done)} of ${formatSize(total)}` : percent}
      </span>
      <progress aria-label={text} value={fraction} />
    </div>
  );
}

interface Properties {
  readonly state: TaskState;
  /** What to say until the host reports progress. Without it, only a failure shows. */
  readonly doing?: string;
}

/** A task's progress with a way to cancel it, or its failure. */
export function TaskReport({ state, doing }: Properties): ReactNode {
  if (state.phase === 'failed') return <ErrorNotice error={state.error} />;
  if (state.phase === 'idle' || doing === undefined) return null;
  return (
    <div className="row">
      <ProgressLine progress={state.progress ?? { text: doing }} />
      <button type="button" onClick={state.cancel}>
        Cancel
      </button>
    </div>
  );
}
