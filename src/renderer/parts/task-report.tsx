import type { ReactNode } from 'react';
import type { ErrorBody } from '../../shared/errors.ts';
import { flagName } from '../../shared/settings.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { Progress } from '../../shared/status.ts';
import type { TaskState } from '../host/task.ts';
import { FIELDS } from '../settings/fields.ts';
import { formatFraction } from './words.ts';

interface ErrorNoticeProperties {
  readonly error: ErrorBody;
  /** What the error means for the owner. With a headline, it is shown as a warning and not an alarm. */
  readonly headline?: string;
}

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

interface TaskReportProperties {
  readonly state: TaskState;
  /** What to say until the host reports progress. Without it, only a failure shows. */
  readonly doing?: string;
}

/** A task's progress with a way to cancel it, or its failure. */
export function TaskReport({ state, doing }: TaskReportProperties): ReactNode {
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

/** The host's remedies name flags, and the owner of a window has no terminal open. */
function settingsNamedIn(remedy: string): string[] {
  const flags = new Set(remedy.match(/--[a-z-]+/g));
  return Object.entries(FIELDS).flatMap(([key, { label }]) => {
    const flag = flagName(key);
    // In a remedy, --name means a model's name and not the PC's.
    return key !== 'name' && flags.has(flag) ? [`${flag} is “${label}”`] : [];
  });
}

export function ErrorNotice({ error, headline }: ErrorNoticeProperties): ReactNode {
  const settings = settingsNamedIn(error.remedy);
  return (
    <div className={headline ? 'notice' : 'notice bad'} role={headline ? 'note' : 'alert'}>
      <code className="error-code">{error.code}</code>
      <strong>{headline ?? error.message}</strong>
      {headline && <p>{error.message}</p>}
      {error.remedy && <p>{error.remedy}</p>}
      {settings.length > 0 && <p className="small">In Settings, {settings.join('; ')}.</p>}
    </div>
  );
}
