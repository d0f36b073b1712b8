import { useState } from 'react';
import type { BridgeEvent } from '../../shared/bridge.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import type { Progress } from '../../shared/status.ts';
import { refreshStatus } from './connection.ts';

export type TaskState =
  | { readonly phase: 'idle' }
  | { readonly phase: 'running'; readonly progress?: Progress; readonly cancel: () => void }
  | { readonly phase: 'failed'; readonly error: ErrorBody };

export interface TaskOptions {
  readonly signal: AbortSignal;
  readonly onEvent: (event: BridgeEvent) => void;
}

export type Work = (options: TaskOptions) => Promise<unknown>;

/** Runs work on the host and reports each state of it. It never rejects; cancelling is no failure. */
export async function runTask(work: Work, report: (state: TaskState) => void): Promise<void> {
  const controller = new AbortController();
  const cancel = (): void => controller.abort();
  report({ phase: 'running', cancel });
  try {
    await work({
      signal: controller.signal,
      onEvent(event) {
        if (event.type === 'progress')
          report({ phase: 'running', progress: event.progress, cancel });
      },
    });
    await refreshStatus();
    report({ phase: 'idle' });
  } catch (error) {
    if (controller.signal.aborted) report({ phase: 'idle' });
    else report({ phase: 'failed', error: asStagecoachError(error).toBody() });
  }
}

export interface Task {
  readonly state: TaskState;
  readonly isRunning: boolean;
  readonly start: (work: Work) => void;
  /** Forgets a failure. */
  readonly reset: () => void;
}

/** A task that one component starts and shows. */
export function useTask(): Task {
  const [state, setState] = useState<TaskState>({ phase: 'idle' });
  const [start] = useState(() => (work: Work) => void runTask(work, setState));
  const reset = (): void => setState({ phase: 'idle' });
  return { state, isRunning: state.phase === 'running', start, reset };
}
