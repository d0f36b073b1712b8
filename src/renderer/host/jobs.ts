import { useState } from 'react';
import type { Parameters } from '../../shared/bridge.ts';
import { jobIdOf } from '../../shared/status.ts';
import { call } from './bridge.ts';
import { useConnection } from './connection.ts';
import { runTask, type TaskState } from './task.ts';

/** Work that the host owns. Its state is the same in every tab, and after a reload. */
export function useJob(job: Parameters<'job_start'>): { state: TaskState; start: () => void } {
  const id = jobIdOf(job);
  const [asking, setAsking] = useState<TaskState>({ phase: 'idle' });
  const listed = useConnection((connection) =>
    connection.state === 'connected'
      ? connection.status.jobs.find((one) => one.id === id)
      : undefined,
  );
  const start = (): void => void runTask(() => call('job_start', job), setAsking);
  const cancel = (): void => void runTask(() => call('job_cancel', { id }), setAsking);
  if (listed?.error === null)
    return { state: { phase: 'running', progress: listed.progress ?? undefined, cancel }, start };
  if (asking.phase === 'running') return { state: { phase: 'running', cancel }, start };
  const hasFailed = listed && asking.phase === 'idle';
  return { state: hasFailed ? { phase: 'failed', error: listed.error } : asking, start };
}
