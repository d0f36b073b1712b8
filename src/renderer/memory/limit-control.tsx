import { useEffect, useRef, useState, type ReactNode } from 'react';
import { StagecoachError } from '../../shared/errors.ts';
import { formatSize, MIB, parseSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { refreshStatus } from '../host/connection.ts';
import { useTask } from '../host/task.ts';
import { Card } from '../parts/card.tsx';
import { Form } from '../parts/form.tsx';
import { TaskReport } from '../parts/task-report.tsx';

const STEP_MIB = 256;

/** Refuses what the host would take, but the owner can hardly have meant. */
function checkLimit(text: string, totalBytes: number): void {
  const refuse = (reason: string): never => {
    const remedy = `Give a size up to ${formatSize(totalBytes)}, such as 2 GiB, 512m or 50%.`;
    throw new StagecoachError('invalid_setting', `"${text}" ${reason}.`, remedy);
  };
  const bytes = parseSize(text, totalBytes) ?? refuse('is not a size');
  if (bytes > 0 && bytes < MIB) refuse(`is only ${formatSize(bytes)}`);
}

export function LimitControl({ status }: { status: Status }): ReactNode {
  const { total_bytes: totalBytes, capacity_bytes: limitBytes } = status.memory;
  const { state, start } = useTask();
  const [draft, setDraft] = useState<string>();
  const slider = useRef<HTMLInputElement>(null);
  const text = draft ?? status.settings.memory;
  const bytes = Math.min(parseSize(text, totalBytes) ?? limitBytes, totalBytes);
  const apply = (value: string): void =>
    start(async () => {
      checkLimit(value, totalBytes);
      await call('config_set', { key: 'memory', value });
      await refreshStatus();
      setDraft((latest) => (latest === value ? undefined : latest));
    });
  const textOf = (sliderMib: number): string =>
    sliderMib < 1024 ? `${sliderMib} MiB` : `${sliderMib / 1024} GiB`;
  useEffect(() => {
    // React's onChange fires all through a drag, and passing a low value would unload models.
    const element = slider.current;
    const onRelease = (): void => apply(textOf(Number(element?.value)));
    element?.addEventListener('change', onRelease);
    return () => element?.removeEventListener('change', onRelease);
  });
  return (
    <Card title="Limit">
      <p>
        <span className="figure">{formatSize(limitBytes)}</span>{' '}
        <span className="muted">of this PC’s {formatSize(totalBytes)} of RAM</span>
      </p>
      <Form className="row" onSubmit={() => apply(text)}>
        <input
          ref={slider}
          type="range"
          className="grow"
          aria-label="Memory limit"
          aria-valuetext={formatSize(bytes)}
          min={STEP_MIB}
          max={Math.floor(totalBytes / MIB)}
          step={STEP_MIB}
          value={bytes / MIB}
          onChange={({ target }) => setDraft(textOf(Number(target.value)))}
        />
        <input
          size={6}
          aria-label="Memory limit as a size"
          value={text}
          onChange={({ target }) => setDraft(target.value)}
        />
        <button disabled={draft === undefined}>Apply</button>
      </Form>
      <p className={bytes < status.memory.reserved_bytes ? 'notice small' : 'muted small'}>
        Lowering the limit unloads what no longer fits: first what is lent to peers, then your own
        models.
      </p>
      <TaskReport state={state} />
    </Card>
  );
}
