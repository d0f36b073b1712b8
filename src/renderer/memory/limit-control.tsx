import { useEffect, useId, useState, type CSSProperties, type ReactNode } from 'react';
import { StagecoachError } from '../../shared/errors.ts';
import type { ReservationStatus } from '../../shared/memory.ts';
import type { MEMORY_SETTINGS } from '../../shared/settings.ts';
import { formatSize, GIB, MIB, parseSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { refreshStatus } from '../host/connection.ts';
import { useTask } from '../host/task.ts';
import { percentOf } from '../parts/figures.tsx';
import { Form } from '../parts/inputs.tsx';
import { ProgressLine, TaskReport } from '../parts/task-report.tsx';
import './memory.css';

type LimitKey = (typeof MEMORY_SETTINGS)[number];

const STEP_BYTES = 256 * MIB;
const PREVIEW_DELAY_MS = 150;
const DEVICES = {
  memory: undefined,
  cpu_memory: 'cpu',
  gpu_memory: 'gpu',
  npu_memory: 'npu',
} as const;

interface Preview {
  readonly text: string;
  readonly unloads: readonly ReservationStatus[];
}

/** Null takes a device's limit away. Refuses what the host would take, but the owner can hardly have meant. */
function valueOf(key: LimitKey, text: string, totalBytes: number): string | null {
  if (key !== 'memory' && text.trim() === '') return null;
  const refuse = (reason: string): never => {
    const remedy = `Give a size up to ${formatSize(totalBytes)}, such as 2 GiB, 512m or 50%.`;
    throw new StagecoachError('invalid_setting', `"${text}" ${reason}.`, remedy);
  };
  const bytes = parseSize(text, totalBytes) ?? refuse('is not a size');
  if (bytes > 0 && bytes < MIB) refuse(`is only ${formatSize(bytes)}`);
  return text.trim();
}

function Consequence({ unloads }: Pick<Preview, 'unloads'>): ReactNode {
  if (unloads.length === 0) return <span className="muted">Nothing would be unloaded.</span>;
  return (
    <div className="notice">
      <strong>This would unload</strong>
      <ul>
        {unloads.map(({ id, owner, bytes }) => (
          <li key={id}>
            {owner} ({formatSize(bytes)})
          </li>
        ))}
      </ul>
    </div>
  );
}

/** A slider and a field for one limit. A change waits until the owner has seen what it would unload. */
export function LimitControl({
  limitKey: key,
  status,
}: {
  limitKey: LimitKey;
  status: Status;
}): ReactNode {
  const { memory } = status;
  const device = DEVICES[key];
  const limits = memory.limits.filter((one) => one.device === device);
  const limit = device
    ? (limits.find(({ pool }) => pool !== null) ?? limits[0])
    : { ...memory, pool: null };
  const totalBytes = limit?.total_bytes ?? memory.total_bytes;
  const name = device ? device.toUpperCase() : 'Whole PC';

  const { state, isRunning, start, reset } = useTask();
  const sliderId = useId();
  const [draft, setDraft] = useState<string>();
  const [preview, setPreview] = useState<Preview>();
  const text = draft ?? status.settings[key] ?? '';
  const isUnlimited = device !== undefined && text.trim() === '';
  const typedBytes = isUnlimited ? totalBytes : parseSize(text, totalBytes);
  const bytes = Math.min(typedBytes ?? limit?.capacity_bytes ?? totalBytes, totalBytes);
  const unloads = draft !== undefined && preview?.text === draft ? preview.unloads : undefined;
  const held = memory.reservations.map(({ id }) => id).join();

  useEffect(() => {
    if (draft === undefined || typedBytes === undefined) return undefined;
    const outdated = new AbortController();
    const timer = setTimeout(() => {
      const value = isUnlimited ? null : draft;
      // Applying asks again, and tells of a failure.
      call('limit_preview', { key, value }, { signal: outdated.signal }).then(
        (result) => setPreview({ text: draft, ...result }),
        ignore,
      );
    }, PREVIEW_DELAY_MS);
    return () => {
      clearTimeout(timer);
      outdated.abort();
    };
  }, [key, draft, typedBytes, isUnlimited, held]);

  const apply = (agreed: readonly ReservationStatus[]): void =>
    start(async () => {
      const value = valueOf(key, text, totalBytes);
      const fresh = await call('limit_preview', { key, value });
      setPreview({ text, ...fresh });
      if (fresh.unloads.some(({ id }) => agreed.every((one) => one.id !== id))) return;
      await call('config_set', { key, value });
      await refreshStatus();
      setDraft((latest) => (latest === text ? undefined : latest));
    });
  const steps = Math.ceil(totalBytes / STEP_BYTES);
  const slide = (step: number): void => {
    if (step === steps) setDraft(device ? '' : '100%');
    else
      setDraft(step < 4 ? `${(step * STEP_BYTES) / MIB} MiB` : `${(step * STEP_BYTES) / GIB} GiB`);
  };
  const step = bytes === totalBytes ? steps : Math.round(bytes / STEP_BYTES);
  const shown = isUnlimited
    ? 'No limit of its own'
    : `${formatSize(bytes)} of ${formatSize(totalBytes)}`;
  return (
    <div className={`stack tight ${device ?? ''}`} role="group" aria-label={`${name} memory`}>
      <Form className="limit" onSubmit={() => apply([])}>
        <div>
          <label htmlFor={sliderId}>{name}</label>
          <p className="small muted">
            {shown}
            {limit?.pool && `, in ${limit.pool}`}
          </p>
        </div>
        <input
          id={sliderId}
          type="range"
          aria-valuetext={shown}
          max={steps}
          value={step}
          style={{ '--filled': `${percentOf(step, steps)}%` } as CSSProperties}
          onChange={({ target }) => slide(Number(target.value))}
        />
        <input
          aria-label={`${name} limit as a size`}
          aria-invalid={typedBytes === undefined}
          placeholder={device ? 'No limit' : undefined}
          value={text}
          onChange={({ target }) => setDraft(target.value)}
        />
        <button hidden />
      </Form>
      {draft !== undefined && (
        <div className="row end wrap">
          <div className="grow heading small" role="status">
            {unloads && <Consequence unloads={unloads} />}
          </div>
          <button
            className="small"
            onClick={() => {
              setDraft(undefined);
              reset();
            }}
          >
            Cancel
          </button>
          <button
            className={unloads?.length ? 'small danger' : 'small primary'}
            onClick={() => apply(unloads ?? [])}
          >
            {unloads?.length ? 'Unload and apply' : 'Apply'}
          </button>
        </div>
      )}
      {isRunning && unloads && unloads.length > 0 && (
        <ProgressLine progress={{ text: 'Letting running requests finish' }} />
      )}
      <TaskReport state={state} />
    </div>
  );
}
