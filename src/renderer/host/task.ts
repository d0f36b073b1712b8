import { useState } from 'react';
import type { BridgeEvent } from '../../shared/bridge.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import type { SettingKey, Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import { call } from './bridge.ts';
import { refreshStatus } from './connection.ts';

export interface Setting<Value> {
  /** While a change is on its way, the new value. */
  readonly value: Value;
  readonly set: (value: Value) => void;
  readonly state: TaskState;
  /** What the host has refused, until another value is set or `dismiss` is called. */
  readonly refused: Value | undefined;
  readonly dismiss: () => void;
}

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

/** A setting that is stored as soon as it is changed. */
export function useSetting<Key extends SettingKey>(
  key: Key,
  stored: Settings[Key],
): Setting<Settings[Key]> {
  const [change, setChange] = useState<{ value: Settings[Key]; state: TaskState }>();
  const set = (value: Settings[Key]): void => {
    setChange({ value, state: { phase: 'idle' } });
    void runTask(
      () => call('config_set', { key, value }),
      // The end of an earlier change must not undo a later one.
      (state) => setChange((latest) => (latest?.value === value ? { value, state } : latest)),
    );
  };
  const value = change?.state.phase === 'running' ? change.value : stored;
  const refused = change?.state.phase === 'failed' ? change.value : undefined;
  const dismiss = (): void =>
    setChange((latest) => (latest?.state.phase === 'failed' ? undefined : latest));
  return { value, set, state: change?.state ?? { phase: 'idle' }, refused, dismiss };
}
